/* The C library's socket functions. The job's processes reach each other, and every other TCP
 * connection goes to the gateway in ../gateway.py, which lets only downloads through. */
#include "sandbox.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <netinet/in.h>
#include <stddef.h>
#include <sys/socket.h>
#include <sys/un.h>

struct endpoint {
  char host[INET6_ADDRSTRLEN];
  int port;
};

static bool read_endpoint(const struct sockaddr *address, struct endpoint *endpoint) {
  const struct sockaddr_in *four = (const void *)address;
  const struct sockaddr_in6 *six = (const void *)address;
  if (!address || (address->sa_family != AF_INET && address->sa_family != AF_INET6)) return false;
  endpoint->port = ntohs(four->sin_port);
  if (address->sa_family == AF_INET)
    return inet_ntop(AF_INET, &four->sin_addr, endpoint->host, INET6_ADDRSTRLEN);
  if (IN6_IS_ADDR_V4MAPPED(&six->sin6_addr))
    return inet_ntop(AF_INET, six->sin6_addr.s6_addr + 12, endpoint->host, INET6_ADDRSTRLEN);
  return inet_ntop(AF_INET6, &six->sin6_addr, endpoint->host, INET6_ADDRSTRLEN);
}

static int own_port(int socket) {
  struct sockaddr_storage address;
  struct endpoint endpoint;
  socklen_t size = sizeof address;
  bool found =
      !SYSCALL(getsockname, socket, &address, &size) && read_endpoint((void *)&address, &endpoint);
  return found ? endpoint.port : 0;
}

/* The job's listening ports, and the addresses of its nodes, are empty files in the run's folder.
 */

