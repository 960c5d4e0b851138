"""Lets a test stop the clock by which the hurried agent ages its tenants."""

import math
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import mmap
from pathlib import Path

_LATEST_S = struct.Struct("d")


class Uptime:
    """A file that the test writes and the agent reads. It holds the latest uptime that the agent may see."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.write_bytes(_LATEST_S.pack(math.inf))
        with path.open("r+b") as file:
            self._page = mmap(file.fileno(), _LATEST_S.size)

    def now_s(self) -> float:
        return min(time.clock_gettime(time.CLOCK_BOOTTIME), float(_LATEST_S.unpack(self._page)[0]))

    @contextmanager
    def stopped(self) -> Iterator[None]:
        self._page[:] = _LATEST_S.pack(self.now_s())
        try:
            yield
        finally:
            self._page[:] = _LATEST_S.pack(math.inf)
