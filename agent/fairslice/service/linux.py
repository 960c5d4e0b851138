"""Parts of Linux's interface that Python has only if it was built against recent headers, as conda's are not.

What counts is the running kernel, so the numbers are written here. They are those of x86-64 and arm64.
"""

import os

F_OFD_SETLK = 37
F_GET_SEALS = 1034

_MFD_CLOEXEC = 1
_SYS_MEMFD_CREATE = {"x86_64": 319, "aarch64": 279}


def memfd_create(name: str) -> int:
    """The descriptor of a new file in memory. It is a bare system call, since glibc has it only from 2.27."""
    import ctypes  # the arbiter needs only the constants

    number = ctypes.c_long(_SYS_MEMFD_CREATE[os.uname().machine])
    fd: int = ctypes.CDLL(None, use_errno=True).syscall(number, name.encode(), ctypes.c_long(_MFD_CLOEXEC))
    if fd < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return fd
