/* Finding a path in the files as the run sees them: its own upper folder, over the real files.
 *
 * The upper folder has each file that the run wrote, under its full path, and three kinds of mark.
 * Each mark is a symbolic link, so that renaming a checkpoint folder copies nothing.
 *
 *   NAME -> MARK           The run has removed NAME.
 *   NAME -> MARK/a/file    The run has renamed the user's /a/file to NAME.
 *   FOLDER/MARK -> /a      FOLDER shows what is in /a, and not the real folder of its own name.
 *                          With MARK as the target, it shows no real folder.
 *
 * All of this is on disk, and so the processes of a run share it, on every node.
 */
#include "sandbox.h"

#include <sys/file.h>

#define MOST_LINKS 40
#define SHARED_MEMORY "/dev/shm"

const char *without_upper(const char *path, char buffer[static PATH_MAX]) {
  if (is_inside(path, settings.upper)) {
    path += strlen(settings.upper);
    return *path ? path : "/";
  }
  if (!is_inside(path, settings.memory)) return path;
  snprintf(buffer, PATH_MAX, SHARED_MEMORY "%s", path + strlen(settings.memory));
  return buffer;
}

int make_upper_folders(const char *upper, bool last_too) {
  char path[PATH_MAX];
  strcpy(path, upper);
  if (!last_too) *strrchr(path, '/') = 0;
  if (!SYSCALL(mkdirat, AT_FDCWD, path, 0700) || errno == EEXIST) return 0;
  if (errno != ENOENT || make_upper_folders(path, false)) return -1;
  return !SYSCALL(mkdirat, AT_FDCWD, path, 0700) || errno == EEXIST ? 0 : -1;
}

static bool read_link(const char *path, char target[static PATH_MAX]) {
  ssize_t size = SYSCALL(readlinkat, AT_FDCWD, path, target, PATH_MAX - 1);
  if (size >= 0) target[size] = 0;
  return size >= 0;
}

static bool is_kernels(const char *path) {
  if (is_inside(path, "/dev")) return path[4] && !is_inside(path, SHARED_MEMORY);
  return is_inside(path, "/proc") || is_inside(path, "/sys");
}

static bool is_direct(const char *path) {
  for (int i = 0; i < settings.direct_count; i++)
    if (is_inside(path, settings.direct[i])) return true;
  return false;
}

/* Move `place` from a folder to the entry that its `path` now ends with. */
static int descend(struct place *place, const char *name) {
  struct stat status;
  char target[PATH_MAX];
  bool in_memory = is_inside(place->path, SHARED_MEMORY);
  bool may_be_own = place->state == OWN || !strcmp(place->path, SHARED_MEMORY);
  if (place->state == DIRECT || is_direct(place->path)) {
    place->state = DIRECT;
    place->type = real_lstat(place->path, &status) ? 0 : status.st_mode & S_IFMT;
    strcpy(place->lower, place->path);
    return 0;
  }
  const char *inner = place->path + (in_memory ? strlen(SHARED_MEMORY) : 0);
  const char *parent = strcmp(place->lower, "/") ? place->lower : "";
  *place->beneath = 0;
  if (!FORMAT(place->upper, "%s%s", in_memory ? settings.memory : settings.upper, inner) ||
      (*place->lower && !FORMAT(place->beneath, "%s/%s", parent, name)))
    return fail(ENAMETOOLONG);
  strcpy(place->lower, place->beneath);

  if (may_be_own && !real_lstat(place->upper, &status)) {
    place->state = OWN;
    place->type = status.st_mode & S_IFMT;
    if (S_ISDIR(place->type)) {
      if (FORMAT(target, "%s/" MARK, place->upper)) read_link(target, place->lower);
      if (*place->lower != '/' || real_lstat(place->lower, &status) || !S_ISDIR(status.st_mode))
        *place->lower = 0;
      place->diverted |= strcmp(place->lower, place->path) != 0;
      return 0;
    }
    place->diverted = true;
    *place->lower = 0;
    if (!S_ISLNK(place->type) || !read_link(place->upper, target) || *target != *MARK) return 0;
    strcpy(place->lower, target + 1);
  }
  bool found = *place->lower && !real_lstat(place->lower, &status);
  if (!found && *place->lower && errno != ENOENT) return -1;
  place->state = found ? USERS : ABSENT;
  place->type = found ? status.st_mode & S_IFMT : 0;
  return 0;
}

