"""The agent dies before each step of a write."""

import asyncio
import itertools
import os
import sys
from dataclasses import replace

import pytest

from fairslice.core.shares import Share
from fairslice.core.tenants.limits import Limits
from fairslice.node.state.store import Store
from tests.tenants import tenant_of_slices

BEGUN = tenant_of_slices("t", 1, 0, ("GPU-a::0",), 0.25, Share.of_time(0.25, 0.5))
CHANGED = replace(BEGUN, share=Share.of_time(0.25, 0.3), configured=True)
STEPS = ("open", "os.mkdir", "os.chmod", "os.rename", "os.link", "os.remove", "os.rmdir")
DIED = 9


def in_a_process(work):
    """Its status. The state folder's lock ends with it."""
    if not (pid := os.fork()):
        try:
            work()
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def live_and_die(state_dir, last_step):
    store, steps = Store(state_dir), itertools.count()

    async def life():
        writer = asyncio.create_task(store.disk.run())
        sys.addaudithook(lambda event, _: event in STEPS and next(steps) == last_step and os._exit(DIED))
        await store.create(BEGUN)
        os.mkfifo(state_dir / "answered")
        store.save(CHANGED)
        await store.disk.settle(60)
        os.mkfifo(state_dir / "released")
        store.remove("t")
        await store.disk.settle(60)
        writer.cancel()

    asyncio.run(life())


def look_after(state_dir):
    folder = state_dir / "tenants/t"
    answered, released = ((state_dir / name).exists() for name in ("answered", "released"))
    if (folder / "ld.so.preload").exists():  # a container could start, before any agent has come
        assert (folder / "ld.so.preload").read_text() and (folder / "libfairslice.so").exists()
        assert Limits.parse((folder / "limits").read_text())

    store = Store(state_dir)
    tenants = store.load("enforce")
    assert tenants in ([], [BEGUN], [CHANGED])
    assert released or (not store.damaged and (tenants or not answered))
    for tenant in tenants:
        assert not store.missing_files("t")
        assert store.limits("t") == Limits(tenant.share.limit, tenant.granted_bytes)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_at_whatever_step_it_dies_a_grant_is_kept_whole_or_was_never_made(tmp_path):
    for step in itertools.count():
        state_dir = tmp_path / str(step)
        status = in_a_process(lambda: live_and_die(state_dir, step))  # noqa: B023
        assert in_a_process(lambda: look_after(state_dir)) == 0, f"after step {step}"  # noqa: B023
        if status != DIED:
            break
    assert (status, step > 30) == (0, True)
