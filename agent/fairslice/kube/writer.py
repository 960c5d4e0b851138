"""Sends writes whose need is worked out again and again, so that a failed one is simply dropped."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator

from fairslice.kube.api import ApiError

log = logging.getLogger(__name__)

Write = Callable[[], Awaitable[object]]
Wanted = Iterator[tuple[Hashable, Hashable, Write]]  # object, content, write

# After a write, its effect has this long to come back through the watch before it is sent again.
ECHO_S = 1.0
RETRY_S = 5.0


class RateLimitedWriter:
    """At most `width` writes are under way, and each takes at least `interval_s`.

    A write is known by its object and its content. Two to one object are never under way together, so they
    arrive in order.
    """

    def __init__(self, width: int, interval_s: float = 0) -> None:
        self._width, self._interval_s = width, interval_s
        self._waiting: dict[Hashable, tuple[Hashable, Write]] = {}
        self._under_way: set[Hashable] = set()
        self._resting_until_s: dict[Hashable, float] = {}
        self._wake = asyncio.Event()

    def want(self, writes: Iterable[tuple[Hashable, Hashable, Write]]) -> None:
        """These writes, the most urgent first, in place of all that wait."""
        now_s = time.monotonic()
        self._resting_until_s = {key: at_s for key, at_s in self._resting_until_s.items() if at_s > now_s}
        self._waiting = {target: (content, write) for target, content, write in writes}
        self._wake.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(self._width):
                tasks.create_task(self._work())

    async def _work(self) -> None:
        while True:
            target = next((each for each in self._waiting if each not in self._under_way), None)
            if target is None:
                self._wake.clear()
                await self._wake.wait()
                continue
            content, write = self._waiting.pop(target)
            if self._resting_until_s.get((target, content), 0) > time.monotonic():
                continue
            self._under_way.add(target)
            rest_s = ECHO_S
            try:
                await write()
            except ApiError as error:
                rest_s = RETRY_S
                if error.status not in (404, 409):  # the object has gone, or has a successor
                    log.warning("a write failed, and will be tried again if it is still wanted: %s", error)
            self._resting_until_s[target, content] = time.monotonic() + rest_s
            self._under_way.remove(target)
            await asyncio.sleep(self._interval_s)
