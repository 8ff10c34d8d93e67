/* The C library's functions that change a file's size, mode, owner, times or attributes. */
#include "sandbox.h"

#include <sys/time.h>
#include <utime.h>

/* A name such as /proc/self/fd/3 leads to the user's real file, past the run's view. */
static const char *without_descriptor(const char *name, char buffer[static PATH_MAX]) {
  bool is_link = name && (is_inside(name, "/proc") || is_inside(name, "/dev/fd"));
  return is_link && ORIGINAL(realpath)(name, buffer) ? buffer : name;
}

/* Make `call` on `place`, which is the run's own copy of the file. */
#define ON_A_COPY(folder, name, follow, call) \
  struct place place; \
  char resolved[PATH_MAX]; \
  if (locate_to_change(&place, folder, without_descriptor(name, resolved), follow)) return -1; \
  return done_changing(&place, prepare_to_write(&place, true) ?: (call))

/* A descriptor that was opened only to read can still change the real file's metadata. */
static bool is_users_file(int file, char path[static PATH_MAX]) {
  char link[32];
  struct place place;
  if (!is_active() || !FORMAT(link, "/proc/self/fd/%d", file)) return false;
  ssize_t size = SYSCALL(readlinkat, AT_FDCWD, link, path, PATH_MAX - 1);
  if (size <= 0 || *path != '/') return false;
  path[size] = 0;
  if (is_inside(path, settings.upper) || is_inside(path, settings.memory)) return false;
  return locate(&place, AT_FDCWD, path, false) || place.state != DIRECT;
}

static int our_truncate(const char *name, off_t size) {
  int file = open_at(AT_FDCWD, name, O_WRONLY | O_CLOEXEC | (size ? 0 : O_TRUNC), 0);
  if (file < 0) return -1;
  int result = ftruncate(file, size);
  close(file);
  return result;
}
REPLACE_WITH_64(truncate, our_truncate);

static int our_fchmodat(int folder, const char *name, mode_t mode, int flags) {
  struct stat status;
  if (flags & AT_SYMLINK_NOFOLLOW && !stat_at(folder, name, &status, flags) &&
      S_ISLNK(status.st_mode))
    return fail(EOPNOTSUPP);
  ON_A_COPY(folder, name, true, SYSCALL(fchmodat, place.folder, place.name, mode));
}
static int our_chmod(const char *name, mode_t mode) {
  return our_fchmodat(AT_FDCWD, name, mode, 0);
}
static int our_lchmod(const char *name, mode_t mode) {
  return our_fchmodat(AT_FDCWD, name, mode, AT_SYMLINK_NOFOLLOW);
}
static int our_fchmod(int file, mode_t mode) {
  char path[PATH_MAX];
  return is_users_file(file, path) ? our_chmod(path, mode) : SYSCALL(fchmod, file, mode);
}
REPLACE(fchmodat, our_fchmodat);
REPLACE(chmod, our_chmod);
REPLACE(lchmod, our_lchmod);
REPLACE(fchmod, our_fchmod);

static int our_fchownat(int folder, const char *name, uid_t user, gid_t group, int flags) {
  char path[PATH_MAX];
  if (!*name && is_users_file(folder, path)) name = path;
  ON_A_COPY(folder, name, !(flags & AT_SYMLINK_NOFOLLOW),
            SYSCALL(fchownat, place.folder, place.name, user, group, flags));
}
static int our_chown(const char *name, uid_t user, gid_t group) {
  return our_fchownat(AT_FDCWD, name, user, group, 0);
}
static int our_lchown(const char *name, uid_t user, gid_t group) {
  return our_fchownat(AT_FDCWD, name, user, group, AT_SYMLINK_NOFOLLOW);
}
static int our_fchown(int file, uid_t user, gid_t group) {
  return our_fchownat(file, "", user, group, AT_EMPTY_PATH);
}
REPLACE(fchownat, our_fchownat);
REPLACE(chown, our_chown);
REPLACE(lchown, our_lchown);
REPLACE(fchown, our_fchown);

static int our_utimensat(int folder, const char *name, const struct timespec *times, int flags) {
  char path[PATH_MAX];
  if ((!name || !*name) && is_users_file(folder, path)) name = path;
  ON_A_COPY(folder, name, !(flags & AT_SYMLINK_NOFOLLOW),
            SYSCALL(utimensat, place.folder, place.name, times, flags));
}
static int set_times(int folder, const char *name, const struct timeval *times, int flags) {
  struct timespec exact[2];
  for (int i = 0; times && i < 2; i++) TIMEVAL_TO_TIMESPEC(&times[i], &exact[i]);
  return our_utimensat(folder, name, times ? exact : NULL, flags);
}
static int our_futimens(int file, const struct timespec *times) {
  return our_utimensat(file, NULL, times, 0);
}
static int our_futimes(int file, const struct timeval *times) {
  return set_times(file, NULL, times, 0);
}
static int our_futimesat(int folder, const char *name, const struct timeval *times) {
  return set_times(folder, name, times, 0);
}
static int our_utimes(const char *name, const struct timeval *times) {
  return set_times(AT_FDCWD, name, times, 0);
}
static int our_lutimes(const char *name, const struct timeval *times) {
  return set_times(AT_FDCWD, name, times, AT_SYMLINK_NOFOLLOW);
}
static int our_utime(const char *name, const struct utimbuf *times) {
  return our_utimes(name,
                    times ? (struct timeval[]){{times->actime, 0}, {times->modtime, 0}} : NULL);
}
REPLACE(utimensat, our_utimensat);
REPLACE(futimens, our_futimens);
REPLACE(futimes, our_futimes);
REPLACE(futimesat, our_futimesat);
REPLACE(utimes, our_utimes);
REPLACE(lutimes, our_lutimes);
REPLACE(utime, our_utime);

static int our_setxattr(const char *name, const char *key, const void *value, size_t size,
                        int flags) {
  ON_A_COPY(AT_FDCWD, name, true, SYSCALL(setxattr, place.name, key, value, size, flags));
}
static int our_lsetxattr(const char *name, const char *key, const void *value, size_t size,
                         int flags) {
  ON_A_COPY(AT_FDCWD, name, false, SYSCALL(lsetxattr, place.name, key, value, size, flags));
}
static int our_fsetxattr(int file, const char *key, const void *value, size_t size, int flags) {
  char path[PATH_MAX];
  if (is_users_file(file, path)) return our_setxattr(path, key, value, size, flags);
  return SYSCALL(fsetxattr, file, key, value, size, flags);
}
static int our_removexattr(const char *name, const char *key) {
  ON_A_COPY(AT_FDCWD, name, true, SYSCALL(removexattr, place.name, key));
}
static int our_lremovexattr(const char *name, const char *key) {
  ON_A_COPY(AT_FDCWD, name, false, SYSCALL(lremovexattr, place.name, key));
}
static int our_fremovexattr(int file, const char *key) {
  char path[PATH_MAX];
  return is_users_file(file, path) ? our_removexattr(path, key) : SYSCALL(fremovexattr, file, key);
}
REPLACE(setxattr, our_setxattr);
REPLACE(lsetxattr, our_lsetxattr);
REPLACE(fsetxattr, our_fsetxattr);
REPLACE(removexattr, our_removexattr);
REPLACE(lremovexattr, our_lremovexattr);
REPLACE(fremovexattr, our_fremovexattr);
