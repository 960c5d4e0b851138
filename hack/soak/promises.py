"""What must hold throughout, and what must come back after a fault."""

import re
import time
from collections.abc import Callable, Container
from contextlib import suppress

from fairslice.core.allocation.slices import gpu_of
from fairslice.core.units import SECOND, SLICE_BYTES, format_bytes
from fairslice.sim.machine import Snapshot
from hack.harness import rogue
from hack.soak.world import CAP, CARD_SLICES, CARDS, LENDING, Pod, World

LOOK_S = 0.05
WINDOW_S = 0.4
# The small canary is due a fifth of what the two get. The bare driver gives it half.
SMALL_PART_BELOW = 0.33
# A process whose arbiter freezes keeps its turn for a second.
CAP_SLACK_S = 1.5


class BrokenPromiseError(Exception):
    pass


class Judge:
    def __init__(self, world: World, patience_s: float) -> None:
        self.longest_stall_s = 0.0  # of any canary, as far as looking now and then shows
        self._world, self._patience_s = world, patience_s
        self._cards: list[Snapshot] = []
        self._advanced: dict[int, tuple[int, float]] = {}  # by PID: kernels done, and when that last rose
        self._capped_since = 0, 0.0, 0.0  # the PID, the time, and its busy seconds then
        self._log_bytes = 0

    def check(self) -> None:
        world = self._world
        self._cards = [world.machine.snapshot(gpu) for gpu in range(len(CARDS))]
        for pod in world.pods.values():
            self._check_pod(pod)
        if self._cards[LENDING].failed_restores:
            raise BrokenPromiseError("a borrower was woken with no room for it")
        self._check_canaries()
        self._check_cap()
        with world.log_path.open(errors="replace") as log:
            log.seek(self._log_bytes)
            news, self._log_bytes = log.read(), log.tell()
        if "Traceback" in news:
            raise BrokenPromiseError(
                f"the agent's log has a traceback:\n{news[news.index('Traceback') :][:3000]}"
            )
        if world.agent and world.agent.returncode is None and world.agent.poll() is not None:
            raise BrokenPromiseError(f"the agent ended by itself, with status {world.agent.returncode}")

    def wait(self, what: str, condition: Callable[[], object]) -> None:
        """`what` completes "it never came about that ..."."""
        deadline_s = time.monotonic() + self._patience_s
        self.check()
        while not condition():
            if time.monotonic() > deadline_s:
                raise BrokenPromiseError(f"it never came about that {what}")
            time.sleep(LOOK_S)
            self.check()

    def watch(self, seconds: float) -> None:
        until_s = time.monotonic() + seconds
        self.wait("the time passed", lambda: time.monotonic() >= until_s)

    def see_canaries_advance(self) -> None:
        world = self._world
        pids = [program.pid for pod in (world.small, world.large, world.capped) for program in pod.programs]
        self.check()
        since_s = time.monotonic()
        self.wait("the canaries advanced", lambda: all(self._advanced[pid][1] > since_s for pid in pids))

    def see_recovery(self) -> float:
        """Returns the seconds from the agent's being ready until shares were seen to hold."""
        world = self._world
        self.wait("the agent was ready", lambda: world.get("/readyz"))
        ready_s = time.monotonic()
        self.wait("shares held", self._shares_hold)
        took_s = time.monotonic() - ready_s
        pods = world.pods.values()
        self.wait("each pod could connect", lambda: world.get("/metrics") and all(map(_can_connect, pods)))
        self.wait("the sound GPUs were on offer", lambda: self.is_offered(0) and self.is_offered(1))
        self._capped_since = 0, 0.0, 0.0
        return took_s

    def _health(self, gpu: int, but: Container[str] = ()) -> list[bool]:
        """Of the GPU's slices, as the kubelet has it."""
        uuid = self._world.machine.uuids[gpu]
        return [
            healthy
            for each, healthy in self._world.offered.items()
            if gpu_of(each) == uuid and each not in but
        ]

    def is_offered(self, gpu: int) -> bool:
        return set(self._health(gpu)) == {True}

    def is_withdrawn(self, gpu: int) -> bool:
        """Slices in use stay healthy, or the kubelet would not start their container again."""
        held = {each for ids in self._world.kubelet.held.values() for each in ids}
        return bool(self._world.offered) and not any(self._health(gpu, but=held))

    def _shares_hold(self) -> bool:
        pods = self._world.small, self._world.large, self._world.capped
        before, began_ns = list(map(self._busy_s, pods)), self._cards[1].now_ns
        self.watch(WINDOW_S)
        small, large, capped = (self._busy_s(pod) - busy_s for pod, busy_s in zip(pods, before, strict=True))
        capped_part = capped * SECOND / (self._cards[1].now_ns - began_ns)
        return 0 < small < SMALL_PART_BELOW * (small + large) and 0 < capped_part < 1.5 * CAP

    def _busy_s(self, pod: Pod) -> float:
        return sum(self._cards[pod.gpu].process(program.pid).busy_ns for program in pod.programs) / SECOND

    def _check_pod(self, pod: Pod) -> None:
        if pod.gpu != self._world.lost_gpu and any(program.poll() is not None for program in pod.programs):
            raise BrokenPromiseError(f"a process of pod {pod.name} ended")
        pids = {program.pid for program in pod.programs}
        uses = [each for each in self._cards[pod.gpu].processes if each.alive and each.pid in pids]
        # A process's peak shows what happened between looks too.
        held_bytes = max(
            [sum(each.memory_bytes for each in uses), *(each.peak_memory_bytes for each in uses)]
        )
        if held_bytes > pod.quota_bytes:
            held, quota = format_bytes(held_bytes), format_bytes(pod.quota_bytes)
            raise BrokenPromiseError(f"pod {pod.name} held {held}, over its quota of {quota}")
        # Until the agent knows its pod, a container is held to its part of the GPU's memory.
        is_default = abs(time_limit(pod) - pod.quota_bytes / (CARD_SLICES * SLICE_BYTES)) < 1e-5
        if time_limit(pod) not in (1, pod.time_limit) and not is_default and pod.gpu != LENDING:
            raise BrokenPromiseError(f"pod {pod.name} was given another's time limit, {time_limit(pod)}")

    def _check_canaries(self) -> None:
        world, now_s, before = self._world, time.monotonic(), self._advanced
        self._advanced = {}
        for pod in (world.small, world.large, world.capped):
            for program in pod.programs:
                done = self._cards[pod.gpu].process(program.pid).kernels_done
                last = before.get(program.pid, (-1, now_s))
                self._advanced[program.pid] = last if done == last[0] else (done, now_s)
                self.longest_stall_s = max(self.longest_stall_s, now_s - self._advanced[program.pid][1])

    def _check_cap(self) -> None:
        for program in self._world.capped.programs:
            now_s, busy_s = time.monotonic(), self._busy_s(self._world.capped)
            if self._capped_since[0] != program.pid:
                self._capped_since = program.pid, now_s, busy_s
            elapsed_s, used_s = now_s - self._capped_since[1], busy_s - self._capped_since[2]
            if used_s > 1.1 * CAP * elapsed_s + CAP_SLACK_S:
                raise BrokenPromiseError(
                    f"a pod with a limit of {CAP} used {used_s:.1f} s of {elapsed_s:.1f} s"
                )


def _can_connect(pod: Pod) -> bool:
    with suppress(OSError), rogue.dial(pod.folder):
        return True
    return False


def time_limit(pod: Pod) -> float:
    """What its container is told."""
    match = re.search(r"time-limit-ppm (\d+)", (pod.folder / "limits").read_text())
    return int(match[1]) / 1e6 if match else 0
