/* The C library's functions that look at a path and change nothing. */
#include "sandbox.h"

#include <sys/inotify.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>

int stat_at(int folder, const char *name, struct stat *status, int flags) {
  struct place place;
  struct stat upper;
  if (locate(&place, folder, name, !(flags & AT_SYMLINK_NOFOLLOW)) ||
      SYSCALL(newfstatat, place.folder, place.name, status, flags))
    return -1;
  /* Python's import system notices a new module by the time of its folder. */
  if (place.state == OWN && S_ISDIR(place.type) && !real_lstat(place.upper, &upper))
    status->st_mtim = upper.st_mtim;
  return 0;
}
static int our_stat(const char *name, struct stat *status) {
  return stat_at(AT_FDCWD, name, status, 0);
}
static int our_lstat(const char *name, struct stat *status) {
  return stat_at(AT_FDCWD, name, status, AT_SYMLINK_NOFOLLOW);
}
REPLACE_WITH_64(fstatat, stat_at);
REPLACE_WITH_64(stat, our_stat);
REPLACE_WITH_64(lstat, our_lstat);

/* Programs that were built for glibc before 2.33 call these, as most wheels do. */
static int our_xstat(int version, const char *name, struct stat *status) {
  return our_stat(name, status);
}
static int our_lxstat(int version, const char *name, struct stat *status) {
  return our_lstat(name, status);
}
static int our_fxstatat(int version, int folder, const char *name, struct stat *status, int flags) {
  return stat_at(folder, name, status, flags);
}
REPLACE_WITH_64(__xstat, our_xstat);
REPLACE_WITH_64(__lxstat, our_lxstat);
REPLACE_WITH_64(__fxstatat, our_fxstatat);

static int our_statx(int folder, const char *name, int flags, unsigned mask, void *status) {
  struct place place;
  if (locate(&place, folder, name, !(flags & AT_SYMLINK_NOFOLLOW))) return -1;
  return SYSCALL(statx, place.folder, place.name, flags, mask, status);
}
REPLACE(statx, our_statx);

static int our_faccessat(int folder, const char *name, int mode, int flags) {
  struct place place;
  if (locate(&place, folder, name, !(flags & AT_SYMLINK_NOFOLLOW))) return -1;
  int result = flags ? ORIGINAL(faccessat)(place.folder, place.name, mode, flags)
                     : SYSCALL(faccessat, place.folder, place.name, mode);
  /* The sandbox has made that mount read-only, and redirects what is written there. */
  return result && errno == EROFS && place.state != DIRECT ? 0 : result;
}
static int our_access(const char *name, int mode) { return our_faccessat(AT_FDCWD, name, mode, 0); }
static int our_eaccess(const char *name, int mode) {
  return our_faccessat(AT_FDCWD, name, mode, AT_EACCESS);
}
REPLACE(faccessat, our_faccessat);
REPLACE(access, our_access);
REPLACE(eaccess, our_eaccess);
REPLACE(euidaccess, our_eaccess);

ssize_t readlink_at(int folder, const char *name, char *buffer, size_t size) {
  struct place place;
  if (locate(&place, folder, name, false)) return -1;
  return SYSCALL(readlinkat, place.folder, place.name, buffer, size);
}
static ssize_t our_readlink(const char *name, char *buffer, size_t size) {
  return readlink_at(AT_FDCWD, name, buffer, size);
}
REPLACE(readlinkat, readlink_at);
REPLACE(__readlinkat_chk, readlink_at);
REPLACE(readlink, our_readlink);
REPLACE(__readlink_chk, our_readlink);

static char *our_realpath(const char *name, char *result) {
  struct place place;
  if (locate(&place, AT_FDCWD, name, true)) return NULL;
  /* Before glibc 2.36, dlsym finds an old realpath, which does not accept NULL as its buffer. */
  if (place.diverted ? !really_exists(place.name) : !ORIGINAL(realpath)(name, place.path))
    return NULL;
  return result ? strcpy(result, place.path) : strdup(place.path);
}
static char *our_canonicalize(const char *name) { return our_realpath(name, NULL); }
REPLACE(realpath, our_realpath);
REPLACE(__realpath_chk, our_realpath);
REPLACE(canonicalize_file_name, our_canonicalize);

static char *our_getcwd(char *result, size_t size) {
  char actual[PATH_MAX], buffer[PATH_MAX];
  bool found = is_active() && SYSCALL(getcwd, actual, PATH_MAX) > 0;
  const char *path = found ? without_upper(actual, buffer) : actual;
  if (path == actual) return ORIGINAL(getcwd)(result, size);
  if ((result || size) && strlen(path) >= size) return fail(ERANGE), NULL;
  if (!result && !(result = malloc(size ? size : strlen(path) + 1))) return NULL;
  return strcpy(result, path);
}
static char *our_current_dir_name(void) { return our_getcwd(NULL, 0); }
REPLACE(getcwd, our_getcwd);
REPLACE(__getcwd_chk, our_getcwd);
REPLACE(get_current_dir_name, our_current_dir_name);

/* Make `call` on `place`, which is where the function's argument `name` leads. */
#define AT_ITS_PLACE(follow, call) \
  struct place place; \
  return locate(&place, AT_FDCWD, name, follow) ? -1 : call

static int our_chdir(const char *name) { AT_ITS_PLACE(true, SYSCALL(chdir, place.name)); }
static int our_statfs(const char *name, void *status) {
  AT_ITS_PLACE(true, SYSCALL(statfs, place.name, status));
}
static int our_statvfs(const char *name, struct statvfs *status) {
  AT_ITS_PLACE(true, ORIGINAL(statvfs)(place.name, status));
}
static long our_pathconf(const char *name, int what) {
  AT_ITS_PLACE(true, ORIGINAL(pathconf)(place.name, what));
}
static int our_watch(int watcher, const char *name, uint32_t mask) {
  AT_ITS_PLACE(true, SYSCALL(inotify_add_watch, watcher, place.name, mask));
}
static ssize_t our_getxattr(const char *name, const char *key, void *value, size_t size) {
  AT_ITS_PLACE(true, SYSCALL(getxattr, place.name, key, value, size));
}
static ssize_t our_lgetxattr(const char *name, const char *key, void *value, size_t size) {
  AT_ITS_PLACE(false, SYSCALL(lgetxattr, place.name, key, value, size));
}
static ssize_t our_listxattr(const char *name, char *keys, size_t size) {
  AT_ITS_PLACE(true, SYSCALL(listxattr, place.name, keys, size));
}
static ssize_t our_llistxattr(const char *name, char *keys, size_t size) {
  AT_ITS_PLACE(false, SYSCALL(llistxattr, place.name, keys, size));
}
REPLACE(chdir, our_chdir);
REPLACE_WITH_64(statfs, our_statfs);
REPLACE_WITH_64(statvfs, our_statvfs);
REPLACE(pathconf, our_pathconf);
REPLACE(inotify_add_watch, our_watch);
REPLACE(getxattr, our_getxattr);
REPLACE(lgetxattr, our_lgetxattr);
REPLACE(listxattr, our_listxattr);
REPLACE(llistxattr, our_llistxattr);
