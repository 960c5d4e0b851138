"""daemonset/examples/tinygrad.yaml, as it is: two trainers share a GPU, and a third outgrows its quota."""

import re
import time
from collections.abc import Callable
from typing import NamedTuple

import pytest
import yaml

from hack.cluster import helm
from hack.cluster.agent import Agent
from hack.cluster.cluster import Cluster
from hack.cluster.waiting import wait_until
from tests.cluster.pods import Namespace, fresh_namespace

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

EXAMPLE = helm.CHART.parent / "examples/tinygrad.yaml"
TRAINERS = ("small-share", "large-share")
WINDOW_S = 10


class Progress(NamedTuple):
    steps: int
    seconds: float


def next_progress(namespace: Namespace) -> list[Progress]:
    """What each trainer reports next."""

    def reports(pod: str) -> list[Progress]:
        lines = "\n".join(namespace.output(pod))
        assert "Traceback" not in lines
        return [Progress(int(a), float(b)) for a, b in re.findall(r"step (\d+) after (\S+) s", lines)]

    seen = {pod: len(reports(pod)) for pod in TRAINERS}
    wait_until("both trainers report", lambda: all(reports(pod)[seen[pod] :] for pod in TRAINERS), 150)
    return [reports(pod)[-1] for pod in TRAINERS]


def rates(firsts: list[Progress], lasts: list[Progress]) -> list[float]:
    return [(b.steps - a.steps) / (b.seconds - a.seconds) for a, b in zip(firsts, lasts, strict=True)]


# Their speeds also show the third's use of the CPU, on a machine with two slow cores.
@pytest.mark.parametrize(
    "is_timed",
    [False, pytest.param(True, marks=[pytest.mark.alone, pytest.mark.in_full])],
    ids=["untimed", "timed"],
)
@pytest.mark.in_full
def test_two_trainers_step_at_one_to_three_and_do_not_notice_a_third_run_out_of_memory(
    cluster: Cluster, agent_on: Callable[..., Agent], is_timed: bool
) -> None:
    agent_on("1x16Gi", mode="controller", values={"controller": {"replicas": 1}})
    objects = {item["metadata"]["name"]: item for item in yaml.safe_load_all(EXAMPLE.read_text())}
    with fresh_namespace(cluster, profile="baseline") as namespace:
        namespace.kubectl.apply(objects["tinygrad-trainer"])
        namespace.start(*(objects[pod] for pod in TRAINERS))
        containers = namespace.container_ids()
        began = next_progress(namespace)
        time.sleep(WINDOW_S * is_timed)
        undisturbed = next_progress(namespace)

        namespace.kubectl.apply(objects["too-large"])
        wait_until(
            "the third fails",
            lambda: namespace.kubectl.get("pod", "too-large")["status"]["phase"] == "Failed",
            150,
        )
        small, large = rates(began, undisturbed)
        meanwhile = rates(undisturbed, next_progress(namespace))

        print(f"steps a second: {small:.2f} and {large:.2f}; beside the third, {meanwhile}")
        assert re.match(r"MemoryError: Allocation of .* failed on CUDA", namespace.output("too-large")[-1])
        namespace.warning("too-large", "was refused", "Its quota is 2Gi")
        assert namespace.container_ids() == containers
        if is_timed:
            assert large / small == pytest.approx(3, rel=0.05)  # 2.85 to 3.0
            assert meanwhile == pytest.approx([small, large], rel=0.05)  # they lost 1 to 7%
