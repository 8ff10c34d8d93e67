/* The C library's functions that list a folder. One that the run has changed is merged when opened.
 */
#include "sandbox.h"

#include <glob.h>

struct listing {
  size_t count, next, room;
  struct dirent entries[];
};

/* Indexed by the folder's file descriptor, so that no lock is needed. */
#define MOST_DESCRIPTORS (1 << 20)
static struct listing *listings[MOST_DESCRIPTORS];

static struct listing **listing_of(DIR *folder) {
  static struct listing *none;
  return folder && dirfd(folder) < MOST_DESCRIPTORS ? &listings[dirfd(folder)] : &none;
}

static struct listing *append(struct listing *listing, const struct dirent *entry,
                              unsigned char type) {
  if (listing->count == listing->room) {
    listing->room = 2 * listing->room + 16;
    if (!(listing = realloc(listing, sizeof *listing + listing->room * sizeof *entry))) abort();
  }
  struct dirent *copy = &listing->entries[listing->count++];
  *copy = (struct dirent){.d_ino = entry->d_ino, .d_reclen = sizeof *copy, .d_type = type};
  strcpy(copy->d_name, entry->d_name);
  return listing;
}

static struct listing *merged(int descriptor) {
  struct place place;
  struct stat status;
  char target[2];
  if (locate(&place, descriptor, ".", true) || place.state != OWN) return NULL;
  DIR *upper = ORIGINAL(opendir)(place.upper);
  if (!upper) return NULL;
  struct listing *listing = calloc(1, sizeof *listing);
  for (struct dirent *entry; (entry = ORIGINAL(readdir)(upper));) {
    ssize_t size = SYSCALL(readlinkat, dirfd(upper), entry->d_name, target, sizeof target);
    bool is_mark = size > 0 && *target == *MARK, is_removed = is_mark && size == 1;
    if (*entry->d_name != *MARK && !is_removed)
      listing = append(listing, entry, is_mark ? DT_UNKNOWN : entry->d_type);
  }
  DIR *lower = ORIGINAL(opendir)(place.lower);
  for (struct dirent *entry; lower && (entry = ORIGINAL(readdir)(lower));)
    if (SYSCALL(newfstatat, dirfd(upper), entry->d_name, &status, AT_SYMLINK_NOFOLLOW))
      listing = append(listing, entry, entry->d_type);
  if (lower) ORIGINAL(closedir)(lower);
  ORIGINAL(closedir)(upper);
  return listing;
}

static DIR *with_listing(DIR *folder) {
  int before = errno;
  if (folder && dirfd(folder) < MOST_DESCRIPTORS) {
    free(*listing_of(folder));
    *listing_of(folder) = merged(dirfd(folder));
  }
  errno = before;
  return folder;
}

DIR *open_folder(const char *name) {
  struct place place;
  return locate(&place, AT_FDCWD, name, true) ? NULL : with_listing(ORIGINAL(opendir)(place.name));
}
static DIR *our_fdopendir(int descriptor) { return with_listing(ORIGINAL(fdopendir)(descriptor)); }
static void our_rewinddir(DIR *folder) { ORIGINAL(rewinddir)(with_listing(folder)); }
REPLACE(opendir, open_folder);
REPLACE(fdopendir, our_fdopendir);
REPLACE(rewinddir, our_rewinddir);

struct dirent *read_folder(DIR *folder) {
  struct listing *listing = *listing_of(folder);
  if (!listing) return ORIGINAL(readdir)(folder);
  return listing->next < listing->count ? &listing->entries[listing->next++] : NULL;
}
REPLACE_WITH_64(readdir, read_folder);

static int our_readdir_r(DIR *folder, struct dirent *copy, struct dirent **result) {
  errno = 0;
  struct dirent *entry = read_folder(folder);
  *result = entry ? memcpy(copy, entry, strchr(entry->d_name, 0) + 1 - (char *)entry) : NULL;
  return entry ? 0 : errno;
}
REPLACE(readdir_r, our_readdir_r);
REPLACE(readdir64_r, our_readdir_r);

int close_folder(DIR *folder) {
  free(*listing_of(folder));
  *listing_of(folder) = NULL;
  return ORIGINAL(closedir)(folder);
}
REPLACE(closedir, close_folder);

/* The C library's own scandir and glob list folders without calling the functions above. */

static int our_scandir(const char *name, struct dirent ***result,
                       int (*wanted)(const struct dirent *),
                       int (*order)(const void *, const void *)) {
  DIR *folder = open_folder(name);
  int count = 0;
  if (!folder) return -1;
  *result = NULL;
  for (struct dirent *entry; (entry = read_folder(folder));)
    if (!wanted || wanted(entry)) {
      *result = realloc(*result, (count + 1) * sizeof entry);
      (*result)[count++] = memcpy(malloc(entry->d_reclen), entry, entry->d_reclen);
    }
  close_folder(folder);
  if (order && count) qsort(*result, count, sizeof **result, order);
  return count;
}
REPLACE_WITH_64(scandir, our_scandir);

static int stat_for_glob(const char *name, struct stat *status) {
  return stat_at(AT_FDCWD, name, status, 0);
}
static int lstat_for_glob(const char *name, struct stat *status) {
  return stat_at(AT_FDCWD, name, status, AT_SYMLINK_NOFOLLOW);
}

static int our_glob(const char *pattern, int flags, int (*on_error)(const char *, int),
                    glob_t *found) {
  if (!(flags & GLOB_ALTDIRFUNC)) {
    found->gl_opendir = (void *)open_folder;
    found->gl_readdir = (void *)read_folder;
    found->gl_closedir = (void *)close_folder;
    found->gl_stat = stat_for_glob;
    found->gl_lstat = lstat_for_glob;
  }
  return ORIGINAL(glob)(pattern, flags | GLOB_ALTDIRFUNC, on_error, found);
}
REPLACE_WITH_64(glob, our_glob);
