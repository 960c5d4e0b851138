#include "time/connection.h"

#include "process/limits.h"
#include "process/mps.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_NAME "arbiter.sock"

/* Returns 0, or an error number. */
static int connect_socket(int fd) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char path[PATH_MAX];
    int folder_fd = -1;
    if (!tenant_path(SOCKET_NAME, path))
        return ENOENT;
    if (strlen(path) < sizeof address.sun_path)
        strcpy(address.sun_path, path);
    else if ((folder_fd = tenant_open(".")) >= 0) /* a socket's address holds only 107 characters */
        sprintf(address.sun_path, "/proc/self/fd/%d/" SOCKET_NAME, folder_fd);
    bool connected = *address.sun_path && connect(fd, (struct sockaddr *)&address, sizeof address) == 0;
    int error = connected ? 0 : *address.sun_path ? errno : ENOENT;
    if (folder_fd >= 0)
        close(folder_fd);
    return error;
}

static bool send_hello(int fd, int status_fd) {
    struct message hello = {.version = version_of(MESSAGE_HELLO),
                            .kind = MESSAGE_HELLO,
                            .serial = PROTOCOL_VERSION,
                            .state = mps_is_client() ? HELLO_MPS_CLIENT : 0};
    union {
        struct cmsghdr header;
        char space[CMSG_SPACE(sizeof(int))];
    } control = {.space = {0}};
    control.header.cmsg_len = CMSG_LEN(sizeof(int));
    control.header.cmsg_level = SOL_SOCKET;
    control.header.cmsg_type = SCM_RIGHTS;
    memcpy(control.space + CMSG_LEN(0), &status_fd, sizeof(int));
    struct msghdr envelope = {.msg_iov = &(struct iovec){&hello, sizeof hello},
                              .msg_iovlen = 1,
                              .msg_control = &control,
                              .msg_controllen = sizeof control};
    return sendmsg(fd, &envelope, MSG_NOSIGNAL) == sizeof hello;
}

int connection_open(int status_fd) {
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return CONNECTION_FAILED;
    int error = connect_socket(fd);
    if (!error && send_hello(fd, status_fd))
        return fd;
    close(fd);
    return !error || error == EAGAIN ? CONNECTION_FAILED : CONNECTION_NO_ARBITER;
}

bool connection_send(int fd, struct message message) {
    message.version = version_of(message.kind);
    return send(fd, &message, sizeof message, MSG_NOSIGNAL) == sizeof message;
}

enum connection_result connection_receive(int fd, struct message *message) {
    ssize_t length = recv(fd, message, sizeof *message, MSG_TRUNC);
    if (length < 0 && (errno == EAGAIN || errno == EINTR))
        return CONNECTION_EMPTY;
    return length == sizeof *message && message->version == version_of(message->kind) ? CONNECTION_MESSAGE
                                                                                      : CONNECTION_LOST;
}
