/* The C library's functions that start a program or load a library. */
#include "sandbox.h"

#include <elf.h>
#include <spawn.h>

/* A statically linked program loads no library, so it sees the real files and cannot write. */
static bool is_static(const char *path) {
  Elf64_Ehdr header;
  Elf64_Phdr segment;
  int file = SYSCALL(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  bool found = SYSCALL(read, file, &header, sizeof header) == sizeof header &&
               !memcmp(header.e_ident, ELFMAG, SELFMAG);
  for (int i = 0; found && i < header.e_phnum; i++)
    found =
        SYSCALL(pread64, file, &segment, sizeof segment, header.e_phoff + i * sizeof segment) > 0 &&
        segment.p_type != PT_INTERP;
  SYSCALL(close, file);
  return found;
}

struct launch {
  struct place place;
  char preload[2 * PATH_MAX], layer[PATH_MAX];
};

static size_t count_variables(char *const *variables) {
  size_t count = 0;
  while (variables && variables[count]) count++;
  return count;
}

/* Keep the program in the sandbox, even if the job has cleared or replaced LD_PRELOAD. `result`
 * needs room for three more entries than `variables` has. */
static int prepare(struct launch *launch, const char *name, bool search, char *const *arguments,
                   char *const *variables, char **result) {
  const char *others = "";
  size_t count = 0;
  bool is_path = !search || strchr(name, '/');
  /* This comes first, because another thread may free the list when it sets a variable. */
  for (; variables && *variables; variables++)
    if (is_active() && !strncmp(*variables, "LD_PRELOAD=", 11))
      others = *variables + 11;
    else if (!is_active() || strncmp(*variables, LAYER_VARIABLE "=", sizeof LAYER_VARIABLE))
      result[count++] = *variables;
  if (locate(&launch->place, AT_FDCWD, is_path ? name : NULL, true)) return -1;
  if (!is_path) launch->place.name = name;
  if (is_active() && (!is_path || really_exists(launch->place.name)) &&
      refuses_to_run(name, arguments))
    return fail(EPERM);
  if (is_active()) {
    const char *ours = strstr(others, settings.library) ? "" : settings.library;
    if (!FORMAT(launch->preload, "LD_PRELOAD=%s%s%s", others, *others && *ours ? ":" : "", ours) ||
        !FORMAT(launch->layer, LAYER_VARIABLE "=%s", settings.layer))
      return fail(E2BIG);
    result[count++] = launch->preload;
    result[count++] = launch->layer;
    if (is_path && is_static(launch->place.name)) record("static_program", name);
  }
  result[count] = NULL;
  return 0;
}

static int execute(const char *name, bool search, char *const *arguments, char *const *variables) {
  struct launch launch;
  char *all[count_variables(variables) + 3];
  if (prepare(&launch, name, search, arguments, variables, all)) return -1;
  if (search)
    ORIGINAL(execvpe)(launch.place.name, arguments, all);
  else
    SYSCALL(execve, launch.place.name, arguments, all);
  if (errno == EACCES && is_active()) record("no_permission", name);
  return -1;
}
static int our_execve(const char *name, char *const *arguments, char *const *variables) {
  return execute(name, false, arguments, variables);
}
static int our_execvpe(const char *name, char *const *arguments, char *const *variables) {
  return execute(name, true, arguments, variables);
}
static int our_execv(const char *name, char *const *arguments) {
  return execute(name, false, arguments, environ);
}
static int our_execvp(const char *name, char *const *arguments) {
  return execute(name, true, arguments, environ);
}
REPLACE(execve, our_execve);
REPLACE(execvpe, our_execvpe);
REPLACE(execv, our_execv);
REPLACE(execvp, our_execvp);

#define SPAWN(function, search) \
  static int our_##function( \
      pid_t *child, const char *name, const posix_spawn_file_actions_t *actions, \
      const posix_spawnattr_t *attributes, char *const *arguments, char *const *variables) { \
    struct launch launch; \
    char *all[count_variables(variables) + 3]; \
    if (prepare(&launch, name, search, arguments, variables, all)) return errno; \
    return ORIGINAL(function)(child, launch.place.name, actions, attributes, arguments, all); \
  } \
  REPLACE(function, our_##function)
SPAWN(posix_spawn, false);
SPAWN(posix_spawnp, true);

__attribute__((noinline)) static const char *library_path(const char *name) {
  static __thread char path[PATH_MAX];
  struct place place;
  if (!name || !strchr(name, '/') || locate(&place, AT_FDCWD, name, true) || !place.diverted)
    return name;
  return strcpy(path, place.name);
}

/* dlopen searches the RPATH of whoever called it, so this has to compile to a tail call. */
static void *our_dlopen(const char *name, int flags) {
  __typeof(&dlopen) original = ORIGINAL(dlopen);
  return original(library_path(name), flags);
}
REPLACE(dlopen, our_dlopen);
