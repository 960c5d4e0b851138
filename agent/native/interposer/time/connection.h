/* The connection to the arbiter. No call blocks. */
#pragma once

#include "base/protocol.h"

/* `connection_open` returns one of these if it fails. */
enum { CONNECTION_NO_ARBITER = -1, CONNECTION_FAILED = -2 };
/* Connects to the tenant's own socket, which is all the identity that a process needs. */
int connection_open(int status_fd);
bool connection_send(int fd, struct message message);

enum connection_result { CONNECTION_MESSAGE, CONNECTION_EMPTY, CONNECTION_LOST };
enum connection_result connection_receive(int fd, struct message *message);
