"""One GPU in virtual time. Its tenants' processes behave as the interposer does, with a lag of their own."""

import random
from dataclasses import dataclass, field

from fairslice.core.elastic.eligibility import SwapSpeed
from fairslice.core.elastic.lending import lend
from fairslice.core.elastic.members import LendingGpu, LoanSettings, Member, Timing, available_bytes
from fairslice.core.elastic.processes import MemoryState, Obstacle, TenantMemory
from fairslice.core.tenants.elasticity import Allowance
from fairslice.core.units import GIB, SLICE_BYTES
from fairslice.node.config import ElasticConfig

STEP_S = 0.25
SPEED = SwapSpeed(0.3, 1 / 4.6e9, 1 / 7e9, 1.0)
DEFAULTS = LoanSettings(ElasticConfig().idle_seconds, ElasticConfig().recall_seconds)


@dataclass(eq=False)
class Process:
    member: Member
    heard: Allowance
    target_bytes: int = 0  # it allocates up to this, a block at a time
    block_bytes: int = GIB
    is_busy: bool = False
    is_stopped: bool = False
    refuses: bool = False
    obstacle: int = Obstacle.NONE
    used_bytes: int = 0
    wanted_bytes: int = 0
    state: MemoryState = MemoryState.AWAKE
    left_s: float = 0  # of a copy
    called_s: float = 0
    listed_until_s: float = 0
    waited_s: float = 0
    waits_s: list[float] = field(default_factory=list)
    resident_s: float = 0

    @property
    def on_gpu_bytes(self):
        return 0 if self.state == MemoryState.SUSPENDED else self.used_bytes

    @property
    def calls(self):
        return self.is_busy or self.used_bytes != self.target_bytes


def terms(allowance):
    return allowance.size_bytes, allowance.phase, allowance.is_stuck


class Model:
    def __init__(self, capacity_bytes=319 * SLICE_BYTES, settings=DEFAULTS, seed=0, lag=0.0):
        self.gpu = LendingGpu(capacity_bytes, 0, capacity_bytes, 1 << 60, SPEED)
        self.settings, self.chance, self.lag = settings, random.Random(seed), lag
        self.now_s, self.processes, self.notices, self.recalls = 0.0, [], [], []

    def admit(self, guarantee_bytes, limit_bytes=0, pool="", weight=1.0, **fields):
        members = [each.member for each in self.processes]
        size_bytes = available_bytes(guarantee_bytes, members, self.gpu.usable_bytes)
        allowance, name = Allowance("gpu", size_bytes, size_bytes), f"t{self.chance.random()}"
        timing = Timing(self.now_s, self.now_s)
        member = Member(
            name, guarantee_bytes, allowance, limit_bytes, pool=pool, pool_weight=weight, timing=timing
        )
        self.processes.append(Process(member, allowance, called_s=self.now_s, **fields))
        return self.processes[-1]

    def restart_agent(self):
        for each in self.processes:
            each.member.timing = Timing(self.now_s, self.now_s)

    def run(self, seconds):
        for _ in range(round(seconds / STEP_S)):
            self.now_s += STEP_S
            copies = sum(each.left_s > 0 for each in self.processes)
            for each in self.processes:
                if not each.is_stopped:
                    self._advance(each, STEP_S / max(copies, 1))
            self._decide()
            assert sum(each.on_gpu_bytes for each in self.processes) <= self.gpu.usable_bytes
            assert sum(each.member.allowance.held_bytes for each in self.processes) <= self.gpu.capacity_bytes
            assert sum(each.member.allowance.phase == "waking" for each in self.processes) <= 1

    def _advance(self, process, bus_s):
        if self.chance.random() >= self.lag:
            process.heard = process.member.allowance
        is_ordered, state = process.heard.phase in ("suspending", "suspended"), process.state
        process.left_s -= bus_s
        if state == MemoryState.AWAKE and is_ordered:
            process.state = MemoryState.REFUSED if process.refuses else MemoryState.LOCKED
            process.left_s = (SPEED.out_s(process.used_bytes) - SPEED.lag_s) * (not process.refuses)
        elif state == MemoryState.LOCKED and process.left_s <= 0:
            process.state, process.listed_until_s = MemoryState.SUSPENDED, self.now_s + SPEED.lag_s
        elif state == MemoryState.SUSPENDED and not is_ordered:
            process.state, process.left_s = MemoryState.RESTORING, SPEED.in_s(process.used_bytes)
        elif (state == MemoryState.RESTORING and process.left_s <= 0) or (
            state == MemoryState.REFUSED and not is_ordered
        ):
            process.state = MemoryState.AWAKE
        if process.calls:
            process.called_s = self.now_s
        if process.state not in (MemoryState.AWAKE, MemoryState.REFUSED):
            process.waited_s += STEP_S * process.calls
            return
        process.resident_s += STEP_S * (process.used_bytes == process.target_bytes)
        if process.waited_s:
            process.waits_s.append(process.waited_s)
        process.waited_s = process.wanted_bytes = 0
        process.used_bytes = min(process.used_bytes, process.target_bytes)
        while process.used_bytes < process.target_bytes and not process.wanted_bytes:
            next_bytes = min(process.used_bytes + process.block_bytes, process.target_bytes)
            if next_bytes <= process.heard.size_bytes:
                process.used_bytes = next_bytes
            else:
                process.wanted_bytes = next_bytes

    def _decide(self):
        listed_bytes = 0
        for each in self.processes:
            resident_bytes = each.used_bytes if self.now_s < each.listed_until_s else each.on_gpu_bytes
            listed_bytes += resident_bytes
            each.member.memory = TenantMemory(
                is_confirmed=terms(each.heard) == terms(each.member.allowance),
                states=frozenset([each.state]),
                used_bytes=each.used_bytes,
                resident_bytes=resident_bytes,
                wanted_bytes=each.wanted_bytes,
                wants_wake=each.calls,
                idle_s=self.now_s - each.called_s,
                obstacle=each.obstacle,
            )
        members = [each.member for each in self.processes]
        before = [(each.allowance.phase, each.asks) for each in members]
        is_owed = any(each.is_owed for each in members)
        gpu = self.gpu._replace(free_bytes=self.gpu.usable_bytes - listed_bytes)
        self.notices += lend(members, gpu, self.settings, self.now_s)
        for each, (phase, asked) in zip(self.processes, before, strict=True):
            member = each.member
            if phase == "awake" and member.allowance.phase == "suspending":
                self.recalls.append(each)
                assert each.used_bytes > member.guarantee_bytes and each.obstacle < Obstacle.NOT_WRAPPED
                is_busy = member.memory.idle_s < self.settings.idle_s and not asked
                assert is_owed or not (member.is_in_turn(self.now_s, SPEED) and is_busy), (
                    "a turn was cut short"
                )
