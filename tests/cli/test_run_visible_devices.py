"""`fairslice run` takes its GPUs from CUDA_VISIBLE_DEVICES where --gpu is not given."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest

from fairslice._proto import agent_pb2 as pb
from fairslice._proto import agent_pb2_grpc as rpc
from fairslice.core.devices import visible_devices
from fairslice.core.devices.gpus import Gpu, Instance, Skipped
from fairslice.core.errors import InputError
from fairslice.core.units import GIB
from fairslice.service.sockets import AGENT_SOCKET, short_path
from fairslice.sim.machine import cards as simulated
from hack.harness.standalone import FAIRSLICE, WORKLOAD

ECHO = "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"


def run(command, visible, **variables):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible} | variables
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)


def given(node, visible, flags="", **variables):
    """The devices that the command sees, as the machine numbers them."""
    done = run(node.run_command(f"--memory 1Gi {flags}", *ECHO), visible, **variables)
    assert done.returncode == 0, done.stderr
    return [node.machine.uuids.index(uuid) for uuid in done.stdout.strip().split(",")]


def test_the_command_runs_on_the_named_gpu_though_another_is_the_best_fit(node):
    program = node.tenant(
        "--memory 2Gi", *WORKLOAD, "--fill-mib=64", "--seconds=60", CUDA_VISIBLE_DEVICES="1"
    )
    assert program.hear()["total_bytes"] == 2 * GIB
    assert node.machine.snapshot(1).process(program.pid).memory_bytes > GIB


def test_several_gpus_keep_their_order_and_the_flag_goes_first(node):
    assert given(node, "1,0") == [1, 0]
    assert given(node, f"{node.machine.uuids[0][:12]},1") == [0, 1]
    assert given(node, "nonsense", "--gpu 1") == [1]


@pytest.mark.parametrize(
    ("visible", "cause"), [("", "hides every GPU"), ("0,x", "the entry 'x'"), ("0,7", "'7' in CUDA_VISIBLE")]
)
def test_a_mistake_is_named_and_the_command_does_not_run(node, visible, cause):
    done = run(node.run_command("--memory 1Gi", *ECHO), visible)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.slow
def test_mig_instances_and_a_machine_whose_gpus_cuda_may_number_differently(make_node):
    instances = simulated.Instance(1, 5 * GIB), simulated.Instance(3, 20 * GIB)
    display = simulated.Card(4 * GIB, name="Display")
    node = make_node(display, simulated.Card(40 * GIB, instances=instances), mig=True, gpus={"exclude": [0]})
    node.start_agent()
    assert given(node, node.machine.uuids[3]) == [3]
    assert given(node, "1", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [2]
    command = node.run_command("--memory 1Gi", *ECHO)
    assert "of several models" in run(command, "1").stderr
    assert "MIG instance only by itself" in run(command, ",".join(node.machine.uuids[2:])).stderr


@contextmanager
def earlier_agent(state_dir):
    """It admits anything, and knows nothing of the variable."""

    class Agent(rpc.AgentServicer):
        def Admit(self, request, context):
            return pb.AdmitResponse(locks_path=os.devnull)

    server = grpc.server(ThreadPoolExecutor(1))
    rpc.add_AgentServicer_to_server(Agent(), server)
    with short_path(state_dir / AGENT_SOCKET) as path:
        server.add_insecure_port(f"unix:{path}")
        server.start()
        try:
            yield
        finally:
            server.stop(0).wait()


def test_an_agent_of_an_earlier_release_does_not_drop_the_choice_in_silence(tmp_path):
    with earlier_agent(tmp_path):
        done = run([*FAIRSLICE, "run", f"--state-dir={tmp_path}", "--memory=1Gi", "--", *ECHO], "1")
    assert (done.returncode, done.stdout) == (2, "")
    assert "restart the agent" in done.stderr


CARDS = [
    Gpu("GPU-aa11", 0, 0, "A100", GIB),
    Gpu("GPU-aa22", 1, 1, "A100", GIB),
    Gpu("MIG-cc11", 2, 2, "A100 MIG 1g.5gb", GIB, instance=Instance("GPU-bb11", 7, 0, 1 / 7)),
    Gpu("MIG-cc22", 2, 2, "A100 MIG 3g.20gb", GIB, instance=Instance("GPU-bb11", 1, 0, 3 / 7)),
    Gpu("GPU-dd11", 3, 3, "A100", GIB, fault="it fell off the bus"),
]
SKIPPED = [Skipped(4, "the configuration leaves it out", "GPU-dd22", model="A100")]


def resolved(text):
    choices = visible_devices.resolve(visible_devices.parse(text), CARDS, SKIPPED, in_bus_order=False)
    return [[card.uuid for card in choice] for choice in choices]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" 1, 0,", [["GPU-aa22"], ["GPU-aa11"]]),
        ("GPU-AA2", [["GPU-aa22"]]),
        ("MIG-cc2", [["MIG-cc22"]]),
        ("MIG-GPU-bb11/7/0", [["MIG-cc11"]]),
        ("2", [["MIG-cc11", "MIG-cc22"]]),
        ("GPU-b", [["MIG-cc11", "MIG-cc22"]]),
    ],
)
def test_each_way_of_naming_a_device(text, expected):
    assert resolved(text) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-1", "hides every GPU"),
        (" ", "hides every GPU"),
        ("0,-1", "the entry '-1'"),
        ("0,,1", "the entry ''"),
        ("all", "the entry 'all'"),
        ("GPU-", "the entry 'GPU-'"),
        ("\N{SUPERSCRIPT TWO}", "has the entry"),
        ("GPU-aa", "more than one UUID"),
        ("MIG-cc", "more than one UUID"),
        ("GPU-dd", "more than one UUID"),
        ("0,GPU-aa11", "twice"),
        ("5", "names no GPU"),
        ("MIG-GPU-bb11/9/0", "names no GPU"),
        ("3", "out of service: it fell off the bus"),
        ("4", "skips: the configuration leaves it out"),
    ],
)
def test_each_mistake_has_its_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        resolved(text)
