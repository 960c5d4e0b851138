"""What real processes tell the arbiter of their kernels and memory."""

import time
from operator import sub

import pytest

from fairslice.core.units import GIB, MIB, MS, US
from hack.cluster.waiting import wait_until
from tests.arbiter.rig import ask
from tests.native.simgpu.client import CONTEXT_BYTES


@pytest.mark.parametrize("limit", [1, 0.9], ids=["alone", "in turns"])
def test_every_kernel_is_counted_once_under_its_length(rig, limit):
    program = rig.puppet(rig.admit("tenant", limit=limit))
    ask(program, f"[gpu.launch({300 * US}) for _ in range(500)] and gpu.synchronize()")
    # A launch that is not marked is counted with the next that is: at most 2 ms of work.
    wait_until("they are counted", lambda: sum(rig.usage("tenant").kernels.counts) >= 500 - 7)
    counts, sum_ns = rig.usage("tenant").kernels
    # A process that loses its core between a launch and our event times that launch too long.
    assert 400 < counts[2] <= sum(counts) <= 500
    assert sum_ns >= 140 * MS


@pytest.mark.alone
@pytest.mark.parametrize("limit", [1, 0.9], ids=["alone", "in turns"])
def test_widths_are_weighted_by_time_and_copies_have_none(rig, limit):
    program = rig.puppet(rig.admit("tenant", limit=limit))

    def after(call, batched=0):
        """What ten such calls add to: all work, the work that has a grid, and that times its width."""
        before = rig.usage("tenant")
        ask(program, f"[{call} for _ in range(10)] and gpu.synchronize()")
        count = sum(before.kernels.counts) + 10
        wait_until(
            "they are counted", lambda: 0 <= count - sum(rig.usage("tenant").kernels.counts) <= batched
        )
        usage = rig.usage("tenant")
        return usage.kernels.sum_ns - before.kernels.sum_ns, *map(sub, usage.traits[:2], before.traits[:2])

    # Each of a simulated card's 100 multiprocessors holds 1,536 threads. A block takes whole warps.
    grids = {(20, 1, 1, 1024, 1, 1): 0.2, (5, 4, 2, 16, 8, 2): 0.07, (20, 1, 1, 300, 1, 1): 0.05}
    for grid, width in (grids | {(65_536, 65_535, 4, 1, 1, 1): 1}).items():
        launch = f"gpu.call('cuLaunchKernel', gpu.kernel, *{grid}, 0, None, gpu._parameters, None)"
        work_ns, sized_ns, filled_ns = after(f"setattr(gpu._duration_ns, 'value', {3 * MS}) or {launch}")
        assert work_ns == sized_ns == pytest.approx(30 * MS, rel=0.01)
        assert filled_ns / sized_ns == pytest.approx(width, rel=1e-3)

    address, ctypes = ask(program, f"gpu.allocate({GIB})"), "sys.modules['ctypes']"
    fill = f"gpu.call('cuMemsetD8_v2', {ctypes}.c_uint64({address}), 0, {ctypes}.c_size_t({GIB}))"
    # A set takes 1 ms, so the last may be left in a batch.
    work_ns, sized_ns, filled_ns = after(f"{fill} or gpu.synchronize() or __import__('time').sleep(0.003)", 1)
    assert (work_ns > 0, sized_ns, filled_ns) == (True, 0, 0)


@pytest.mark.parametrize("limit", [1, 0.5], ids=["alone", "in turns"])
def test_a_pause_is_counted_as_it_ends_and_a_wait_for_the_gpu_or_for_a_turn_is_none(rig, limit):
    program = rig.puppet(rig.admit("tenant", limit=limit))
    began_ns, sleep = time.monotonic_ns(), "__import__('time').sleep(0.1)"
    for _ in range(3):
        ask(program, f"{sleep}, [gpu.launch({40 * MS}) for _ in range(3)], gpu.synchronize()")
    spent_ns, traits = time.monotonic_ns() - began_ns, rig.usage("tenant").traits
    # The time before the first kernel is no pause. A process that loses its core makes one more.
    assert 2 <= traits.pauses <= 4
    assert 180 * MS <= traits.paused_ns <= spent_ns - (100 + 9 * 40) * MS


def test_the_peak_the_contexts_and_the_use_at_a_refusal_are_told(rig):
    first, second = rig.puppet(rig.admit("tenant")), rig.puppet("tenant")
    ask(first, f"gpu.free(gpu.allocate({GIB}))")
    ask(second, f"gpu.allocate({100 * MIB})")
    assert ask(first, f"gpu.allocate({2 * GIB})") is None
    usage = rig.usage("tenant")
    assert (usage.context_bytes, usage.peak_bytes) == (2 * CONTEXT_BYTES, GIB + CONTEXT_BYTES)
    assert (usage.refused_bytes, usage.used_at_refusal_bytes) == (2 * GIB, 2 * CONTEXT_BYTES + 100 * MIB)

    ask(first, "gpu.call('cuDevicePrimaryCtxRelease_v2', 0)")
    usage = rig.usage("tenant")
    assert (usage.context_bytes, usage.peak_bytes, usage.refusals) == (CONTEXT_BYTES, GIB + CONTEXT_BYTES, 1)


def test_a_collection_leaves_out_a_tenant_at_rest_but_never_a_sum_that_repeats(rig):
    program = rig.puppet(rig.admit("tenant"))
    assert list(rig.ask("usage")) == ["tenant"]
    wait_until("it is at rest", lambda: not rig.ask("usage"))
    assert rig.ask("usage", also=["tenant"])["tenant"][0]["used_bytes"] == CONTEXT_BYTES
    for _ in range(3):
        assert ask(program, f"gpu.allocate({2 * GIB})") is None
        assert rig.ask("usage")["tenant"][0]["refusals"] == 1
