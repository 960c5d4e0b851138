"""The parts of a process that speaks to the arbiter for itself, or damages its tenant's ledger."""

import ctypes
import os
import resource
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from random import Random

from fairslice.arbiter import wire
from fairslice.service.sockets import short_path
from hack.harness.nonsense import HELLO, MESSAGE, REPORT, VERSION

WANTS, BUSY = 1, 2
SOUND_HELLO = MESSAGE.pack(VERSION, HELLO, 0, 0, 0, 0)


def dial(tenant_folder: Path) -> socket.socket:
    with ExitStack() as on_error, short_path(tenant_folder / wire.SOCKET_NAME) as path:
        sock = on_error.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        sock.connect(os.fspath(path))
        sock.settimeout(60)
        on_error.pop_all()
    return sock


def greet(sock: socket.socket, hello: bytes = SOUND_HELLO) -> socket.socket:
    page = os.memfd_create("status")
    with suppress(ConnectionError):  # refused already
        socket.send_fds(sock, [hello], [page])
    os.close(page)
    return sock


def report(flags: int, serial: int = 0, remaining_ns: int = 0) -> bytes:
    return MESSAGE.pack(VERSION, REPORT, flags, serial, remaining_ns, 0)


def crowd(stack: ExitStack, tenant_folder: Path, count: int) -> list[socket.socket]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return [greet(stack.enter_context(dial(tenant_folder))) for _ in range(count)]


def clamour(socks: list[socket.socket]) -> None:
    """Each asks for a turn, unless it has been dropped or the arbiter is behind."""
    for sock in socks:
        with suppress(OSError):
            sock.setblocking(False)
            sock.send(report(WANTS))


def scribble_on_ledger(pid: int, chance: Random) -> None:
    row = next(line.split() for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "/SYSV" in line)
    start, end = (int(each, 16) for each in row[0].split("-"))
    libc = ctypes.CDLL(None)
    libc.shmat.restype = ctypes.c_void_p
    address = libc.shmat(int(row[4]), None, 0)  # a segment's ID is shown as its inode
    ctypes.memmove(address, chance.randbytes(end - start), end - start)
    libc.shmdt(ctypes.c_void_p(address))
