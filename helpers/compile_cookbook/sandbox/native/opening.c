/* The C library's functions that open a file. */
#include "sandbox.h"

#include <semaphore.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/random.h>

int open_at(int folder, const char *name, int flags, mode_t mode) {
  struct place place;
  if (prepare_to_open(&place, folder, name, flags)) return -1;
  return done_changing(&place, SYSCALL(openat, place.folder, place.name, flags, mode));
}

#define MODE_AFTER(flags) \
  ({ \
    va_list more; \
    va_start(more, flags); \
    mode_t mode = \
        (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(more, mode_t) : 0; \
    va_end(more); \
    mode; \
  })

static int our_open(const char *name, int flags, ...) {
  return open_at(AT_FDCWD, name, flags, MODE_AFTER(flags));
}
REPLACE_WITH_64(open, our_open);
REPLACE(__open_2, our_open);
REPLACE(__open64_2, our_open);

static int our_openat(int folder, const char *name, int flags, ...) {
  return open_at(folder, name, flags, MODE_AFTER(flags));
}
REPLACE_WITH_64(openat, our_openat);
REPLACE(__openat_2, our_openat);
REPLACE(__openat64_2, our_openat);

static int our_creat(const char *name, mode_t mode) {
  return open_at(AT_FDCWD, name, O_WRONLY | O_CREAT | O_TRUNC, mode);
}
REPLACE_WITH_64(creat, our_creat);

static FILE *open_stream(const char *name, const char *mode, FILE *reused) {
  struct place place;
  int flags = strchr(mode, '+') ? O_RDWR : *mode == 'r' ? O_RDONLY : O_WRONLY;
  flags |= (*mode == 'r' ? 0 : O_CREAT) | (*mode == 'w' ? O_TRUNC : 0) |
           (strchr(mode, 'x') ? O_EXCL : 0);
  if (prepare_to_open(&place, AT_FDCWD, name, flags)) return NULL;
  FILE *stream =
      reused ? ORIGINAL(freopen)(place.name, mode, reused) : ORIGINAL(fopen)(place.name, mode);
  done_changing(&place, stream ? 0 : -1);
  return stream;
}
REPLACE_WITH_64(freopen, open_stream);

static FILE *our_fopen(const char *name, const char *mode) { return open_stream(name, mode, NULL); }
REPLACE_WITH_64(fopen, our_fopen);

/* For code that writes with system calls of its own. See ../adapters.py. */
EXPORTED int compile_cookbook_path_to_replace(const char *name, char path[static PATH_MAX]) {
  struct place place;
  if (locate_to_change(&place, AT_FDCWD, name, false)) return -1;
  int result = place.state == ABSENT ? prepare_to_create(&place) : prepare_to_write(&place, false);
  snprintf(path, PATH_MAX, "%s", place.name);
  return done_changing(&place, result);
}

/* The C library's own versions of the functions below open their files without calling `open`. */

static int make_unique(char *pattern, int suffix, int flags, bool as_folder) {
  static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
  int start = (int)strlen(pattern) - suffix - 6, result;
  if (suffix < 0 || start < 0 || strncmp(pattern + start, "XXXXXX", 6)) return fail(EINVAL);
  do {
    unsigned char random[6];
    if (getrandom(random, 6, 0) < 0) return -1;
    for (int i = 0; i < 6; i++) pattern[start + i] = letters[random[i] % (sizeof letters - 1)];
    result = as_folder ? mkdir_at(AT_FDCWD, pattern, 0700)
                       : open_at(AT_FDCWD, pattern,
                                 (flags & ~O_ACCMODE) | O_RDWR | O_CREAT | O_EXCL, 0600);
  } while (result < 0 && errno == EEXIST);
  return result;
}

static int our_mkostemps(char *name, int suffix, int flags) {
  return make_unique(name, suffix, flags, false);
}
static int our_mkostemp(char *name, int flags) { return make_unique(name, 0, flags, false); }
static int our_mkstemps(char *name, int suffix) { return make_unique(name, suffix, 0, false); }
static int our_mkstemp(char *name) { return make_unique(name, 0, 0, false); }
static char *our_mkdtemp(char *name) { return make_unique(name, 0, 0, true) ? NULL : name; }
REPLACE_WITH_64(mkostemps, our_mkostemps);
REPLACE_WITH_64(mkostemp, our_mkostemp);
REPLACE_WITH_64(mkstemps, our_mkstemps);
REPLACE_WITH_64(mkstemp, our_mkstemp);
REPLACE(mkdtemp, our_mkdtemp);

static FILE *our_tmpfile(void) {
  char name[] = "/tmp/tmpfileXXXXXX";
  int file = our_mkstemp(name);
  if (file < 0) return NULL;
  unlink_at(AT_FDCWD, name, 0);
  return fdopen(file, "w+");
}
REPLACE_WITH_64(tmpfile, our_tmpfile);

static int open_shared(const char *prefix, const char *name, int flags, mode_t mode) {
  char path[PATH_MAX];
  if (!FORMAT(path, "/dev/shm/%s%s", prefix, name + strspn(name, "/"))) return fail(ENAMETOOLONG);
  return open_at(AT_FDCWD, path, flags | O_NOFOLLOW | O_CLOEXEC, mode);
}

static int unlink_shared(const char *prefix, const char *name) {
  char path[PATH_MAX];
  if (!FORMAT(path, "/dev/shm/%s%s", prefix, name + strspn(name, "/"))) return fail(ENAMETOOLONG);
  return unlink_at(AT_FDCWD, path, 0);
}

static int our_shm_open(const char *name, int flags, mode_t mode) {
  return open_shared("", name, flags, mode);
}
static int our_shm_unlink(const char *name) { return unlink_shared("", name); }
static int our_sem_unlink(const char *name) { return unlink_shared("sem.", name); }
static int our_sem_close(sem_t *semaphore) { return munmap(semaphore, sizeof *semaphore); }
REPLACE(shm_open, our_shm_open);
REPLACE(shm_unlink, our_shm_unlink);
REPLACE(sem_unlink, our_sem_unlink);
REPLACE(sem_close, our_sem_close);

/* A named semaphore is a file in /dev/shm that holds one sem_t. multiprocessing's locks use them.
 */
static sem_t *our_sem_open(const char *name, int flags, ...) {
  va_list more;
  va_start(more, flags);
  mode_t mode = flags & O_CREAT ? va_arg(more, mode_t) : 0;
  unsigned value = flags & O_CREAT ? va_arg(more, unsigned) : 0;
  va_end(more);
  int file = flags & O_CREAT ? open_shared("sem.", name, O_RDWR | O_CREAT | O_EXCL, mode) : -1;
  bool is_new = file >= 0;
  if (!is_new && (!(flags & O_CREAT) || (errno == EEXIST && !(flags & O_EXCL))))
    file = open_shared("sem.", name, O_RDWR, 0);
  if (file < 0) return SEM_FAILED;
  sem_t *semaphore = ftruncate(file, sizeof(sem_t))
                         ? MAP_FAILED
                         : mmap(NULL, sizeof(sem_t), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  return semaphore == MAP_FAILED || (is_new && sem_init(semaphore, 1, value)) ? SEM_FAILED
                                                                              : semaphore;
}
REPLACE(sem_open, our_sem_open);
