"""A local copy of one collection: listed once, then watched."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from fairslice.kube.api import Api, ApiError, Object

log = logging.getLogger(__name__)

# Less than the silence that `Api` takes for a dead watch: an idle one of a custom resource gets no bookmarks.
WATCH_S = 80
FIRST_RETRY_S, LONGEST_RETRY_S = 0.5, 30.0
# After a watch that lasted this long, the next may begin at once, and a failure is a new outage.
STEADY_S = 5.0
GONE = 410

T = TypeVar("T")


def backoff_s(failures: int, error: ApiError | None = None) -> float:
    """Jittered, so that a cluster's agents do not all come back at once."""
    wait_s = min(FIRST_RETRY_S * 2.0 ** min(failures, 10), LONGEST_RETRY_S)
    asked_s = min(error.retry_after_s, LONGEST_RETRY_S) if error else 0
    return asked_s + wait_s * random.uniform(0.5, 1.5)


class Informer(Generic[T]):
    """`items` is by UID, and holds what `read` makes of each object. It is current while `synced`.

    `on_change` gets an item's old and new value, of which one may be None. `on_settled` follows, but only
    once for all that one listing changes: it is for work on the whole collection.
    """

    def __init__(
        self,
        path: str,
        read: Callable[[Object], T],
        on_change: Callable[[T | None, T | None], None] = lambda old, new: None,
        on_settled: Callable[[], None] = lambda: None,
        **selectors: str,
    ) -> None:
        self.items: dict[str, T] = {}
        self.synced = self.has_synced = False
        self._path, self._read, self._selectors = path, read, selectors
        self._on_change, self._on_settled = on_change, on_settled
        self._version = ""
        self._watching: asyncio.Timeout | None = None
        self._list_wanted = False

    def refresh(self) -> None:
        """Lists again. Once `synced`, the copy has everything that happened before this call."""
        self.synced, self._list_wanted = False, True
        if self._watching and not self._watching.expired():
            self._watching.reschedule(0)

    async def run(self, api: Api) -> None:
        failures = 0
        while True:
            began_s = time.monotonic()
            try:
                # After a failure only a list shows when the copy is current again.
                if self._list_wanted or not self.synced:
                    await self._list(api)
                    continue
                with contextlib.suppress(TimeoutError):  # from `refresh`
                    async with asyncio.timeout(None) as self._watching:
                        await self._watch(api)
                failures, pause_s = 0, backoff_s(0) * (self.synced and time.monotonic() - began_s < STEADY_S)
            except ApiError as error:
                if self.synced and time.monotonic() - began_s >= STEADY_S:
                    failures = 0
                self.synced = False
                level = logging.INFO if error.status == GONE else logging.WARNING
                log.log(level, "lost sight of %s, and will try again: %s", self._path, error)
                failures, pause_s = failures + 1, backoff_s(failures, error)
            finally:
                self._watching = None
            await asyncio.sleep(pause_s)

    async def _list(self, api: Api) -> None:
        self._list_wanted = False
        listed: dict[str, T] = {}
        async for page in api.pages(self._path, **self._selectors):
            listed |= {item["metadata"]["uid"]: self._read(item) for item in page["items"]}
        self._version = page["metadata"]["resourceVersion"]
        # What has gone goes first: its successor may have its name.
        for uid in [*self.items.keys() - listed.keys(), *listed]:
            self._put(uid, listed.get(uid))
        self._on_settled()
        self.synced, self.has_synced = not self._list_wanted, True

    async def _watch(self, api: Api) -> None:
        options = {"resourceVersion": self._version, "allowWatchBookmarks": "true", **self._selectors}
        async with contextlib.aclosing(api.watch(self._path, timeoutSeconds=WATCH_S, **options)) as changes:
            async for change in changes:
                kind, metadata = change["type"], change["object"]["metadata"]
                self._version = metadata["resourceVersion"]
                if kind != "BOOKMARK":
                    self._put(metadata["uid"], None if kind == "DELETED" else self._read(change["object"]))
                    self._on_settled()

    def _put(self, uid: str, new: T | None) -> None:
        old = self.items.get(uid)
        if new is None:
            self.items.pop(uid, None)
        else:
            self.items[uid] = new
        if old != new:
            self._on_change(old, new)
