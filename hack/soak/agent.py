"""`python -m hack.soak.agent CONDITIONS ARGUMENTS...` is `fairslice ARGUMENTS...` under those conditions.

The machine's own clock and disks are not ours to break, so the agent's process is shown others.
"""

import errno
import os
import struct
import sys
import time
from functools import partial
from mmap import mmap
from pathlib import Path
from typing import Any

_LAYOUT = struct.Struct("ddi")
_WRITES = {"os.mkdir", "os.link", "os.rename", "os.remove", "os.rmdir", "os.chmod"}
_NEED_ROOM = {"open", "os.mkdir", "os.link"}


class Conditions:
    """A file that the soak writes and the agent reads."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            path.write_bytes(bytes(_LAYOUT.size))
        with path.open("r+b") as file:
            self._page = mmap(file.fileno(), _LAYOUT.size)

    def set_clock_ahead(self, seconds: float) -> None:
        _LAYOUT.pack_into(self._page, 0, seconds, *_LAYOUT.unpack(self._page)[1:])

    def set_disk(self, delay_s: float = 0, error: int = 0) -> None:
        _LAYOUT.pack_into(self._page, 0, _LAYOUT.unpack(self._page)[0], delay_s, error)

    def impose(self, disk: Path) -> None:
        def before(event: str, arguments: tuple[Any, ...]) -> None:
            writes = event in _WRITES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
            if writes and str(arguments[0]).startswith(str(disk)):
                _, delay_s, error = _LAYOUT.unpack(self._page)
                time.sleep(delay_s)
                if event == "os.mkdir" and Path(arguments[0]).exists():
                    return
                if error == errno.EROFS or (
                    error and event in _NEED_ROOM and not Path(arguments[0]).is_file()
                ):
                    raise OSError(error, os.strerror(error), str(arguments[0]))

        def wall_clock_s() -> float:
            """Only for our own code: gRPC would set deadlines by it, and keep them by the true one."""
            ours: bool = sys._getframe(1).f_globals["__name__"].startswith("fairslice")
            return true_time() + ours * float(_LAYOUT.unpack(self._page)[0])

        sys.addaudithook(before)
        true_time, time.time = time.time, wall_clock_s


def main() -> None:
    import aiohttp

    from fairslice import cli
    from fairslice.core.accounting import meter
    from fairslice.core.allocation import owners
    from fairslice.kube import informer

    # Waits of minutes, which would be most of a run.
    owners.UNCLAIMED_S, meter.AFTERLIFE_S, informer.LONGEST_RETRY_S = 8, 1, 1
    # Idle connections to the API server are kept for 15 s from their last use, and would pass for a leak.
    aiohttp.TCPConnector = partial(aiohttp.TCPConnector, keepalive_timeout=0.2)  # type: ignore[misc, assignment]
    path = Path(sys.argv.pop(1))
    Conditions(path).impose(path.with_name("state"))
    cli.main()


if __name__ == "__main__":
    main()
