/* The connection to the arbiter. No call blocks. */
#pragma once

#include "base/protocol.h"

/* In place of a descriptor. */
enum { LINK_NO_ARBITER = -1, LINK_FAILED = -2 };
/* Connects to the tenant's own socket, which is all the identity that a process needs. */
int link_open(int status_fd);
bool link_send(int fd, struct message message);

enum link_result { LINK_MESSAGE, LINK_EMPTY, LINK_LOST };
enum link_result link_receive(int fd, struct message *message);
