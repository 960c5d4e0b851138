import signal

import pynvml
import pytest

from fairslice.core.units import GIB, MIB
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until


def by_index(node, name):
    return {node.machine.uuids.index(sample.labels["gpu"]): sample.value for sample in node.samples(name)}


def test_each_card_is_sized_by_itself_or_skipped_with_its_reason(make_node):
    cards = [Card(16 * GIB, reserved_bytes=450 * MIB), Card(40 * GIB, mig=True), *[Card(24 * GIB)] * 4]
    node = make_node(*cards, gpus={"exclude": [5]})
    node.machine.fail_nvml(2, "handle", pynvml.NVML_ERROR_NO_PERMISSION)
    node.machine.fail_nvml(3, "memory", pynvml.NVML_ERROR_UNKNOWN)
    node.start_agent()
    assert by_index(node, "gpu_slices") == {0: 62, 4: 95}
    reasons = {sample.labels["index"]: sample.labels["reason"] for sample in node.samples("gpu_skipped")}
    assert reasons == {
        "1": "MIG is on: set `mig: true` to share its instances",
        "2": "NVML cannot open it: Insufficient Permissions",
        "3": "NVML cannot read its memory: Unknown Error",
        "5": "the configuration leaves it out",
    }
    node.machine.fail_nvml(2, "handle", 0)
    wait_until(
        "the mended card is offered", lambda: by_index(node, "gpu_slices") == {0: 62, 2: 95, 4: 95}, 20
    )


def test_cards_are_chosen_by_index_or_uuid(make_node):
    node = make_node(*[Card(16 * GIB)] * 3)
    node.configure(gpus={"include": [0, node.machine.uuids[2].upper()]}, hybrid=[7])
    node.start_agent()
    assert by_index(node, "gpu_slices").keys() == {0, 2}
    assert "names GPU 7, which this node does not have" in node.log_path.read_text()


@pytest.mark.slow
def test_a_hung_nvml_blocks_neither_admission_nor_scrapes_nor_a_clean_stop(make_node):
    node = make_node()
    node.start_agent()
    node.machine.set_nvml_delay(600)
    wait_until("samples grow old", lambda: node.metric("agent_sample_age_seconds") > 2.5, 20)
    assert node.tenant("--memory 1Gi", "true").wait() == 0
    assert node.get("/healthz") == "ok\n"
    node.agent.send_signal(signal.SIGTERM)
    assert node.agent.wait(30) == 0
    assert not (node.state_dir / "agent.sock").exists()