/* Returns 1 if the walk must start again from the root, with the path that is now in `whole`. */
static int walk(struct place *place, char whole[static PATH_MAX], bool follow) {
  char next[PATH_MAX], target[PATH_MAX];
  const char *rest = without_upper(whole, next);
  if (rest != whole) {
    place->diverted = true;
    memmove(whole, rest, strlen(rest) + 1);
  }
  size_t length = 0;
  place->state = OWN;
  place->type = S_IFDIR;
  *place->beneath = 0;
  strcpy(place->path, "/"), strcpy(place->lower, "/"), strcpy(place->upper, settings.upper);
  for (rest = whole; *(rest += strspn(rest, "/"));) {
    if (!S_ISDIR(place->type)) return fail(place->type ? ENOTDIR : ENOENT);
    size_t size = strcspn(rest, "/"), parent = length;
    const char *name = rest;
    rest += size;
    if (size == 1 && *name == '.') continue;
    if (size == 2 && !strncmp(name, "..", 2)) {
      parent = strrchr(place->path, '/') - place->path;
      *target = 0;
    } else {
      place->path[length] = '/';
      memcpy(place->path + length + 1, name, size);
      place->path[length += size + 1] = 0;
      if (is_kernels(place->path)) {
        strcat(place->path, rest);
        place->state = DIRECT;
        return 0;
      }
      if (descend(place, place->path + parent + 1)) return -1;
      if (!S_ISLNK(place->type) || !(follow || *rest)) continue;
      if (!read_link(place->state == OWN ? place->upper : place->lower, target)) return -1;
      if (*target == '/') parent = 0;
    }
    if (!FORMAT(next, "%.*s/%s%s", (int)parent, place->path, target + (*target == '/'), rest))
      return fail(ENAMETOOLONG);
    strcpy(whole, next);
    return 1;
  }
  bool wants_folder = rest[-1] == '/';
  return wants_folder && place->type && !S_ISDIR(place->type) ? fail(ENOTDIR) : 0;
}

static bool make_absolute(char whole[static PATH_MAX], int folder, const char *name) {
  char link[32];
  *whole = 0;
  if (*name != '/') {
    bool found = folder == AT_FDCWD
                     ? SYSCALL(getcwd, whole, PATH_MAX) > 0
                     : FORMAT(link, "/proc/self/fd/%d", folder) && read_link(link, whole);
    if (!found || *whole != '/') return false;
  }
  size_t length = strlen(whole), room = PATH_MAX - length;
  return (size_t)snprintf(whole + length, room, "%s%s", length ? "/" : "", name) < room;
}

int locate(struct place *place, int folder, const char *name, bool follow) {
  char whole[PATH_MAX];
  int before = errno, result = -1;
  place->diverted = false;
  place->folder = folder;
  place->name = name;
  if (is_active() && name && *name && make_absolute(whole, folder, name)) {
    int starts = 0;
    while ((result = walk(place, whole, follow)) == 1)
      if (++starts > 4 * MOST_LINKS) return fail(ELOOP);
  }
  if (result && place->diverted) return -1;
  if (result) { /* The kernel will report the same error. */
    place->state = DIRECT;
    *place->path = 0;
  } else if (place->diverted) {
    /* An open folder must reveal its path in the view, so a renamed one is opened in the upper. */
    bool in_place = !strcmp(place->lower, place->path);
    if (place->state == USERS && S_ISDIR(place->type) && !in_place) {
      if (make_upper_folders(place->upper, true)) return -1;
      place->state = OWN;
    }
    place->folder = AT_FDCWD;
    place->name = place->state == DIRECT             ? place->path
                  : place->state == ABSENT           ? MARK "/absent"
                  : place->state == OWN && !in_place ? place->upper
                                                     : place->lower;
  }
  errno = before;
  return 0;
}

/* One process at a time changes the view. A thread may take the lock again while it holds it. */
static __thread int lock_file, lock_depth;

static void lock(void) {
  char path[PATH_MAX];
  if (lock_depth++ || !FORMAT(path, "%s/lock", settings.layer)) return;
  lock_file = SYSCALL(openat, AT_FDCWD, path, O_RDWR | O_CLOEXEC);
  while (SYSCALL(flock, lock_file, LOCK_EX) && errno == EINTR) {
  }
}

static void unlock(void) {
  int before = errno;
  if (!--lock_depth) {
    SYSCALL(flock, lock_file, LOCK_UN);
    SYSCALL(close, lock_file);
  }
  errno = before;
}

/* If this succeeds, the caller must call done_changing. */
int locate_to_change(struct place *place, int folder, const char *name, bool follow) {
  if (locate(place, folder, name, follow)) return -1;
  if (place->state == DIRECT) return 0;
  lock();
  int result = locate(place, folder, name, follow);
  if (result || place->state == DIRECT) unlock();
  return result;
}

int done_changing(const struct place *place, int result) {
  if (place->state != DIRECT) unlock();
  if (result < 0 && is_active()) {
    if (errno == ENOSPC || errno == EDQUOT) record("disk_full", place->path);
    if (errno == EACCES) record("no_permission", place->path);
    /* Without root, an overlay cannot copy a file that has another owner or group. */
    if (errno == EOVERFLOW && settings.in_overlay) record("overlay_failed", place->path);
  }
  return result;
}
