"""Gives any driver that ctypes loads checkpoint calls, which insist on their order and move no memory."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

ORDER = [f"cuCheckpointProcess{name}" for name in ("Lock", "Checkpoint", "Restore", "Unlock")]
INVALID_VALUE, ILLEGAL_STATE = 1, 401
calls_made = 0


def pretend(name: str) -> Callable[[int, Any], int]:
    def call(pid: int, arguments: Any) -> int:
        global calls_made
        if pid != os.getpid() or len(arguments) != 64:
            return INVALID_VALUE
        if name != ORDER[calls_made % len(ORDER)]:
            return ILLEGAL_STATE
        calls_made += 1
        return 0

    return staticmethod(call)


for each in ORDER:
    setattr(ctypes.CDLL, each, pretend(each))