static void register_peer(const char *name) {
  char path[PATH_MAX];
  if (FORMAT(path, "%s/peers/%s", settings.layer, name))
    SYSCALL(close, SYSCALL(openat, AT_FDCWD, path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
}

static bool is_registered(const char *name) {
  char path[PATH_MAX];
  struct stat status;
  /* Opening the folder makes NFS forget that the name was missing a moment ago. */
  int folder = FORMAT(path, "%s/peers", settings.layer)
                   ? SYSCALL(openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC)
                   : -1;
  bool found = !SYSCALL(newfstatat, folder, name, &status, 0);
  SYSCALL(close, folder);
  return found;
}

static bool is_jobs_port(int port) {
  char name[16];
  return FORMAT(name, "%d", port) && is_registered(name);
}

/* Whether `host` is an address of this node. With no `host`, register all of its addresses. */
static bool visit_own_addresses(const char *host) {
  struct ifaddrs *all;
  struct endpoint own;
  bool found = false;
  if (getifaddrs(&all)) return false;
  for (struct ifaddrs *one = all; one; one = one->ifa_next)
    if (read_endpoint(one->ifa_addr, &own)) {
      if (!host) register_peer(own.host);
      found |= host && !strcmp(host, own.host);
    }
  freeifaddrs(all);
  return found;
}

static bool is_this_node(const char *host) {
  return !strncmp(host, "127.", 4) || !strcmp(host, "0.0.0.0") || !strcmp(host, "::") ||
         visit_own_addresses(host);
}

static void register_port(int socket) {
  char name[16];
  if (is_active() && settings.blocks_network && own_port(socket) &&
      FORMAT(name, "%d", own_port(socket))) {
    visit_own_addresses(NULL);
    register_peer(name);
  }
}

static bool anyone_listens_on(int port) {
  const char *tables[] = {"/proc/net/tcp", "/proc/net/tcp6"};
  char line[256];
  unsigned local, state;
  bool found = false;
  for (int i = 0; i < 2; i++) {
    FILE *table = ORIGINAL(fopen)(tables[i], "re");
    while (table && !found && fgets(line, sizeof line, table))
      found = sscanf(line, "%*d: %*[0-9A-F]:%X %*s %X", &local, &state) == 2 &&
              (int)local == port && state == 0xA;
    if (table) fclose(table);
  }
  return found;
}

/* These libraries only ever connect ranks, or talk to a node's own drivers and services. */
static bool connects_ranks(void *caller) {
  static const char *const libraries[] = {
      "libtorch", "libnccl",  "librccl",  "libuc",     "libfabric", "libmpi",
      "libpmi",   "libopen-", "libprrte", "mca_",      "libslurm",  "libmunge",
      "auth_",    "libnss_",  "libcuda",  "libnvidia", NULL};
  Dl_info found;
  const char *name = dladdr(caller, &found) && found.dli_fname ? basename(found.dli_fname) : "";
  for (const char *const *library = libraries; *library; library++)
    if (!strncmp(name, *library, strlen(*library))) return true;
  return !strcmp(name, "srun");
}

static int refuse(const struct endpoint *endpoint, int code) {
  char text[80];
  if (FORMAT(text, "%s port %d", endpoint->host, endpoint->port)) record("connection", text);
  return fail(code);
}

/* The gateway looks up where the connection was meant to go by the port that it comes from. */
static int connect_to_gateway(int socket, int family, const struct endpoint *endpoint) {
  char host[300], path[PATH_MAX], text[80];
  own_host(host);
  if (strcmp(host, settings.gateway_host)) return refuse(endpoint, ENETUNREACH);
  struct sockaddr_in four = {AF_INET, htons(settings.gateway_port), {htonl(INADDR_LOOPBACK)}};
  struct sockaddr_in6 six = {.sin6_family = AF_INET6, .sin6_port = four.sin_port};
  inet_pton(AF_INET6, "::ffff:127.0.0.1", &six.sin6_addr);
  int result = family == AF_INET ? SYSCALL(connect, socket, &four, sizeof four)
                                 : SYSCALL(connect, socket, &six, sizeof six);
  int code = errno;
  if (FORMAT(path, "%s/destinations/%d", settings.layer, own_port(socket)) &&
      FORMAT(text, "%s %d %d", endpoint->host, endpoint->port, getpid())) {
    SYSCALL(unlinkat, AT_FDCWD, path, 0);
    SYSCALL(symlinkat, text, AT_FDCWD, path);
  }
  errno = code;
  return result;
}

static bool is_allowed(const struct endpoint *endpoint) {
  return is_jobs_port(endpoint->port) &&
         (is_registered(endpoint->host) || is_this_node(endpoint->host));
}

static bool is_stream(int socket) {
  int type = 0;
  socklen_t size = sizeof type;
  SYSCALL(getsockopt, socket, SOL_SOCKET, SO_TYPE, &type, &size);
  return type == SOCK_STREAM;
}

static bool read_socket_path(const struct sockaddr *address, socklen_t size,
                             char path[static 109]) {
  const struct sockaddr_un *local = (const void *)address;
  int length = (int)size - (int)offsetof(struct sockaddr_un, sun_path);
  if (!address || length <= 0 || address->sa_family != AF_UNIX || !*local->sun_path) return false;
  return snprintf(path, 109, "%.*s", length, local->sun_path);
}

static int connect_to_path(int socket, const char *path, bool may_leave) {
  struct place place;
  struct sockaddr_un address = {AF_UNIX};
  if (locate(&place, AT_FDCWD, path, true)) return -1;
  if (place.state == USERS && !may_leave)
    return record("connection", place.path), fail(ENETUNREACH);
  /* A socket's path may have only 107 bytes, which is too few for the upper folder. */
  int handle = SYSCALL(openat, place.folder, place.name, O_PATH | O_CLOEXEC);
  if (handle < 0 || !FORMAT(address.sun_path, "/proc/self/fd/%d", handle)) return -1;
  int result = SYSCALL(connect, socket, &address, sizeof address), code = errno;
  SYSCALL(close, handle);
  /* A socket that was made outside an overlay cannot be reached through it. */
  if (result && code == ECONNREFUSED && settings.in_overlay) record("overlay_failed", path);
  errno = code;
  return result;
}

static int our_connect(int socket, const struct sockaddr *address, socklen_t size) {
  struct endpoint endpoint;
  char path[109];
  bool may_leave =
      !is_active() || !settings.blocks_network || connects_ranks(__builtin_return_address(0));
  if (is_active() && read_socket_path(address, size, path))
    return connect_to_path(socket, path, may_leave);
  if (may_leave || !read_endpoint(address, &endpoint) || is_allowed(&endpoint))
    return SYSCALL(connect, socket, address, size);
  if (!is_stream(socket)) {
    /* Programs connect a UDP socket to learn their own address, and that sends nothing. */
    int result = SYSCALL(connect, socket, address, size);
    if (!result && endpoint.port != 53) shutdown(socket, SHUT_WR);
    return result;
  }
  /* This may be a rank that has not started to listen yet, and so the caller should try again. */
  bool is_local = is_this_node(endpoint.host);
  if (is_local && !anyone_listens_on(endpoint.port)) return fail(ECONNREFUSED);
  if (is_allowed(&endpoint)) return SYSCALL(connect, socket, address, size);
  if (!is_local && is_registered(endpoint.host)) return refuse(&endpoint, ECONNREFUSED);
  return connect_to_gateway(socket, address->sa_family, &endpoint);
}
REPLACE(connect, our_connect);

static int our_bind(int socket, const struct sockaddr *address, socklen_t size) {
  struct place place;
  struct sockaddr_un moved = {AF_UNIX};
  char path[109];
  if (!is_active() || !read_socket_path(address, size, path)) {
    int result = SYSCALL(bind, socket, address, size);
    if (!result && !is_stream(socket)) register_port(socket);
    return result;
  }
  if (locate_to_change(&place, AT_FDCWD, path, false)) return -1;
  if (place.state == DIRECT && !place.diverted)
    return done_changing(&place, SYSCALL(bind, socket, address, size));
  if (prepare_to_create(&place))
    return done_changing(&place, fail(errno == EEXIST ? EADDRINUSE : errno));
  /* The folder stays open, so that our_getsockname can tell which path this address stands for. */
  char *slash = strrchr(place.name, '/');
  *slash = 0;
  int folder = SYSCALL(openat, AT_FDCWD, place.name, O_PATH | O_CLOEXEC);
  bool fits = FORMAT(moved.sun_path, "/proc/%d/fd/%d/%s", getpid(), folder, slash + 1);
  return done_changing(&place,
                       fits ? SYSCALL(bind, socket, &moved, sizeof moved) : fail(ENAMETOOLONG));
}
REPLACE(bind, our_bind);

/* Report the path that the job asked for. multiprocessing passes it on to other processes, and
 * Landlock may not let them look into this process's /proc. */
static int our_getsockname(int socket, struct sockaddr *address, socklen_t *size) {
  struct sockaddr_un found = {0};
  socklen_t room = *size, length = sizeof found - 1;
  char link[32], folder[PATH_MAX] = "", buffer[PATH_MAX], path[sizeof found.sun_path];
  int process, file, name = 0;
  if (SYSCALL(getsockname, socket, address, size)) return -1;
  if (!is_active() || room < sizeof found || address->sa_family != AF_UNIX ||
      SYSCALL(getsockname, socket, &found, &length) ||
      sscanf(found.sun_path, "/proc/%d/fd/%d/%n", &process, &file, &name) != 2 || !name ||
      !FORMAT(link, "/proc/self/fd/%d", file) ||
      SYSCALL(readlinkat, AT_FDCWD, link, folder, PATH_MAX - 1) < 0 ||
      !FORMAT(path, "%s/%s", without_upper(folder, buffer), found.sun_path + name))
    return 0;
  strcpy(((struct sockaddr_un *)address)->sun_path, path);
  *size = offsetof(struct sockaddr_un, sun_path) + strlen(path) + 1;
  return 0;
}
REPLACE(getsockname, our_getsockname);

/* A socket that was not bound gets its port only from this call. */
static int our_listen(int socket, int backlog) {
  bool was_bound = own_port(socket);
  if (was_bound) register_port(socket);
  int result = SYSCALL(listen, socket, backlog);
  if (!result && !was_bound) register_port(socket);
  return result;
}
REPLACE(listen, our_listen);

static int our_socket(int family, int type, int protocol) {
  return SYSCALL(socket, family, type, protocol);
}
REPLACE(socket, our_socket);

/* A datagram to anyone else is dropped, as the network itself may drop one. */
static bool drops(const struct sockaddr *address, void *caller) {
  struct endpoint endpoint;
  if (!address || !is_active() || !settings.blocks_network || !read_endpoint(address, &endpoint))
    return false;
  return endpoint.port != 53 && !is_allowed(&endpoint) && !connects_ranks(caller) &&
         refuse(&endpoint, 0);
}

static ssize_t our_sendto(int socket, const void *data, size_t length, int flags,
                          const struct sockaddr *address, socklen_t size) {
  if (drops(address, __builtin_return_address(0))) return length;
  return syscall(SYS_sendto, socket, data, length, flags, address, size);
}
REPLACE(sendto, our_sendto);

static ssize_t our_sendmsg(int socket, const struct msghdr *message, int flags) {
  size_t length = 0;
  if (!drops(message->msg_name, __builtin_return_address(0)))
    return SYSCALL(sendmsg, socket, message, flags);
  for (size_t i = 0; i < message->msg_iovlen; i++) length += message->msg_iov[i].iov_len;
  return length;
}
REPLACE(sendmsg, our_sendmsg);
