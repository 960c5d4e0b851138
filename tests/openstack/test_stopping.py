"""A replica that no longer leads cancels its rounds. One that lost the cancellation would write for ever."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

from fairslice.controller.cluster_cache import ClusterCache
from fairslice.controller.config import OpenStackConfig
from fairslice.controller.openstack import sync
from fairslice.openstack import service
from tests.core.openstack.rig import new_books


async def ends_when_cancelled(work, turns):
    """Cancels it after so many turns of the loop, unless it has ended."""
    task = asyncio.create_task(work)
    for _ in range(turns):
        await asyncio.sleep(0)
    if not task.cancel():
        return task.exception() is None
    for _ in range(20):
        await asyncio.sleep(0)
    return task.cancelled()


def test_a_cancellation_that_comes_with_an_answer_is_not_lost(monkeypatch):
    # The answer is there at once, so that one of these turns is the one in which it is delivered.
    at_once = SimpleNamespace(Thread=lambda target, daemon: SimpleNamespace(start=target))
    monkeypatch.setattr(service, "threading", at_once)
    keystone = service.Service(service.KEYSTONE, Path("unread"), "any")
    for turns in range(10):
        assert asyncio.run(ends_when_cancelled(keystone._in_thread(dict), turns))


def test_a_cancellation_that_comes_with_a_new_namespace_is_not_lost(monkeypatch):
    monkeypatch.setattr(sync, "LOOK_AGAIN_S", 0)
    config = OpenStackConfig.model_validate({"clouds": {"keystone": "any"}})

    async def repeat():
        syncing = sync.OpenStackSync(config, None, ClusterCache(new_books()), lambda: True)

        async def part():
            syncing._ties_changed.set()
            return []

        await syncing._repeat("entitlements", part)

    for turns in range(10):
        assert asyncio.run(ends_when_cancelled(repeat(), turns))
