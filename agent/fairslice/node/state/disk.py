"""Writes to the state folder. They run in threads, so that a slow disk holds up nobody, and are tried again
until they succeed."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

log = logging.getLogger(__name__)

RETRY_S = 1.0
# More than a tenant's files and the library take: a disk with a block to spare must not pass for sound.
_PROBE_BYTES = 512 << 10

Job = Callable[[], object]


class Disk:
    def __init__(self, folder: Path) -> None:
        self.problem: str | None = None
        self._probe_path = folder / ".probe"
        # Whoever waits for a write never queues behind an fsync.
        self._urgent, self._patient = (ThreadPoolExecutor(1, name) for name in ("urgent", "patient"))
        self._waiting: dict[str, tuple[Job, Job]] = {}
        self._wake, self._idle = asyncio.Event(), asyncio.Event()

    def now(self, job: Job) -> asyncio.Future[bool]:
        """Tells whether it worked. It is tried once, and is over before any later `soon` begins."""
        return asyncio.ensure_future(self._outcome(asyncio.wrap_future(self._urgent.submit(job))))

    def soon(self, key: str, job: Job, on_done: Job = lambda: None) -> None:
        """It takes the place of any job with this key that has not begun. `on_done` runs in the event
        loop."""
        self._waiting[key] = job, on_done
        self._idle.clear()
        self._wake.set()

    def fail(self, error: OSError) -> None:
        problem = f"the agent cannot write to its state folder: {error.strerror}"
        if problem != self.problem:
            log.error("%s (%s)", problem, error.filename)
        self.problem = problem
        self._idle.clear()
        self._wake.set()

    async def settle(self, patience_s: float) -> bool:
        """Whether all was written within this time."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self._idle.wait()
        return self._idle.is_set()

    async def run(self) -> None:
        """One file's trouble is not the disk's, so when a job fails, a probe decides."""
        doubtful, told = True, set[str]()
        while True:
            self._wake.clear()
            failed = set()
            for key in list(self._waiting):
                job, on_done = self._waiting.pop(key)
                try:
                    await self._in_turn(job)
                    on_done()
                except OSError as error:
                    failed.add(key)
                    self._waiting.setdefault(key, (job, on_done))
                    if key not in told:
                        log.error("a write has failed, and will be tried again: %s", error)
            told = failed
            if (doubtful or failed or self.problem) and await self._outcome(self._in_turn(self._probe)):
                if self.problem:
                    log.info("the state folder can be written again")
                self.problem, doubtful = None, False
            if self.problem or failed:
                await asyncio.sleep(RETRY_S)
            elif not self._waiting:
                self._idle.set()
                await self._wake.wait()

    async def _in_turn(self, job: Job) -> None:
        await self.now(lambda: None)
        await asyncio.wrap_future(self._patient.submit(job))

    async def _outcome(self, work: Awaitable[object]) -> bool:
        try:
            await work
        except OSError as error:
            self.fail(error)
            return False
        return True

    def _probe(self) -> None:
        self._probe_path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(self._probe_path, bytes(_PROBE_BYTES), 0o600)
        self._probe_path.unlink()


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def replace_file(path: Path, content: bytes, mode: int, durable: bool = False) -> None:
    """Readers find the old content or the new. With `durable`, so does the machine after a power cut."""
    if holds(path, content):
        if durable:
            sync(path, path.parent)
        return
    if path.is_dir():  # a container runtime makes a folder of any mount's source that is missing
        path.rmdir()
    draft = path.with_name(f".{path.name.lstrip('.')}.new")
    try:
        draft.write_bytes(content)
        draft.chmod(mode)
        if durable:
            sync(draft)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
    if durable:
        sync(path.parent)


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
