"""What the demo does. Every figure that it shows is read from the simulated GPU, never from the agent."""

import asyncio
import json
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fairslice.core.requests.pods import Container, Pod
from fairslice.core.requests.request import PREFIX
from fairslice.core.shares import Share, divide
from fairslice.core.tenants.edits import prepend_paths
from fairslice.core.units import GIB, SLICE_BYTES, format_bytes
from fairslice.node import config
from fairslice.node.agent import Agent
from fairslice.node.state import store
from fairslice.service.sockets import short_path
from fairslice.sim import workload
from fairslice.sim.kubelet import StandInCluster
from fairslice.sim.machine import Card, Machine, Snapshot

CARD = Card(16 * GIB)
SCENE_S = 6.0
FRAME_S = 0.1
# Programs end by themselves after this long, even if the demo is killed.
LIFETIME_S = 120


@dataclass(frozen=True)
class Role:
    name: str
    slice_count: int
    time_share: float
    arguments: str


BUSY_ROLES = (
    Role("batch", 8, 0.1, "--kernel-us 50000 --hold-mib 1200"),
    Role("notebook", 14, 0.2, "--kernel-us 1000 --hold-mib 2400"),
    Role("trainer", 26, 0.4, "--kernel-us 100 --hold-mib 5600"),
)
GREEDY_ROLE = Role("greedy", 8, 0.1, "--fill-mib 32")


@dataclass(frozen=True)
class Row:
    name: str
    time_share: float
    entitled: float
    received: float
    memory_bytes: int
    quota_bytes: int | None


@dataclass(frozen=True)
class Scene:
    title: str
    rows: tuple[Row, ...]
    busy: float
    note: str = ""
    finished: bool = False


class Story:
    def __init__(self, folder: Path, show: Callable[[Scene], None]) -> None:
        self._folder = folder
        self._show = show
        self._machine = Machine.create(folder / "simgpu", [CARD])
        self._programs: dict[Role, asyncio.subprocess.Process] = {}
        self._limited = False

    async def play(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_programs)
            await asyncio.gather(*(self._start(role, self._machine.environment()) for role in BUSY_ROLES))
            await self._watch("The bare driver gives every process the same, whatever it was promised")
            await self._stop_programs()

            cluster = await self._start_node(stack)
            environments = [await self._admit(cluster, role) for role in BUSY_ROLES]
            await asyncio.gather(*map(self._start, BUSY_ROLES, environments))
            await self._watch("With fairslice the same programs keep their shares")

            trainer = BUSY_ROLES[-1]
            self._programs[trainer].send_signal(signal.SIGUSR1)
            await self._watch("The trainer pauses, and its time is lent at once", idle=trainer)
            self._programs[trainer].send_signal(signal.SIGUSR1)
            await self._watch("The trainer returns, and takes its time back")

            said = await self._start(GREEDY_ROLE, await self._admit(cluster, GREEDY_ROLE))
            got, context = format_bytes(said["allocated_bytes"]), format_bytes(CARD.context_bytes)
            note = f"greedy got {got} beside its {context} context, then CUDA_ERROR_OUT_OF_MEMORY."
            await self._watch("A fourth pod allocates without end; its neighbours go on", GREEDY_ROLE, note)

    async def _start_node(self, stack: AsyncExitStack) -> StandInCluster:
        kubelet_root = stack.enter_context(short_path(self._folder / "kubelet"))
        cluster = StandInCluster(kubelet_root)
        await stack.enter_async_context(cluster.serving())
        settings = config.DEFAULTS.with_driver(self._machine.root).model_copy(
            update={"kubelet_root": kubelet_root}
        )
        agent = asyncio.create_task(Agent(settings, store.Store(self._folder / "state"), cluster).run(None))
        stack.push_async_callback(asyncio.wait, [agent])
        stack.callback(agent.cancel)
        self._limited = True
        return cluster

    async def _admit(self, cluster: StandInCluster, role: Role) -> dict[str, str]:
        """The environment that does for a process what the reply's mounts would do for a container."""
        annotations = {PREFIX + "time-share": str(role.time_share)}
        pod = Pod("demo", role.name, role.name, {"main": Container(role.slice_count)}, annotations)
        folder = await asyncio.wait_for(cluster.admit(pod, "main"), 30)
        return self._machine.environment() | {"LD_PRELOAD": f"{folder}/{store.LIBRARY}"}

    async def _start(self, role: Role, environment: Mapping[str, str]) -> dict[str, int]:
        """Returns the first thing that the program says."""
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        program = self._programs[role] = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", workload.__file__, *role.arguments.split(), f"--seconds={LIFETIME_S}"),
            env=prepend_paths(inherited, environment),
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )
        assert program.stdout
        if not (line := await program.stdout.readline()):
            raise RuntimeError(f"the {role.name} program did not start")
        said: dict[str, int] = json.loads(line)
        return said

    async def _stop_programs(self) -> None:
        for program in self._programs.values():
            with suppress(ProcessLookupError):
                program.kill()
            await program.wait()
        self._programs.clear()

    async def _watch(self, title: str, idle: Role | None = None, note: str = "") -> None:
        first, until_s = self._machine.snapshot(), time.monotonic() + SCENE_S
        while time.monotonic() < until_s:
            await asyncio.sleep(FRAME_S)
            self._show(scene := self._measure(title, first, idle, note))
        self._show(replace(scene, finished=True))

    def _measure(self, title: str, first: Snapshot, idle: Role | None, note: str) -> Scene:
        last = self._machine.snapshot()
        elapsed_ns = last.now_ns - first.now_ns
        entitled = divide(
            {role: Share.of_time(role.time_share) for role in self._programs if role is not idle}
        )
        rows = []
        for role, program in sorted(self._programs.items(), key=lambda item: item[0].name):
            use = last.process(program.pid)
            received = (use.busy_ns - first.process(program.pid).busy_ns) / elapsed_ns
            quota_bytes = role.slice_count * SLICE_BYTES if self._limited else None
            rows.append(
                Row(
                    role.name, role.time_share, entitled.get(role, 0), received, use.memory_bytes, quota_bytes
                )
            )
        return Scene(title, tuple(rows), (last.busy_ns - first.busy_ns) / elapsed_ns, note)
