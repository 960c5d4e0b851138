"""`fairslice resize`, `top` and `explain` with elastic memory, under a standalone agent."""

import re
import shlex
import subprocess

import pytest

from fairslice.core.units import GIB, MS
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness.notebook import NOTEBOOK
from hack.harness.standalone import FAIRSLICE, Node
from tests.arbiter.rig import ask

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    elastic = {"gpus": "all", "hostMemory": "64Gi"}
    with Node(tmp_path_factory.mktemp("node"), [Card(16 * GIB)], elastic=elastic) as node:
        node.machine.set_checkpoint_costs(
            latency_ns=MS, out_bytes_per_us=10**5, in_bytes_per_us=10**5, nvml_lag_ns=0
        )
        node.start_agent()
        yield node


def fairslice(node, *words):
    where = (
        f"--state-dir={node.state_dir}" if words[0] in ("resize", "run") else f"--agent=127.0.0.1:{node.port}"
    )
    result = subprocess.run([*FAIRSLICE, words[0], where, *words[1:]], capture_output=True, text=True)
    return " ".join((result.stdout + result.stderr).split())


def test_the_command_that_explain_offers_after_a_refusal_makes_room(node):
    program = node.tenant("--memory=2Gi --name=small", *NOTEBOOK)
    assert ask(program, "gpu.take(4096, 4096)") is False
    offer = wait_until(
        "it is offered", lambda: re.search(r"fairslice (resize .*?Gi)", fairslice(node, "explain", "small"))
    )
    assert fairslice(node, *shlex.split(offer[1])) == "small is now guaranteed 5Gi."
    assert ask(program, "gpu.take(4096, 4096)") is True

    assert "needs 11Gi more of its GPU, and 10.75Gi is free" in fairslice(node, "resize", "small", "16Gi")
    assert "largest free piece is 10.75Gi" in fairslice(node, "run", "--memory=11Gi", "true")
    assert "did you mean 'small'" in fairslice(node, "resize", "smal", "4Gi")
    assert "SIZE: '4' is less than 1Mi" in fairslice(node, "resize", "small", "4")
    assert "still guaranteed 5Gi; it shrinks once it uses no more than 3Gi" in fairslice(
        node, "resize", "small", "3Gi"
    )
    ask(program, "gpu.drop()")
    wait_until(
        "it shrinks", lambda: node.metric("container_memory_limit_bytes", container="small") == 3 * GIB
    )
    node.end_programs()


def test_top_and_explain_show_who_borrows_who_sleeps_and_what_waking_cost(node):
    assert "below --memory" in fairslice(node, "run", "--memory=2Gi", "--memory-limit=1Gi", "true")
    program = node.tenant("--memory=3Gi --memory-limit=12Gi --name=notebook", *NOTEBOOK)
    assert ask(program, "gpu.take(9 * 1024 - 300)") is True
    wait_until("it shows", lambda: "borrows 6Gi" in fairslice(node, "top", "--once"))
    owner = node.tenant("--memory=10Gi", *NOTEBOOK)
    assert ask(owner, "gpu.take(9 * 1024)") is True
    assert "suspended 9Gi" in fairslice(node, "top", "--once")
    assert "Suspended Its 9Gi of GPU memory are on the host" in fairslice(node, "explain", "notebook")
    owner.end()
    ask(program, "gpu.work(0)")
    told = wait_until(
        "it has woken", lambda: re.search(r"Borrowing .*", fairslice(node, "explain", "notebook"))
    )[0]
    assert "The last wake was for cuLaunchKernel" in told and "over its quota" not in told
