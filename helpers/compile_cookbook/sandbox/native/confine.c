/* Asking the kernel to refuse whatever this library has not redirected.
 *
 * https://docs.kernel.org/userspace-api/landlock.html
 * https://docs.kernel.org/userspace-api/seccomp_filter.html
 */
#include "sandbox.h"

#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/prctl.h>
#include <sys/socket.h>

/* A container's headers are often older than the kernel that it runs on. */
#ifndef SYS_landlock_create_ruleset
#define SYS_landlock_create_ruleset 444
#define SYS_landlock_add_rule 445
#define SYS_landlock_restrict_self 446
#endif
enum { FCHMODAT2 = 452, SETXATTRAT = 463, REMOVEXATTRAT = 466 };
enum { ASK_VERSION = 1, RULE_PATH_BENEATH = 1, KEEP_SPECULATION = 4 };
enum { WRITE_FILE = 1 << 1, MAKE_AND_REMOVE = 0x1ff0, REFER = 1 << 13, TRUNCATE = 1 << 14 };

#if defined(__x86_64__)
#define ARCHITECTURE AUDIT_ARCH_X86_64
#elif defined(__aarch64__)
#define ARCHITECTURE AUDIT_ARCH_AARCH64
#else
#error "The sandbox supports x86-64 and AArch64 processors."
#endif

static void allow(int rules, const char *path, uint64_t rights) {
  struct __attribute__((packed)) {
    uint64_t rights;
    int32_t file;
  } rule = {rights, SYSCALL(openat, AT_FDCWD, path, O_PATH | O_NOFOLLOW)};
  SYSCALL(landlock_add_rule, rules, RULE_PATH_BENEATH, &rule);
  SYSCALL(close, rule.file);
}

/* One rule for /dev would also cover /dev/shm, where people keep data sets, and the disks. */
static void allow_devices(int rules) {
  char entries[4096] __attribute__((aligned(8))), path[PATH_MAX];
  int folder = SYSCALL(openat, AT_FDCWD, "/dev", O_RDONLY | O_DIRECTORY);
  for (long size; (size = SYSCALL(getdents64, folder, entries, sizeof entries)) > 0;)
    for (long at = 0; at < size; at += ((struct dirent *)(entries + at))->d_reclen) {
      const char *name = ((struct dirent *)(entries + at))->d_name;
      struct stat status;
      if (*name != '.' && strcmp(name, "shm") && FORMAT(path, "/dev/%s", name) &&
          !real_lstat(path, &status) && !S_ISBLK(status.st_mode))
        allow(rules, path, WRITE_FILE);
    }
  SYSCALL(close, folder);
}

bool apply_landlock(void) {
  int version = SYSCALL(landlock_create_ruleset, NULL, 0, ASK_VERSION);
  uint64_t rights = WRITE_FILE | MAKE_AND_REMOVE;
  rights |= (version >= 2 ? REFER : 0) | (version >= 3 ? TRUNCATE : 0);
  int rules = SYSCALL(landlock_create_ruleset, &rights, sizeof rights);
  if (rules < 0) return false;
  for (int i = 0; i < settings.direct_count; i++) allow(rules, settings.direct[i], rights);
  allow(rules, settings.memory, rights);
  /* CUDA names its threads by writing to /proc/self/task. */
  allow(rules, "/proc", rights & (WRITE_FILE | TRUNCATE));
  allow_devices(rules);
  bool applied = !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !SYSCALL(landlock_restrict_self, rules);
  SYSCALL(close, rules);
  return applied;
}

/* Landlock does not restrict these, and before Linux 6.2 it does not restrict truncate either. */
static const int metadata_calls[] = {
    SYS_truncate,     SYS_fchmod,       SYS_fchmodat,  FCHMODAT2,     SYS_fchown, SYS_fchownat,
    SYS_utimensat,    SYS_setxattr,     SYS_lsetxattr, SYS_fsetxattr, SETXATTRAT, SYS_removexattr,
    SYS_lremovexattr, SYS_fremovexattr, REMOVEXATTRAT,
#ifdef __x86_64__
    SYS_chmod,        SYS_chown,        SYS_lchown,    SYS_utime,     SYS_utimes, SYS_futimesat,
#endif
};

#define ADD(instruction) (filter[length++] = (struct sock_filter)instruction)
#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define MASK(bits) BPF_STMT(BPF_ALU | BPF_AND | BPF_K, bits)
#define SKIP_IF(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, count, 0)
#define SKIP_UNLESS(value, count) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, 0, count)
#define ALLOW BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)
#define REFUSE(code) BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (code))

bool apply_seccomp(bool guard_metadata) {
  struct sock_filter filter[128];
  unsigned short length = 0;
  ADD(LOAD(arch)), ADD(SKIP_IF(ARCHITECTURE, 1)), ADD(ALLOW);
  /* The answer to the question that is_confined asks. */
  ADD(LOAD(nr)), ADD(SKIP_UNLESS(SYS_getpriority, 3));
  ADD(LOAD(args[0])), ADD(SKIP_UNLESS(FROM_THIS_LIBRARY, 1)), ADD(REFUSE(EALREADY));
  ADD(LOAD(args[5])), ADD(SKIP_UNLESS(FROM_THIS_LIBRARY, 1)), ADD(ALLOW);
  ADD(LOAD(nr));
  for (size_t i = 0; guard_metadata && i < sizeof metadata_calls / sizeof(int); i++)
    ADD(SKIP_UNLESS(metadata_calls[i], 1)), ADD(REFUSE(EACCES));
  /* A program that bypasses the C library gets no TCP socket. UDP stays, for name lookups. */
  if (settings.blocks_network) {
    ADD(SKIP_UNLESS(SYS_socket, 7));
    ADD(LOAD(args[0])), ADD(SKIP_IF(AF_INET, 1)), ADD(SKIP_UNLESS(AF_INET6, 4));
    ADD(LOAD(args[1])), ADD(MASK(0xf)), ADD(SKIP_UNLESS(SOCK_STREAM, 1)), ADD(REFUSE(ENETUNREACH));
  }
  ADD(ALLOW);
  struct sock_fprog program = {length, filter};
  return !prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) &&
         !SYSCALL(seccomp, SECCOMP_SET_MODE_FILTER, KEEP_SPECULATION, &program);
}

bool is_confined(void) { return SYSCALL(getpriority, FROM_THIS_LIBRARY) < 0 && errno == EALREADY; }
