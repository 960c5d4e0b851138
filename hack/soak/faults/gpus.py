"""Cards and NVML break, or are taken from the agent."""

import socket

from fairslice.core.requests.request import PREFIX
from hack.harness.kubernetes_node import NODE_NAME
from hack.soak.faults.fault import Course, fault
from hack.soak.promises import Judge
from hack.soak.world import FRAIL, World

NVML_UNKNOWN = 999
THERMAL_SLOWDOWN = 0x40


def _see_only_the_frail_card_withdrawn(judge: Judge) -> None:
    judge.wait(
        "the faulty GPU alone was withdrawn", lambda: judge.is_withdrawn(FRAIL) and judge.is_offered(0)
    )


def _annotate(world: World, key: str, value: str | None) -> None:
    world.api.put("nodes", {"metadata": {"name": NODE_NAME, "annotations": {PREFIX + key: value}}})


@fault("")
def application_xids(world: World, judge: Judge) -> Course:
    for _ in range(world.chance.choice([1, 200])):
        world.machine.raise_xid(0, world.chance.choice([13, 31, 43]))
    yield


@fault("card", lasting=True)
def hardware_xid(world: World, judge: Judge) -> Course:
    world.machine.raise_xid(FRAIL, world.chance.choice([48, 64, 79, 119]))
    yield
    _see_only_the_frail_card_withdrawn(judge)
    world.machine.repair(FRAIL)


@fault("card", lasting=True)
def memory_errors(world: World, judge: Judge) -> Course:
    world.machine.set_ecc_errors(FRAIL, 2)
    yield
    _see_only_the_frail_card_withdrawn(judge)
    world.machine.repair(FRAIL)


@fault("card", lasting=True)
def card_lost(world: World, judge: Judge) -> Course:
    world.lost_gpu = FRAIL
    world.machine.set_lost(FRAIL, True)
    yield
    _see_only_the_frail_card_withdrawn(judge)
    for pod in [pod for pod in world.visitors if pod.gpu == FRAIL]:
        world.delete(pod)
    world.machine.repair(FRAIL)
    world.lost_gpu = None


@fault("card")
def thermal_slowdown(world: World, judge: Judge) -> Course:
    world.machine.set_slowdown(0, THERMAL_SLOWDOWN)
    yield
    world.machine.set_slowdown(0, 0)


@fault("card", lasting=True)
def cordon(world: World, judge: Judge) -> Course:
    _annotate(world, "cordon", str(FRAIL))
    yield
    _see_only_the_frail_card_withdrawn(judge)
    _annotate(world, "cordon", None)


@fault("card nvml sampler api agent", restarts=True)
def driver_let_go(world: World, judge: Judge) -> Course:
    _annotate(world, "release-driver", "true")
    judge.wait("the agent let go of the driver", lambda: "sampler" not in world.children())
    yield
    _annotate(world, "release-driver", None)


@fault("card")
def process_on_the_host(world: World, judge: Judge) -> Course:
    stray = world.start_on_host(FRAIL, "per_second=1")
    yield
    stray.end()


@fault("nvml")
def nvml_hangs(world: World, judge: Judge) -> Course:
    world.machine.set_nvml_delay(600)
    yield
    world.machine.set_nvml_delay(0)


@fault("nvml")
def nvml_fails(world: World, judge: Judge) -> Course:
    call = world.chance.choice(["processes", "utilization", "memory"])
    world.machine.fail_nvml(0, call, NVML_UNKNOWN)
    yield
    world.machine.fail_nvml(0, call, 0)


@fault("card", lasting=True)
def rival_plugin(world: World, judge: Judge) -> Course:
    path = world.kubelet_root / "device-plugins/nvidia-gpu.sock"
    with socket.create_server(str(path), family=socket.AF_UNIX):
        world.kubelet.rivals = {"nvidia.com/gpu": [world.machine.uuids[FRAIL]]}
        yield
        _see_only_the_frail_card_withdrawn(judge)
    world.kubelet.rivals = {}
    path.unlink(missing_ok=True)
