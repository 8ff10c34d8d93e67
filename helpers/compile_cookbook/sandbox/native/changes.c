/* Changing the run's view of the files, which view.c describes. Only the upper folder is written.
 */
#include "sandbox.h"

#include <ftw.h>
#include <sys/sendfile.h>

/* The job gets the same refusals as in a plain launch. A read-only mount may be the sandbox's. */
static int require_writable(const char *path) {
  return SYSCALL(faccessat, AT_FDCWD, path, W_OK) && errno == EACCES ? -1 : 0;
}

static int prepare_parent(const struct place *place) {
  char parent[PATH_MAX];
  strcpy(parent, place->beneath);
  char *slash = strrchr(parent, '/');
  if (slash) slash[1] = 0;
  return slash && require_writable(parent) ? -1 : make_upper_folders(place->upper, false);
}

/* A hidden name in the same folder. The lock keeps every other process from using it. */
static int name_draft(const struct place *place, char draft[static PATH_MAX]) {
  int length = strrchr(place->upper, '/') - place->upper;
  if (snprintf(draft, PATH_MAX, "%.*s/" MARK "draft", length, place->upper) >= PATH_MAX)
    return fail(ENAMETOOLONG);
  SYSCALL(unlinkat, AT_FDCWD, draft, 0);
  return 0;
}

static int put_link(const struct place *place, const char *prefix, const char *path) {
  char draft[PATH_MAX], target[PATH_MAX];
  if (!FORMAT(target, "%s%s", prefix, path)) return fail(ENAMETOOLONG);
  if (name_draft(place, draft) || SYSCALL(symlinkat, target, AT_FDCWD, draft)) return -1;
  return SYSCALL(renameat, AT_FDCWD, draft, AT_FDCWD, place->upper);
}

static int hide_what_is_beneath(const struct place *place) {
  return really_exists(place->beneath) ? put_link(place, MARK, "") : 0;
}

/* Fix which real folder shows through `upper`. An empty `lower` means that none does. */
static int pin_lower(const char *upper, const char *lower) {
  char mark[PATH_MAX];
  if (!FORMAT(mark, "%s/" MARK, upper)) return fail(ENAMETOOLONG);
  return SYSCALL(symlinkat, *lower ? lower : MARK, AT_FDCWD, mark) && errno != EEXIST ? -1 : 0;
}

static void aim_at_upper(struct place *place) {
  place->folder = AT_FDCWD;
  place->name = place->upper;
}

int copy_content(int from, int to) {
  long copied; /* The first call shares the blocks, on a file system that can do that. */
  while ((copied = syscall(SYS_copy_file_range, from, NULL, to, NULL, 1L << 30, 0)) > 0) {
  }
  if (copied < 0)
    while ((copied = sendfile(to, from, NULL, 1L << 30)) > 0) {
    }
  return copied;
}

int prepare_to_create(struct place *place) {
  if (place->state == DIRECT) return 0;
  if (place->state != ABSENT) return fail(EEXIST);
  if (prepare_parent(place)) return -1;
  SYSCALL(unlinkat, AT_FDCWD, place->upper, 0); /* The mark of an earlier removal. */
  aim_at_upper(place);
  return 0;
}

