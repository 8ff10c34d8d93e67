/* Putting a process into a run's sandbox. */
#include "sandbox.h"

#include <sys/utsname.h>

/* ../layer.py looks for this sentence in what the job printed. */
#define NOT_SHARED "compile-cookbook: this node cannot read the check's scratch folder"

struct settings settings;
static bool started, active;
static char layer[PATH_MAX], text[1 << 18];

void own_host(char host[static 300]) {
  struct utsname names;
  struct stat network = {0};
  uname(&names);
  SYSCALL(newfstatat, AT_FDCWD, "/proc/self/ns/net", &network, 0);
  snprintf(host, 300, "%s-%lu", names.nodename, (unsigned long)network.st_ino);
}

void record(const char *kind, const char *about) {
  char host[300], path[PATH_MAX], line[PATH_MAX + 64];
  int before = errno;
  own_host(host);
  /* Each node has its own file, because appending from several is not safe on NFS. */
  if (FORMAT(path, "%s/events/%s", layer, host) && FORMAT(line, "%s=%s", kind, about)) {
    int file = SYSCALL(openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    SYSCALL(write, file, line, strlen(line) + 1);
    SYSCALL(close, file);
  }
  errno = before;
}

static void end_the_run(const char *kind) {
  struct utsname names;
  uname(&names);
  record(kind, names.nodename);
  SYSCALL(openat, AT_FDCWD, settings.stop, O_WRONLY | O_CREAT, 0600);
  _exit(1);
}

/* The file has entries of the form key=value, and a zero byte after each. */
static bool read_settings(void) {
  char path[PATH_MAX];
  int file = FORMAT(path, "%s/settings", layer) ? SYSCALL(openat, AT_FDCWD, path, O_RDONLY) : -1;
  ssize_t size = SYSCALL(read, file, text, sizeof text - 1);
  SYSCALL(close, file);
  for (char *key = text, *value; key < text + size; key = value + strlen(value) + 1) {
    if (!(value = strchr(key, '='))) return false;
    *value++ = 0;
    if (!strcmp(key, "library")) settings.library = value;
    if (!strcmp(key, "stop")) settings.stop = value;
    if (!strcmp(key, "upper")) settings.upper = value;
    if (!strcmp(key, "memory")) settings.memory = value;
    if (!strcmp(key, "gateway_port")) settings.gateway_port = atoi(value);
    if (!strcmp(key, "gateway_host")) settings.gateway_host = value;
    if (!strcmp(key, "direct") && settings.direct_count < MOST_FOLDERS)
      settings.direct[settings.direct_count++] = value;
    settings.in_overlay |= !strcmp(key, "in_overlay");
    settings.needs_landlock |= !strcmp(key, "needs_landlock");
    settings.may_go_without_landlock |= !strcmp(key, "may_go_without_landlock");
    settings.blocks_network |= !strcmp(key, "blocks_network");
  }
  return size > 0;
}

/* The kernel's restrictions are inherited, so only the first process on each node asks for them. */
static void confine(void) {
  make_upper_folders(settings.memory, true);
  bool has_landlock = settings.needs_landlock && apply_landlock();
  bool has_seccomp = apply_seccomp(has_landlock);
  if (settings.needs_landlock && !(has_landlock && has_seccomp)) {
    if (!settings.may_go_without_landlock) end_the_run("cannot_contain_writes");
    record("writes_not_contained", "");
  }
  if (settings.blocks_network && !has_seccomp) end_the_run("cannot_contain_network");
}

EXPORTED void compile_cookbook_enter(const char *folder) {
  char path[PATH_MAX];
  started = true;
  settings.layer = layer;
  if (!FORMAT(layer, "%s", folder) || !read_settings()) {
    dprintf(2, NOT_SHARED ", %s.\n", folder);
    _exit(1);
  }
  /* This file is on a mount that exists only in the overlay's namespace. A process on another
   * node, or behind a daemon, would see the real files while its peers see the overlay. */
  if (settings.in_overlay && FORMAT(path, "%s/namespace/inside", layer) && !really_exists(path))
    end_the_run("outside_overlay");
  if (!is_confined()) confine();
  active = true;
}

/* Another library's constructor may open a file before ours has run. */
bool is_active(void) {
  if (!started && environ) {
    int before = errno;
    const char *folder = getenv(LAYER_VARIABLE);
    started = true;
    if (folder) compile_cookbook_enter(folder);
    errno = before;
  }
  return active;
}

EXPORTED bool compile_cookbook_is_active(void) { return is_active(); }

EXPORTED void compile_cookbook_record(const char *kind, const char *about) { record(kind, about); }

__attribute__((constructor)) static void start(void) { is_active(); }
