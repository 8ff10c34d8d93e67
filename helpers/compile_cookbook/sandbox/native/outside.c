/* Keeping a job from acting on the user's other work: on a scheduler's queue, through a daemon that
 * runs programs for it, or by a signal, as a launch script does with `pkill -f train.py`. */
#include "sandbox.h"

#include <signal.h>

static bool is_one_of(const char *name, const char *const *names) {
  while (*names && strcmp(name, *names)) names++;
  return *names;
}

bool refuses_to_run(const char *program, char *const *arguments) {
  static const char *const programs[] = {"sbatch",  "scancel",     "qsub",   "qdel",
                                         "bsub",    "bkill",       "docker", "podman",
                                         "kubectl", "systemd-run", NULL};
  const char *name = basename(program);
  bool is_refused = !strcmp(name, "scontrol");
  for (; is_refused && arguments && *arguments; arguments++)
    is_refused = strcmp(*arguments, "show");
  if (!is_refused && !is_one_of(name, programs)) return false;
  record("acts_outside", name);
  return true;
}

/* This notices a program that was started by a function which this library does not replace. */
__attribute__((constructor)) static void notice_program(int count, char **arguments) {
  char name[17] = "";
  if (!is_active()) return;
  int before = errno, file = SYSCALL(openat, AT_FDCWD, "/proc/self/comm", O_RDONLY);
  SYSCALL(read, file, name, sizeof name - 1), SYSCALL(close, file);
  name[strcspn(name, "\n")] = 0;
  if (refuses_to_run(name, arguments)) _exit(1);
  if (!strcmp(name, "ssh") && !settings.blocks_network) record("ssh", "");
  errno = before;
}

/* Returns -1 if there is no such process. */
static int count_seccomp_filters(pid_t process) {
  char path[32], status[8192] = "";
  int file = FORMAT(path, "/proc/%d/status", process)
                 ? SYSCALL(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC)
                 : -1;
  SYSCALL(read, file, status, sizeof status - 1), SYSCALL(close, file);
  const char *line = strstr(status, "Seccomp_filters:");
  return line ? atoi(strchr(line, ':') + 1) : -1;
}

/* Every process of the job has our seccomp filter, on top of any that a container has set. A
 * negative number names a process group, which is judged by the process that leads it. */
static bool is_outside_the_job(pid_t target) {
  if (target == -1) return true;
  int filters = count_seccomp_filters(target ? abs(target) : getpgrp());
  return filters >= 0 && filters < count_seccomp_filters(getpid());
}

/* The job is told that it succeeded, so that a script under `set -e` goes on. */
static int our_kill(pid_t target, int signal) {
  int before = errno;
  bool is_dropped = signal && is_active() && is_outside_the_job(target);
  errno = before;
  return is_dropped ? 0 : SYSCALL(kill, target, signal);
}
static int our_killpg(pid_t group, int signal) {
  return group < 0 ? fail(EINVAL) : our_kill(-group, signal);
}
REPLACE(kill, our_kill);
REPLACE(killpg, our_killpg);