static int copy_to_upper(const struct place *place, bool keep_content) {
  char draft[PATH_MAX];
  struct stat status;
  if (real_lstat(place->lower, &status) || make_upper_folders(place->upper, false)) return -1;
  if (S_ISLNK(place->type)) {
    ssize_t size = SYSCALL(readlinkat, AT_FDCWD, place->lower, draft, PATH_MAX - 1);
    if (size < 0) return -1;
    draft[size] = 0;
    return put_link(place, "", draft);
  }
  if (!S_ISREG(place->type)) return fail(EPERM);
  if (name_draft(place, draft)) return -1;
  int from = keep_content ? SYSCALL(openat, AT_FDCWD, place->lower, O_RDONLY | O_CLOEXEC) : -1;
  int to = SYSCALL(openat, AT_FDCWD, draft, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  struct timespec times[] = {status.st_atim, status.st_mtim};
  bool failed = to < 0 || (keep_content && copy_content(from, to)) ||
                SYSCALL(fchmod, to, status.st_mode & 07777) ||
                SYSCALL(utimensat, to, NULL, times) ||
                SYSCALL(renameat, AT_FDCWD, draft, AT_FDCWD, place->upper);
  int code = errno;
  SYSCALL(close, from), SYSCALL(close, to), SYSCALL(unlinkat, AT_FDCWD, draft, 0);
  return failed ? fail(code) : 0;
}

int prepare_to_write(struct place *place, bool keep_content) {
  if (place->state == DIRECT) return 0;
  if (place->state == ABSENT) return fail(ENOENT);
  if (place->state == USERS && (S_ISDIR(place->type) ? make_upper_folders(place->upper, true)
                                                     : copy_to_upper(place, keep_content)))
    return -1;
  aim_at_upper(place);
  return 0;
}

/* If this succeeds, the caller opens the place and then calls done_changing. */
int prepare_to_open(struct place *place, int folder, const char *name, int flags) {
  bool exclusive = (flags & O_CREAT) && (flags & O_EXCL),
       unnamed = (flags & O_TMPFILE) == O_TMPFILE;
  bool writes = (flags & O_ACCMODE) != O_RDONLY || (flags & O_TRUNC);
  bool follow = !exclusive && !(flags & O_NOFOLLOW);
  if (locate(place, folder, name, follow)) return -1;
  bool is_file = place->state == ABSENT || S_ISREG(place->type) || unnamed;
  bool changes = exclusive || (is_file && (writes || (place->state == ABSENT && flags & O_CREAT)));
  if (place->state == DIRECT || !changes || (flags & O_PATH)) {
    place->state = DIRECT; /* No lock is held, since opening a pipe can block. */
    return 0;
  }
  if (locate_to_change(place, folder, name, follow)) return -1;
  int result = 0;
  if (exclusive || (place->state == ABSENT && flags & O_CREAT))
    result = prepare_to_create(place);
  else if (place->state == USERS && require_writable(place->lower))
    result = -1;
  else if (writes)
    result = prepare_to_write(place, !(flags & O_TRUNC));
  return result ? done_changing(place, result) : 0;
}

int create_folder(struct place *place, mode_t mode) {
  if (prepare_to_create(place) || SYSCALL(mkdirat, place->folder, place->name, mode)) return -1;
  return place->state != DIRECT && really_exists(place->beneath) ? pin_lower(place->upper, "") : 0;
}

/* Remove the upper side of a folder that the run sees as empty. */
static int remove_upper_folder(const struct place *place) {
  DIR *folder = open_folder(place->path);
  if (!folder) return -1;
  struct dirent *entry;
  while ((entry = read_folder(folder)) &&
         (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))) {
  }
  bool is_empty = !entry;
  close_folder(folder);
  if (!is_empty) return fail(ENOTEMPTY);
  if (!(folder = ORIGINAL(opendir)(place->upper))) return 0;
  while ((entry = ORIGINAL(readdir)(folder))) SYSCALL(unlinkat, dirfd(folder), entry->d_name, 0);
  ORIGINAL(closedir)(folder);
  return SYSCALL(unlinkat, AT_FDCWD, place->upper, AT_REMOVEDIR);
}

int remove_entry(struct place *place, bool as_folder) {
  if (place->state == ABSENT) return fail(ENOENT);
  if (S_ISDIR(place->type) != as_folder) return fail(as_folder ? ENOTDIR : EISDIR);
  if (prepare_parent(place) || (as_folder && remove_upper_folder(place))) return -1;
  if (really_exists(place->beneath)) return put_link(place, MARK, "");
  return as_folder ? 0 : SYSCALL(unlinkat, AT_FDCWD, place->upper, 0);
}

/* A hard link would let a write reach the user's file, so the new name only refers to it. */
int link_to_users_file(const struct place *source, struct place *target) {
  return put_link(target, MARK, source->lower);
}

int move_entry(struct place *source, struct place *target) {
  bool is_folder = S_ISDIR(source->type);
  if (source->state == ABSENT) return fail(ENOENT);
  if (!strcmp(source->path, target->path)) return 0;
  if (is_inside(target->path, source->path)) return fail(EINVAL);
  if (target->state != ABSENT && S_ISDIR(target->type) != is_folder)
    return fail(is_folder ? ENOTDIR : EISDIR);
  if (prepare_parent(source) || prepare_parent(target)) return -1;
  if (is_folder) {
    if (target->state != ABSENT && remove_entry(target, true)) return -1;
    if (make_upper_folders(source->upper, true) || pin_lower(source->upper, source->lower))
      return -1;
    SYSCALL(unlinkat, AT_FDCWD, target->upper, 0);
  }
  if (!is_folder && source->state == USERS)
    return link_to_users_file(source, target) ? -1 : remove_entry(source, false);
  if (!SYSCALL(renameat, AT_FDCWD, source->upper, AT_FDCWD, target->upper))
    return hide_what_is_beneath(source);
  int code = errno;
  if (is_folder) hide_what_is_beneath(target);
  return fail(code);
}

static int remove_for_real(const char *path, const struct stat *status, int type, struct FTW *at) {
  SYSCALL(unlinkat, AT_FDCWD, path, type == FTW_DP ? AT_REMOVEDIR : 0);
  return 0;
}

/* On the check's own node, the check reads this folder first, and then removes it itself. */
EXPORTED void compile_cookbook_free_memory(void) {
  char host[300];
  own_host(host);
  if (strcmp(host, settings.gateway_host))
    nftw(settings.memory, remove_for_real, 16, FTW_DEPTH | FTW_PHYS);
}
