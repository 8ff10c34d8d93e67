/* The C library's functions that make, remove and move the entries of a folder. */
#include "sandbox.h"

int mkdir_at(int folder, const char *name, mode_t mode) {
  struct place place;
  if (locate_to_change(&place, folder, name, false)) return -1;
  return done_changing(&place, create_folder(&place, mode));
}
static int our_mkdir(const char *name, mode_t mode) { return mkdir_at(AT_FDCWD, name, mode); }
REPLACE(mkdirat, mkdir_at);
REPLACE(mkdir, our_mkdir);

static int our_mknodat(int folder, const char *name, mode_t mode, dev_t device) {
  struct place place;
  if (locate_to_change(&place, folder, name, false)) return -1;
  return done_changing(&place, prepare_to_create(&place)
                                   ?: SYSCALL(mknodat, place.folder, place.name, mode, device));
}
static int our_mknod(const char *name, mode_t mode, dev_t device) {
  return our_mknodat(AT_FDCWD, name, mode, device);
}
static int our_mkfifoat(int folder, const char *name, mode_t mode) {
  return our_mknodat(folder, name, mode | S_IFIFO, 0);
}
static int our_mkfifo(const char *name, mode_t mode) { return our_mkfifoat(AT_FDCWD, name, mode); }
REPLACE(mknodat, our_mknodat);
REPLACE(mknod, our_mknod);
REPLACE(mkfifoat, our_mkfifoat);
REPLACE(mkfifo, our_mkfifo);

int symlink_at(const char *target, int folder, const char *name) {
  struct place place;
  if (locate_to_change(&place, folder, name, false)) return -1;
  return done_changing(
      &place, prepare_to_create(&place) ?: SYSCALL(symlinkat, target, place.folder, place.name));
}
static int our_symlink(const char *target, const char *name) {
  return symlink_at(target, AT_FDCWD, name);
}
REPLACE(symlinkat, symlink_at);
REPLACE(symlink, our_symlink);

int unlink_at(int folder, const char *name, int flags) {
  struct place place;
  if (locate_to_change(&place, folder, name, false)) return -1;
  if (place.state == DIRECT)
    return done_changing(&place, SYSCALL(unlinkat, place.folder, place.name, flags));
  return done_changing(&place, remove_entry(&place, flags & AT_REMOVEDIR));
}
static int our_unlink(const char *name) { return unlink_at(AT_FDCWD, name, 0); }
static int our_rmdir(const char *name) { return unlink_at(AT_FDCWD, name, AT_REMOVEDIR); }
static int our_remove(const char *name) {
  return !our_unlink(name) ? 0 : errno == EISDIR ? our_rmdir(name) : -1;
}
REPLACE(unlinkat, unlink_at);
REPLACE(unlink, our_unlink);
REPLACE(rmdir, our_rmdir);
REPLACE(remove, our_remove);

static int rename_at(int from, const char *source, int to, const char *target, unsigned flags);

/* The copy appears at once, so that another rank reads either the old content or the new. */
static int copy_file(const char *source, const char *target, const struct stat *status) {
  char draft[PATH_MAX], link[PATH_MAX] = "";
  int length = strrchr(target, '/') - target, result;
  if (!FORMAT(draft, "%.*s/.draft%ld", length, target, SYSCALL(gettid, 0)))
    return fail(ENAMETOOLONG);
  if (S_ISLNK(status->st_mode)) {
    result = readlink_at(AT_FDCWD, source, link, PATH_MAX - 1) < 0
                 ? -1
                 : symlink_at(link, AT_FDCWD, draft);
  } else if (S_ISREG(status->st_mode)) {
    struct timespec times[] = {status->st_atim, status->st_mtim};
    int from = open_at(AT_FDCWD, source, O_RDONLY | O_CLOEXEC, 0);
    int to = from < 0 ? -1
                      : open_at(AT_FDCWD, draft, O_WRONLY | O_CREAT | O_CLOEXEC,
                                status->st_mode & 07777);
    result = to < 0 || copy_content(from, to) || SYSCALL(utimensat, to, NULL, times) ? -1 : 0;
    int code = errno;
    SYSCALL(close, from), SYSCALL(close, to);
    errno = code;
  } else {
    return fail(EXDEV);
  }
  if (!result) return rename_at(AT_FDCWD, draft, AT_FDCWD, target, 0);
  int code = errno;
  unlink_at(AT_FDCWD, draft, 0);
  return fail(code);
}

