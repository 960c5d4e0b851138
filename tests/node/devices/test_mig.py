"""MIG instances, each a device of its own beside ordinary cards."""

import re
from pathlib import Path

import pytest

import fairslice
from fairslice.core.allocation import slices
from fairslice.core.devices.gpus import Instance
from fairslice.core.errors import InputError
from fairslice.core.units import GIB, MIB
from fairslice.gpu import mig
from fairslice.sim.machine import Machine, parse_cards
from hack.cluster.waiting import wait_until
from hack.harness.standalone import WORKLOAD
from tests.node.devices.test_inventory import by_index
from tests.node.monitors.test_enforcement import ask, puppet
from tests.splits import assert_split_settles

CARDS = parse_cards("2Gi,40Gi:3g.20Gi+1g.5Gi")  # the instances are GPUs 2 and 3 of the machine


@pytest.mark.slow
def test_each_instance_has_its_own_memory_queue_and_health(make_node):
    node = make_node(*CARDS, mig=True)
    node.start_agent()
    assert by_index(node, "gpu_slices") == {0: 7, 2: 80, 3: 20}
    assert by_index(node, "gpu_busy_seconds_total").keys() == {0}
    assert node.tenant("--memory 1Gi --gpu 0,1", "true").wait() == 2

    whole = puppet(node, "--memory 5Gi --name whole")
    assert ask(whole, f"gpu.fill({2 * MIB})") == 5 * GIB - 300 * MIB
    part = puppet(node, "--memory 4Gi --time-share 0")
    wait_until("its context is charged", lambda: ask(part, "gpu.memory()") == [4 * GIB - 300 * MIB, 4 * GIB])
    assert ask(part, f"gpu.fill({2 * MIB})") == 4 * GIB - 300 * MIB

    pair = [node.tenant(f"--memory 4Gi --time-share {n}", *WORKLOAD, "--kernel-us=1000") for n in (0.8, 0.2)]
    pids = [[program.hear()["pid"]] for program in pair]
    assert_split_settles(lambda seconds: node.measure(seconds, pids, gpu=2), [0.8, 0.2], window_s=2)
    ask(whole, "gpu.launch(10**8) or gpu.synchronize()")
    wait_until("it is metered", lambda: node.metric("container_gpu_seconds_total", container="whole") > 0.05)
    assert node.metric("container_wait_seconds_total", container="whole") == 0

    node.machine.raise_xid(3, 62)
    wait_until("one instance is out", lambda: by_index(node, "gpu_healthy") == {0: 1, 2: 1, 3: 0})
    node.machine.raise_xid(1, 48)
    wait_until("the card's are all out", lambda: by_index(node, "gpu_healthy") == {0: 1, 2: 0, 3: 0})


@pytest.mark.slow
def test_the_offer_follows_a_layout_that_an_administrator_has_changed(make_node):
    node = make_node(*CARDS, mig=True)
    node.start_agent()
    node.stop_agent()
    node.machine = Machine.create(node.machine.root, parse_cards("2Gi,40Gi:7g.40Gi"))
    node.start_agent()
    assert by_index(node, "gpu_slices") == {0: 7, 2: 160}


def test_of_nvmls_calls_that_change_a_card_only_that_for_a_cgroups_limit_is_made():
    source = "".join(path.read_text() for path in Path(fairslice.__file__).parent.rglob("*.py"))
    changers = re.findall(r"\bnvml(?!EventSet)\w*(?:Set|Create|Destroy|Reset|Clear|Remove)\w*", source)
    assert set(changers) == {"nvmlDeviceSetMemoryLimits_v1"}


def test_compute_instances_that_share_memory_are_not_offered(monkeypatch):
    """The simulated GPU has no such layout."""
    found = [(None, Instance("GPU-a", *ids, 3 / 7)) for ids in ((1, 0), (1, 1), (2, 0))]
    monkeypatch.setattr(mig, "_all", lambda *_: found)
    assert mig.instances(None, "GPU-a") == found[2:]


def test_no_container_gets_an_instance_together_with_another_device():
    capacity = {"MIG-a": 2, "MIG-b": 2, "GPU-c": 2}
    ids = [each for gpu, count in capacity.items() for each in slices.slice_ids(gpu, count)]
    with pytest.raises(InputError, match="do not fit"):
        slices.choose(ids, [], 4, capacity)
    with pytest.raises(InputError, match="only by itself"):
        slices.check(ids[2:], capacity, planned=True)
