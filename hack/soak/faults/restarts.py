"""Our processes, the kubelet and containers end, freeze, change release or lose their state."""

import contextlib
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator

from fairslice.arbiter.wire import SOCKET_NAME as ARBITER_SOCKET
from fairslice.kubelet.dra_plugin import SOCKET_PATH as DRA_SOCKET
from fairslice.kubelet.plugin import SOCKET_NAME as PLUGIN_SOCKET
from hack.soak.faults.fault import Course, fault
from hack.soak.promises import Judge
from hack.soak.world import World


def _end_agent(world: World, how: signal.Signals) -> None:
    assert world.agent
    world.agent.send_signal(how)
    world.agent.wait(60)


def _child(world: World, judge: Judge, name: str) -> int:
    judge.wait(f"the agent had its {name}", lambda: name in world.children())
    return world.children()[name]


@contextlib.contextmanager
def _signaller(*pids: int) -> Iterator[Callable[[signal.Signals], None]]:
    """Its signals reach no later process with one of these PIDs, as the agent may replace a child."""

    def send(how: signal.Signals) -> None:
        for pidfd in pidfds:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(pidfd, how)

    pidfds = list(map(os.pidfd_open, pids))
    try:
        yield send
    finally:
        send(signal.SIGCONT)
        for pidfd in pidfds:
            os.close(pidfd)


@fault("agent", restarts=True)
def agent_killed(world: World, judge: Judge) -> Course:
    """At some moment of a pod's admission."""
    killer = threading.Timer(world.chance.uniform(0, 0.02), _end_agent, (world, signal.SIGKILL))
    killer.start()
    world.add_visitor()
    killer.join()
    yield
    world.spawn_agent()


@fault("agent", restarts=True)
def agent_upgraded_or_rolled_back(world: World, judge: Judge) -> Course:
    _end_agent(world, signal.SIGTERM)
    world.change_release()
    yield
    world.spawn_agent()


@fault("agent", restarts=True)
def state_damaged(world: World, judge: Judge) -> Course:
    _end_agent(world, signal.SIGKILL)
    records = [pod.folder / "record.json" for pod in world.pods.values()] + sorted(
        world.state_dir.glob("*.json")
    )
    records.remove(world.state_dir / "loans.json")  # the lending GPU has no room for another self-test
    path = world.chance.choice(records)
    if world.chance.randrange(2) and path.exists():
        os.truncate(path, path.stat().st_size // 2)
    else:
        path.unlink(missing_ok=True)
    yield
    world.spawn_agent()


@fault("agent kubelet rogue card nvml arbiter sampler borrowers grower", restarts=True)
def reboot(world: World, judge: Judge) -> Course:
    """The agent is back before the driver. Containers start again from the replies that they first had."""
    _end_agent(world, signal.SIGKILL)
    world.stop_kubelet()
    for pod in world.pods.values():
        world.stop_container(pod)
    judge.wait("the driver was let go", world.machine.unload_driver)
    shutil.rmtree(world.cdi_dir, ignore_errors=True)
    world.start_kubelet()
    world.spawn_agent()
    judge.watch(world.chance.uniform(0, 2))
    world.machine.load_driver()
    judge.wait(
        "each claim had its CDI file",
        lambda: all(
            any(world.cdi_dir.glob(f"*{each['metadata']['uid']}.json")) for each in world.claims.values()
        ),
    )
    for pod in world.pods.values():
        world.start_container(pod)
    yield


@fault("agent")
def agent_frozen(world: World, judge: Judge) -> Course:
    assert world.agent
    world.agent.send_signal(signal.SIGSTOP)
    world.admitting = False  # the kubelet would wait for it
    try:
        yield
    finally:
        world.admitting = True
        world.agent.send_signal(signal.SIGCONT)


@fault("agent arbiter")
def agent_starved(world: World, judge: Judge) -> Course:
    """As under a tight CPU limit: it and its arbiter run for a fifth of each 100 ms."""

    def throttle() -> None:
        while not over.wait(0.02):
            send(signal.SIGSTOP)
            over.wait(0.08)
            send(signal.SIGCONT)

    assert world.agent
    over = threading.Event()
    with contextlib.ExitStack() as stack:
        send = stack.enter_context(_signaller(world.agent.pid, _child(world, judge, "arbiter")))
        (throttler := threading.Thread(target=throttle)).start()
        stack.callback(throttler.join)
        stack.callback(over.set)
        yield


@fault("agent disk")
def second_agent(world: World, judge: Judge) -> Course:
    first = world.agent
    assert first
    second = subprocess.Popen(first.args, env=world.agent_environment, stderr=subprocess.DEVNULL)
    yield
    try:
        judge.wait("a second agent gave way", lambda: second.poll() == 2)
    finally:
        second.kill()
        second.wait()


@fault("arbiter", needs="agent", restarts=True)
def arbiter_killed(world: World, judge: Judge) -> Course:
    os.kill(_child(world, judge, "arbiter"), signal.SIGKILL)
    yield


@fault("arbiter", needs="agent")
def arbiter_frozen(world: World, judge: Judge) -> Course:
    with _signaller(_child(world, judge, "arbiter")) as send:
        send(signal.SIGSTOP)
        yield


@fault("sampler", needs="agent", restarts=True)
def sampler_killed(world: World, judge: Judge) -> Course:
    os.kill(_child(world, judge, "sampler"), signal.SIGKILL)
    yield


@fault("kubelet")
def kubelet_restarted(world: World, judge: Judge) -> Course:
    world.stop_kubelet()
    yield
    world.start_kubelet()


@fault("")
def containers_restarted(world: World, judge: Judge) -> Course:
    for pod in (world.chance.choice([world.small, world.large, world.capped]), *world.visitors[:1]):
        world.start_container(pod)
    yield


@fault("arbiter", needs="agent")
def sockets_deleted(world: World, judge: Judge) -> Course:
    (world.kubelet_root / "device-plugins" / PLUGIN_SOCKET).unlink(missing_ok=True)
    (world.kubelet_root / DRA_SOCKET).unlink(missing_ok=True)
    (world.chance.choice(list(world.pods.values())).folder / ARBITER_SOCKET).unlink(missing_ok=True)
    yield