/* The sandbox spreads one disk over several devices, and an overlay cannot rename a folder that it
 * did not make. A rename that works in a plain launch must work all the same. */
static int move_by_copying(const char *source, const char *target) {
  struct stat status;
  if (stat_at(AT_FDCWD, source, &status, AT_SYMLINK_NOFOLLOW)) return -1;
  if (!S_ISDIR(status.st_mode)) return copy_file(source, target, &status) ?: our_unlink(source);
  if (is_inside(target, source)) return fail(EINVAL);
  if ((our_rmdir(target) && errno != ENOENT) || our_mkdir(target, (status.st_mode & 07777) | 0700))
    return -1;
  DIR *folder = open_folder(source);
  int result = folder ? 0 : -1;
  for (struct dirent *entry; !result && (entry = read_folder(folder));) {
    char from[PATH_MAX], to[PATH_MAX];
    if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..")) continue;
    bool fits =
        FORMAT(from, "%s/%s", source, entry->d_name) && FORMAT(to, "%s/%s", target, entry->d_name);
    result = fits ? rename_at(AT_FDCWD, from, AT_FDCWD, to, 0) : fail(ENAMETOOLONG);
  }
  if (folder) close_folder(folder);
  return result ?: our_rmdir(source);
}

static int rename_places(struct place *source, struct place *target, unsigned flags) {
  bool is_direct = source->state == DIRECT && target->state == DIRECT;
  if (!is_direct && (flags & ~RENAME_NOREPLACE)) return fail(EINVAL);
  int result = is_direct ? SYSCALL(renameat2, source->folder, source->name, target->folder,
                                   target->name, flags)
                         : fail(EXDEV);
  if (!result || errno != EXDEV || !is_active() || (flags & ~RENAME_NOREPLACE)) return result;
  if (!*source->path || !*target->path) return fail(ENOENT);
  if (flags && target->type) return fail(EEXIST);
  if (source->state != DIRECT && target->state != DIRECT) result = move_entry(source, target);
  return result && errno == EXDEV ? move_by_copying(source->path, target->path) : result;
}

static int rename_at(int from, const char *old_name, int to, const char *new_name, unsigned flags) {
  struct place source, target;
  if (locate_to_change(&source, from, old_name, false)) return -1;
  if (locate_to_change(&target, to, new_name, false)) return done_changing(&source, -1);
  return done_changing(&source, done_changing(&target, rename_places(&source, &target, flags)));
}
static int our_renameat(int from, const char *source, int to, const char *target) {
  return rename_at(from, source, to, target, 0);
}
static int our_rename(const char *source, const char *target) {
  return rename_at(AT_FDCWD, source, AT_FDCWD, target, 0);
}
REPLACE(renameat2, rename_at);
REPLACE(renameat, our_renameat);
REPLACE(rename, our_rename);

static int link_places(struct place *source, struct place *target, int flags) {
  struct stat status;
  if (SYSCALL(newfstatat, source->folder, source->name, &status,
              (flags & AT_SYMLINK_FOLLOW ? 0 : AT_SYMLINK_NOFOLLOW) | (flags & AT_EMPTY_PATH)))
    return -1;
  if (S_ISDIR(status.st_mode)) return fail(EPERM);
  if (prepare_to_create(target)) return -1;
  if (source->state == USERS && target->state != DIRECT) return link_to_users_file(source, target);
  int result =
      source->state == USERS && !really_exists(target->path)
          ? fail(EXDEV)
          : SYSCALL(linkat, source->folder, source->name, target->folder, target->name, flags);
  bool can_copy = is_active() && *source->path && *target->path;
  return result && errno == EXDEV && can_copy ? copy_file(source->path, target->path, &status)
                                              : result;
}

static int our_linkat(int from, const char *old_name, int to, const char *new_name, int flags) {
  struct place source, target;
  if (locate_to_change(&source, from, old_name, flags & AT_SYMLINK_FOLLOW)) return -1;
  if (locate_to_change(&target, to, new_name, false)) return done_changing(&source, -1);
  return done_changing(&source, done_changing(&target, link_places(&source, &target, flags)));
}
static int our_link(const char *source, const char *target) {
  return our_linkat(AT_FDCWD, source, AT_FDCWD, target, 0);
}
REPLACE(linkat, our_linkat);
REPLACE(link, our_link);
