/* The library that every program of a checked job loads through LD_PRELOAD.
 *
 * It replaces the C library's file and socket functions, so that a job keeps working while the
 * kernel refuses to let it change the user's files or reach the network. It only has to be
 * complete enough for jobs to run: a call that gets past it is refused by the kernel.
 *
 * Most of these functions can be called after vfork or from a signal handler, and so they do not
 * allocate memory. They reach the kernel through SYSCALL, and never through a replaced function.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Export `function` under the name of a function of the C library. */
#define REPLACE(name, function) \
  extern __typeof(function) replaced_##name __asm__(#name) \
      __attribute__((alias(#function), visibility("default")))
#define REPLACE_WITH_64(name, function) \
  REPLACE(name, function); \
  REPLACE(name##64, function)
/* The C library's own function of that name. */
#define ORIGINAL(name) \
  ({ \
    static void *found; \
    (__typeof(&name))(found ? found : (found = dlsym(RTLD_NEXT, #name))); \
  })
#define EXPORTED __attribute__((visibility("default")))

/* A system call whose unused sixth argument tells our seccomp filter that it comes from here. */
#define FROM_THIS_LIBRARY 0x636f6f6bL
#define SYSCALL(...) SYSCALL_(__VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SYSCALL_(name, a, b, c, d, e, ...) \
  syscall(SYS_##name, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), FROM_THIS_LIBRARY)

#define FORMAT(buffer, ...) (snprintf(buffer, sizeof(buffer), __VA_ARGS__) < (int)sizeof(buffer))

static inline int fail(int code) {
  errno = code;
  return -1;
}

static inline int real_lstat(const char *path, struct stat *status) {
  return SYSCALL(newfstatat, AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}

static inline bool really_exists(const char *path) {
  struct stat status;
  return !real_lstat(path, &status);
}

static inline bool is_inside(const char *path, const char *folder) {
  size_t length = strlen(folder);
  return !strncmp(path, folder, length) && (!path[length] || path[length] == '/');
}

/* settings.c: what ../layer.py has written for this run. */

#define LAYER_VARIABLE "COMPILE_COOKBOOK_SANDBOX"
#define MOST_FOLDERS 4096

struct settings {
  const char *layer;   /* The run's own folder. */
  const char *library; /* The path from which the job's programs load this library. */
  const char *stop;    /* Creating this file ends the run. */
  const char *upper;   /* Receives the run's writes, each under its full path. */
  const char *memory;  /* Receives those under /dev/shm, and lies in /dev/shm itself. */
  const char *direct[MOST_FOLDERS]; /* Folders that are written without any redirection. */
  int direct_count;
  bool in_overlay, needs_landlock, may_go_without_landlock, blocks_network;
  int gateway_port;
  const char *gateway_host;
};
extern struct settings settings;

bool is_active(void);
/* Leave a fact for the report. ../layer.py lists the kinds. */
void record(const char *kind, const char *text);
void own_host(char host[static 300]);

/* confine.c */

bool is_confined(void);
bool apply_landlock(void);
bool apply_seccomp(bool guard_metadata);

/* outside.c */

/* Whether this program would act outside the sandbox. If so, that is recorded for the report. */
bool refuses_to_run(const char *program, char *const *arguments);

/* view.c: the files as the run sees them. */

/* In the upper folder, names and link targets that start with this are the view's own marks. */
#define MARK "\1"

struct place {
  enum {
    DIRECT, /* The kernel can be given the call as it is. */
    ABSENT, /* The folder is there, and has nothing of that name. */
    USERS,  /* It is the user's own file or folder, which is at `lower`. */
    OWN     /* It is at `upper`. A folder also shows what is in `lower`, unless that is empty. */
  } state;
  mode_t type;
  bool diverted; /* The path leads elsewhere than it does for the kernel. */
  char path[PATH_MAX], upper[PATH_MAX], lower[PATH_MAX];
  char beneath[PATH_MAX]; /* What would show here if the upper folder had no entry. */
  int folder;             /* With `name`, the arguments for a system call that reads it. */
  const char *name;
};

int locate(struct place *place, int folder, const char *name, bool follow);
int locate_to_change(struct place *place, int folder, const char *name, bool follow);
int done_changing(const struct place *place, int result);
const char *without_upper(const char *path, char buffer[static PATH_MAX]);
int make_upper_folders(const char *upper, bool last_too);

/* changes.c: changing the view. These need `locate_to_change`. */

int prepare_to_create(struct place *place);
int prepare_to_write(struct place *place, bool keep_content);
int prepare_to_open(struct place *place, int folder, const char *name, int flags);
int create_folder(struct place *place, mode_t mode);
int remove_entry(struct place *place, bool as_folder);
int move_entry(struct place *source, struct place *target);
int link_to_users_file(const struct place *source, struct place *target);
int copy_content(int from, int to);

/* The replaced functions that other files build on. */

int open_at(int folder, const char *name, int flags, mode_t mode);
int stat_at(int folder, const char *name, struct stat *status, int flags);
int mkdir_at(int folder, const char *name, mode_t mode);
int unlink_at(int folder, const char *name, int flags);
int symlink_at(const char *target, int folder, const char *name);
ssize_t readlink_at(int folder, const char *name, char *buffer, size_t size);
DIR *open_folder(const char *name);
struct dirent *read_folder(DIR *folder);
int close_folder(DIR *folder);
