"""A running container's guarantee changes, with no controller, between stand-ins for Kubernetes."""

import json
import signal

import pytest

from fairslice.core.units import GIB
from fairslice.kubelet.channel import KubeletError
from hack.cluster.waiting import wait_until
from tests.arbiter.rig import ask
from tests.faults.elastic import end_pod, memory_of, notebook, stop

pytestmark = pytest.mark.slow

RESIZE = "gpu-memory-resize"


def see_size(program, size_gib):
    wait_until(f"it sees {size_gib}Gi", lambda: ask(program, "gpu.memory()[1]") == size_gib * GIB)


def see_state(rig, name, state, words=""):
    def is_so():
        memory = memory_of(rig, name)
        return memory.get("resize") == state and words in memory.get("resizeNote", "")

    wait_until(f"its resize is {state}", is_so)


@pytest.fixture
def node(make_rig):
    rig = make_rig()
    rig.start_agent()
    return rig


def test_a_running_process_grows_and_shrinks_and_the_kubelet_is_offered_the_rest(node):
    node.pod("a", 8)
    program, share = notebook(node, "a"), node.metric("container_time_share_ratio")
    assert ask(program, "gpu.take(4096)") is False
    node.annotate_pod("a", RESIZE, "10Gi")
    see_size(program, 10)
    assert ask(program, "[gpu.take(8192), gpu.take(1024)]") == [True, False]
    node.see_offer(63 - 32)
    node.see_event("GPUMemoryResized", "10Gi of GPU memory, in place of 2Gi", about="a")
    assert node.metric("container_time_share_ratio") == share
    with pytest.raises(KubeletError):
        node.admit_pod("large", 24)
    node.delete_pod("large")
    node.pod("b", 23)

    node.annotate_pod("a", RESIZE, "12Gi")
    node.see_event("GPUResizeRefused", "it needs 2Gi more of its GPU, and 0Mi is free", about="a")
    node.delete_pod("b")
    see_size(program, 12)

    node.annotate_pod("a", RESIZE, "1Gi")
    see_state(node, "a", "waiting", "no more than 2Gi")
    assert ask(program, "[gpu.take(1024), gpu.intact()]") == [True, True]
    sibling = notebook(node, "a")
    stop(sibling)
    ask(program, "gpu.drop()")
    see_state(node, "a", "waiting", "yet to confirm")
    node.see_samples()
    assert node.offer() == [63 - 40]
    sibling.send_signal(signal.SIGCONT)
    node.see_offer(63)
    see_state(node, "a", "done", "cannot go below the 2Gi")
    assert ask(program, "gpu.take(2048)") is False


def test_growth_outlasts_the_container_the_agent_and_the_loss_of_its_record(node):
    folder = node.pod("a", 8, gpu_memory_resize="6Gi")
    program = notebook(node, "a")
    see_size(program, 6)
    assert ask(program, "gpu.take(5120)") is True
    for damage in (lambda: None, lambda: (folder / "record.json").write_text("{")):
        node.kill_agent()
        damage()
        node.start_agent()
        node.see_offer(63 - 16)
        assert ask(program, "[gpu.memory()[1], gpu.take(256), gpu.intact()]") == [6 * GIB, True, True]
    program.end()
    assert node.quota_bytes("a") == 6 * GIB
    end_pod(node, "a", program)
    node.see_offer(63)


def test_a_claim_grows_once_starting_pods_have_theirs_and_its_gpu_offers_less(make_rig):
    rig = make_rig(api="dra")
    rig.start_agent()
    rig.pod("a", 8)
    program = notebook(rig, "a")
    claim = rig.create_claim("b", {rig.machine.uuids[0]: 8})
    rig.annotate_pod("a", RESIZE, "6Gi")
    see_state(rig, "a", "waiting", "a pod is starting")
    rig.background.run(rig.dra.prepare(claim))
    see_size(program, 6)
    rig.see_offer(63 - 16)


def test_under_a_controller_only_what_it_has_granted_counts(make_rig):
    rig = make_rig(mode="controller")
    rig.start_agent()
    rig.pod("a", 8, gpu_memory_resize="6Gi")
    see_state(rig, "a", "waiting", "controller")
    refusal = {"version": 1, "refusals": {"main": "the pool is full"}, "refused": {"main": 24}}
    rig.annotate_pod("a", "granted", json.dumps(refusal))
    rig.see_event("GPUResizeRefused", "as the pool is full", about="a")
    assert rig.quota_bytes("a") == 2 * GIB
    rig.annotate_pod("a", RESIZE, "7Gi")
    see_state(rig, "a", "waiting", "controller")
    rig.annotate_pod("a", "granted", json.dumps({"version": 1, "slices": {"main": 28}}))
    see_size(notebook(rig, "a"), 7)
    with pytest.raises(KubeletError, match="do not fit"):
        rig.admit_pod("unplanned", 40)


def test_a_node_can_turn_it_off_and_a_mistake_changes_nothing(make_rig):
    rig = make_rig(elastic={"resize": False})
    rig.start_agent()
    rig.pod("a", 8, gpu_memory_resize="6Gi")
    rig.see_event("GPUResizeRefused", "elastic.resize", about="a")
    rig.annotate_pod("a", RESIZE, "6")
    rig.see_event("InvalidGPUSettings", "gpu-memory-resize: '6' is less than 1Mi", about="a")
    assert rig.quota_bytes("a") == 2 * GIB
