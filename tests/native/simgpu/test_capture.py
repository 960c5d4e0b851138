"""Stream capture's rules, and the graphs that it makes."""

import itertools

from cuda.bindings import driver as cu

from fairslice.core.units import MIB
from tests.native.simgpu.children import in_both_stream_modes, in_child
from tests.native.simgpu.client import (
    MS,
    error,
    held_mib,
    in_thread,
    ok,
    open_context,
    record,
    spin,
    synchronize,
    try_spin,
)

GLOBAL, THREAD_LOCAL, RELAXED = cu.CUstreamCaptureMode
NONE, ACTIVE, INVALIDATED = cu.CUstreamCaptureStatus


def capturing(mode=GLOBAL):
    stream = ok(cu.cuStreamCreate(0))
    ok(cu.cuStreamBeginCapture(stream, mode))
    return stream


def instantiate(stream):
    graph = ok(cu.cuStreamEndCapture(stream))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    ok(cu.cuGraphDestroy(graph))
    return executable


@in_both_stream_modes
def test_captured_kernels_run_only_when_their_graph_is_launched(machine):
    open_context()
    stream, branch = capturing(), ok(cu.cuStreamCreate(0))
    spin(MS, stream=stream)
    ok(cu.cuStreamWaitEvent(branch, record(stream), 0))
    spin(2 * MS, stream=branch)
    ok(cu.cuStreamWaitEvent(stream, record(branch), 0))
    assert ok(cu.cuStreamIsCapturing(branch)) == ACTIVE
    executable = instantiate(stream)
    assert ok(cu.cuStreamIsCapturing(branch)) == NONE

    for _ in range(2):
        ok(cu.cuGraphLaunch(executable, 0))
    ok(cu.cuGraphExecDestroy(executable))
    synchronize()

    (process,) = machine.snapshot().processes
    assert (process.busy_ns, process.kernels_done) == (6 * MS, 4)


@in_child
def test_an_unsafe_call_spoils_a_capture_as_the_modes_say(machine):
    open_context()
    unrelated = record()

    def query(thread_mode):
        previous = ok(cu.cuThreadExchangeStreamCaptureMode(thread_mode))
        result = error(cu.cuEventQuery(unrelated))
        ok(cu.cuThreadExchangeStreamCaptureMode(previous))
        return result

    spoiled = set()
    for case in itertools.product(cu.CUstreamCaptureMode, cu.CUstreamCaptureMode, ["own", "other"]):
        capture_mode, thread_mode, thread = case
        stream = capturing(capture_mode)
        result = query(thread_mode) if thread == "own" else in_thread(lambda mode=thread_mode: query(mode))
        ending = error(cu.cuStreamEndCapture(stream))
        if (result, ending) != ("SUCCESS", "SUCCESS"):
            assert (result, ending) == ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")
            spoiled.add(case)

    strict = [GLOBAL, THREAD_LOCAL]
    assert spoiled == {*itertools.product(strict, strict, ["own"]), (GLOBAL, GLOBAL, "other")}


@in_child
def test_some_calls_spoil_even_a_relaxed_capture(machine):
    open_context()
    outside = record()
    offences = [
        ("STREAM_CAPTURE_UNSUPPORTED", lambda _: cu.cuCtxSynchronize()),
        ("STREAM_CAPTURE_UNSUPPORTED", cu.cuStreamSynchronize),
        ("CAPTURED_EVENT", lambda stream: cu.cuEventQuery(record(stream))),
        ("STREAM_CAPTURE_IMPLICIT", lambda _: try_spin(MS, cu.CU_STREAM_LEGACY)),
        ("STREAM_CAPTURE_ISOLATION", lambda stream: cu.cuStreamWaitEvent(stream, outside, 0)),
    ]
    for expected, offend in offences:
        stream = capturing(RELAXED)
        assert error(cu.cuStreamIsCapturing(cu.CU_STREAM_LEGACY)) == "STREAM_CAPTURE_IMPLICIT"
        assert ok(cu.cuStreamIsCapturing(stream)) == ACTIVE
        assert error(offend(stream)) == expected
        assert ok(cu.cuStreamIsCapturing(stream)) == INVALIDATED
        assert error(try_spin(MS, stream)) == "STREAM_CAPTURE_INVALIDATED"
        assert error(cu.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_INVALIDATED"


@in_child
def test_a_capture_must_end_joined_and_in_the_thread_that_began_it(machine):
    open_context()
    stream, branch = capturing(), ok(cu.cuStreamCreate(0))
    ok(cu.cuStreamWaitEvent(branch, record(stream), 0))
    spin(MS, stream=branch)
    assert error(cu.cuStreamEndCapture(stream)) == "STREAM_CAPTURE_UNJOINED"

    stream = capturing()
    assert in_thread(lambda: error(cu.cuStreamEndCapture(stream))) == "STREAM_CAPTURE_WRONG_THREAD"


@in_child
def test_graph_memory_is_taken_at_launch_and_kept_until_freed_and_trimmed(machine):
    open_context()
    stream = capturing()
    outliving = ok(cu.cuMemAllocAsync(4 * MIB, stream))
    ok(cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(16 * MIB, stream)), stream))
    executable = instantiate(stream)
    assert held_mib(machine) == 0

    ok(cu.cuGraphLaunch(executable, stream))
    assert error(cu.cuGraphLaunch(executable, stream)) == "INVALID_VALUE"
    synchronize()
    ok(cu.cuGraphExecDestroy(executable))
    reserved = cu.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
    assert held_mib(machine) == int(ok(cu.cuDeviceGetGraphMemAttribute(0, reserved))) / MIB == 20

    ok(cu.cuDeviceGraphMemTrim(0))
    assert held_mib(machine) == 4
    ok(cu.cuMemFree(outliving))
    ok(cu.cuDeviceGraphMemTrim(0))
    assert held_mib(machine) == 0
