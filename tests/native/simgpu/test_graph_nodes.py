"""Graphs that are built node by node, and changed once instantiated. The machine's clock is held."""

import ctypes
import time

from cuda.bindings import driver as cu

from fairslice.sim.machine import Machine
from tests.native.simgpu.children import in_child
from tests.native.simgpu.client import MS, US, error, kernel, new_flag, ok, open_context

MB = 1_000_000


def kernel_node(duration_ns: int, name: bytes = b"spin", blocks: int = 1) -> cu.CUDA_KERNEL_NODE_PARAMS:
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func = kernel(name)
    node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = 1000, 1, 1
    node.kernelParams = ((duration_ns,), (ctypes.c_uint64,))
    return node


def copy_node(
    to: cu.CUdeviceptr, source: cu.CUdeviceptr, width_bytes: int, rows: int = 1
) -> cu.CUDA_MEMCPY3D:
    copy = cu.CUDA_MEMCPY3D()
    copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.dstDevice, copy.srcDevice = to, source
    copy.srcPitch = copy.dstPitch = copy.WidthInBytes = width_bytes
    copy.Height, copy.Depth = rows, 1
    return copy


def busy_ns_of(machine: Machine, executable: cu.CUgraphExec) -> int:
    """Launches the graph, and lets all that is queued finish."""
    before = machine.snapshot().busy_ns
    ok(cu.cuGraphLaunch(executable, 0))
    machine.advance_clock(1000 * MS)
    return machine.snapshot().busy_ns - before


@in_child
def test_an_update_changes_only_later_launches_of_that_executable(machine: Machine) -> None:
    machine.advance_clock()
    open_context()
    graph = ok(cu.cuGraphCreate(0))
    first = ok(cu.cuGraphAddKernelNode(graph, None, 0, kernel_node(MS)))
    ok(cu.cuGraphAddKernelNode(graph, [first], 1, kernel_node(2 * MS)))
    changed = ok(cu.cuGraphInstantiate(graph, 0))

    ok(cu.cuGraphLaunch(changed, 0))
    ok(cu.cuGraphExecKernelNodeSetParams(changed, first, kernel_node(10 * MS)))

    assert busy_ns_of(machine, changed) == (3 + 12) * MS
    assert busy_ns_of(machine, ok(cu.cuGraphInstantiate(graph, 0))) == 3 * MS


@in_child
def test_an_update_must_name_a_node_of_its_kind_that_was_instantiated(machine: Machine) -> None:
    open_context()
    graph, other = ok(cu.cuGraphCreate(0)), ok(cu.cuGraphCreate(0))
    buffer = ok(cu.cuMemAlloc(MB))
    own = ok(cu.cuGraphAddKernelNode(graph, None, 0, kernel_node(MS)))
    copy = ok(cu.cuGraphAddMemcpyNode(graph, None, 0, copy_node(buffer, buffer, 8), ok(cu.cuCtxGetCurrent())))
    foreign = ok(cu.cuGraphAddKernelNode(other, None, 0, kernel_node(MS)))
    executable = ok(cu.cuGraphInstantiate(graph, 0))
    late = ok(cu.cuGraphAddKernelNode(graph, None, 0, kernel_node(MS)))

    def update(node: cu.CUgraphNode, blocks: int = 1) -> str:
        return error(cu.cuGraphExecKernelNodeSetParams(executable, node, kernel_node(MS, blocks=blocks)))

    assert update(own) == "SUCCESS"
    assert {update(copy), update(foreign), update(late), update(own, blocks=0)} == {"INVALID_VALUE"}
    ok(cu.cuGraphDestroy(graph))
    assert update(own) == "INVALID_VALUE"


@in_child
def test_a_copy_node_takes_as_long_as_the_copy_and_keeps_its_cards_and_one_dimension(
    machine: Machine,
) -> None:
    machine.advance_clock()
    open_context(1)
    elsewhere = ok(cu.cuMemAlloc(100 * MB))
    open_context(0)
    context, to, source = ok(cu.cuCtxGetCurrent()), ok(cu.cuMemAlloc(100 * MB)), ok(cu.cuMemAlloc(100 * MB))
    ok(cu.cuMemcpyDtoDAsync(to, source, 100 * MB, 0))
    machine.advance_clock(MS)
    on_a_stream_ns = machine.snapshot().busy_ns
    graph = ok(cu.cuGraphCreate(0))
    node = ok(cu.cuGraphAddMemcpyNode(graph, None, 0, copy_node(to, source, 100 * MB), context))
    executable = ok(cu.cuGraphInstantiate(graph, 0))

    def update(copy: cu.CUDA_MEMCPY3D) -> str:
        return error(cu.cuGraphExecMemcpyNodeSetParams(executable, node, copy, context))

    assert busy_ns_of(machine, executable) == on_a_stream_ns
    assert update(copy_node(source, to, 40 * MB)) == "SUCCESS"
    assert busy_ns_of(machine, executable) == on_a_stream_ns - 60 * US
    for refused in (
        copy_node(to, source, MB, rows=2),
        copy_node(to, elsewhere, MB),
        copy_node(to, source, 0),
    ):
        assert update(refused) == "INVALID_VALUE"


@in_child
def test_a_kernel_that_waits_for_the_host_cannot_be_a_node(machine: Machine) -> None:
    open_context()
    waiting = kernel_node(0, b"wait")
    waiting.kernelParams = ((ctypes.addressof(new_flag()), MS), (ctypes.c_uint64, ctypes.c_uint64))
    graph = ok(cu.cuGraphCreate(0))
    node = ok(cu.cuGraphAddKernelNode(graph, None, 0, kernel_node(MS)))
    executable = ok(cu.cuGraphInstantiate(graph, 0))

    assert error(cu.cuGraphAddKernelNode(graph, None, 0, waiting)) == "NOT_SUPPORTED"
    assert error(cu.cuGraphExecKernelNodeSetParams(executable, node, waiting)) == "NOT_SUPPORTED"


@in_child
def test_launching_a_graph_costs_the_host_as_much_as_launching_a_kernel(machine: Machine) -> None:
    open_context()
    graph = ok(cu.cuGraphCreate(0))
    ok(cu.cuGraphAddKernelNode(graph, None, 0, kernel_node(US)))
    executable = ok(cu.cuGraphInstantiate(graph, 0))

    def launch_ns() -> int:
        began_ns = time.monotonic_ns()
        cu.cuGraphLaunch(executable, 0)
        return time.monotonic_ns() - began_ns

    assert min(launch_ns() for _ in range(200)) >= 4 * US
