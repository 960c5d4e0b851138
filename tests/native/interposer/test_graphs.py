"""Graph memory: charged when it is backed, and never launched over the quota."""

import ctypes

from cuda.bindings import driver as cu

from fairslice.core.units import GIB, MIB
from tests.native.interposer.allocators import add_allocation, captured
from tests.native.interposer.rig import (
    QUOTA_BYTES,
    accounted_mib,
    in_both_stream_modes,
    in_tenant,
    peak_bytes,
)
from tests.native.simgpu.client import MS, allocate, error, ok, open_context, spin, synchronize
from tests.native.simgpu.test_graph_nodes import kernel_node


def with_scratch(*sizes_bytes, together=False):
    """A graph that allocates and frees each size, one after another or all at once, around a kernel."""

    def record(stream):
        for group in [sizes_bytes] if together else [[size] for size in sizes_bytes]:
            blocks = [ok(cu.cuMemAllocAsync(size, stream)) for size in group]
            spin(MS, stream=stream)
            for block in blocks:
                ok(cu.cuMemFreeAsync(block, stream))

    return captured(record)[0]


def instantiate(graph):
    return ok(cu.cuGraphInstantiate(graph, 0))


def instantiate_and_upload(graph):
    options = cu.CUDA_GRAPH_INSTANTIATE_PARAMS()
    options.flags = cu.CUgraphInstantiate_flags.CUDA_GRAPH_INSTANTIATE_FLAG_UPLOAD
    return cu.cuGraphInstantiateWithParams(graph, options)


WAYS_TO_BACK = [
    lambda graph: cu.cuGraphLaunch(instantiate(graph), 0),
    lambda graph: cu.cuGraphUpload(instantiate(graph), 0),
    instantiate_and_upload,
]


@in_both_stream_modes
def test_a_graph_is_charged_from_its_upload_or_launch_until_the_trim(machine):
    open_context()
    for back in WAYS_TO_BACK:
        graph = with_scratch(GIB)
        assert accounted_mib(machine) == 0
        ok(back(graph))
        synchronize()
        ok(cu.cuGraphDestroy(graph))
        assert accounted_mib(machine) == 1024
        ok(cu.cuDeviceGraphMemTrim(0))
        assert accounted_mib(machine) == 0


@in_both_stream_modes
def test_a_graph_larger_than_the_quota_neither_runs_nor_takes_memory_for_an_instant(machine):
    open_context()
    busy_ns = machine.snapshot().busy_ns
    for back in WAYS_TO_BACK:
        assert error(back(with_scratch(*[GIB] * 8, together=True))) == "OUT_OF_MEMORY"
    synchronize()
    assert machine.snapshot().busy_ns == busy_ns
    assert peak_bytes(machine) <= QUOTA_BYTES
    assert accounted_mib(machine) == 0


@in_tenant
def test_allocations_that_follow_one_another_and_graphs_that_take_turns_share_their_memory(machine):
    open_context()
    graphs = [instantiate(with_scratch(*[1536 * MIB] * 4)) for _ in range(3)]
    for graph in graphs * 3:
        ok(cu.cuGraphLaunch(graph, 0))
    assert accounted_mib(machine) == 1536


@in_tenant
def test_the_allocations_of_a_child_graph_count(machine):
    open_context()
    for size_bytes, verdict in [(4 * GIB, "OUT_OF_MEMORY"), (GIB, "SUCCESS")]:
        parent, child = (ok(cu.cuGraphCreate(0)) for _ in range(2))
        node, pointer = add_allocation(child, size_bytes)
        ok(cu.cuGraphAddMemFreeNode(child, [node], 1, pointer))
        nested = cu.CUgraphNodeParams()
        nested.type, nested.graph.graph = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_GRAPH, child
        nested.graph.ownership = cu.CUgraphChildGraphNodeOwnership.CU_GRAPH_CHILD_GRAPH_OWNERSHIP_MOVE
        ok(cu.cuGraphAddNode(parent, None, None, 0, nested))
        assert error(cu.cuGraphLaunch(instantiate(parent), 0)) == verdict
    assert accounted_mib(machine) == 1024


@in_tenant
def test_cached_graph_memory_is_trimmed_before_anything_is_refused_and_is_charged_again_at_launch(machine):
    open_context()
    graph = instantiate(with_scratch(GIB))
    ok(cu.cuGraphLaunch(graph, 0))
    synchronize()
    block = ok(cu.cuMemAlloc(GIB))
    assert error(cu.cuGraphLaunch(graph, 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemFree(block))
    ok(cu.cuGraphLaunch(graph, 0))
    assert accounted_mib(machine) == 1024


@in_tenant
def test_the_memory_of_a_graph_that_is_running_is_not_given_to_anything_else(machine):
    open_context()
    graph, _ = captured(
        lambda stream: [
            spin(60_000 * MS, stream=stream),
            cu.cuMemFreeAsync(ok(cu.cuMemAllocAsync(GIB, stream)), stream),
        ]
    )
    ok(cu.cuGraphLaunch(instantiate(graph), 0))
    assert allocate(GIB) == "OUT_OF_MEMORY"


@in_tenant
def test_a_graph_that_is_built_node_by_node_is_still_held_to_the_quota_once_it_is_changed(machine):
    open_context()
    graph = ok(cu.cuGraphCreate(0))
    node = ok(cu.cuGraphAddKernelNode(graph, [add_allocation(graph, GIB)[0]], 1, kernel_node(MS)))
    executable, block = instantiate(graph), ok(cu.cuMemAlloc(GIB))
    ok(cu.cuGraphExecKernelNodeSetParams(executable, node, kernel_node(2 * MS)))
    assert error(cu.cuGraphLaunch(executable, 0)) == "OUT_OF_MEMORY"
    ok(cu.cuMemFree(block))
    ok(cu.cuGraphLaunch(executable, 0))
    assert accounted_mib(machine) == 1024
    assert peak_bytes(machine) <= QUOTA_BYTES


@in_tenant
def test_a_graph_from_the_oldest_calls_that_instantiate_is_held_to_the_quota(machine):
    open_context()
    for symbol in ("cuGraphInstantiate", "cuGraphInstantiate_v2"):
        call, executable = ctypes.CDLL("libcuda.so.1")[symbol], ctypes.c_void_p()
        graph = ctypes.c_void_p(int(with_scratch(QUOTA_BYTES)))
        assert call(ctypes.byref(executable), graph, None, None, ctypes.c_size_t()) == 0
        assert error(cu.cuGraphLaunch(cu.CUgraphExec(executable.value), 0)) == "OUT_OF_MEMORY"
