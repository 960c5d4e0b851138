"""A soak: rounds of faults that overlap, then a count of what is left."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from random import Random

from hack.soak import leaks
from hack.soak.faults import FAULTS
from hack.soak.faults.fault import Course, Fault
from hack.soak.faults.memory import borrowers_swap
from hack.soak.faults.restarts import agent_killed
from hack.soak.promises import BrokenPromiseError, Judge, time_limit
from hack.soak.world import World

KILLS_PER_FAULT = 0.1
SWAP_EVERY = 8  # faults
# A restart hides a leak, so there is none after this part of the run.
RESTARTS_UNTIL = 0.75
MOST_AT_ONCE = 5
LONGEST_ROUND_S = 1.5  # after its last fault: long enough for a frozen arbiter to be given up


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    recoveries_s: list[float] = field(default_factory=list)
    longest_stall_s: float = 0
    census: tuple[Counter[str], Counter[str]] = (Counter(), Counter())  # at the start and at the end

    @property
    def kills(self) -> int:
        return self.faults[agent_killed.name]


def schedule(seed: int, progress: Callable[[int], float]) -> Iterator[Fault]:
    """Each kind comes once before any comes twice. `progress` goes from 0 to 1 with the faults so far."""
    chance, deck, kills = Random(seed), list[Fault](), 0
    for count in itertools.takewhile(lambda count: progress(count) < 1, itertools.count()):
        early = progress(count) < RESTARTS_UNTIL
        if count % SWAP_EVERY == SWAP_EVERY - 1:
            yield borrowers_swap
            continue
        if early and kills < round((count + 1) * KILLS_PER_FAULT / RESTARTS_UNTIL):
            kills += 1
            yield agent_killed
            continue
        while not (fitting := [fault for fault in deck if early or not fault.restarts]):
            deck = [fault for fault in FAULTS if fault is not agent_killed]
            chance.shuffle(deck)
        deck.remove(fitting[0])
        yield fitting[0]


class Soak:
    def __init__(self, world: World, patience_s: float, say: Callable[[str], None]) -> None:
        self._world, self._judge, self._say = world, Judge(world, patience_s), say
        self._open: list[tuple[Fault, Course]] = []
        self._outcome = Outcome()

    def run(self, faults: Iterator[Fault]) -> Outcome:
        world, judge, outcome = self._world, self._judge, self._outcome
        world.populate()
        self._come_to_rest()
        judge.wait("the node was reported", lambda: leaks.census(world)["slices reserved"] == self._slices())
        before = leaks.baseline(world)
        try:
            for fault in faults:
                if len(self._open) == MOST_AT_ONCE or any(fault.needs & each.parts for each, _ in self._open):
                    self._end_round()
                self._strike(fault)
            self._end_round()
        finally:
            for _, course in self._open:
                course.close()
        self._come_to_rest()
        outcome.census = before, self._see_nothing_left(before)
        outcome.longest_stall_s = judge.longest_stall_s
        return outcome

    def _see_nothing_left(self, before: Counter[str]) -> Counter[str]:
        after = before

        def is_clean() -> bool:
            nonlocal after
            after = leaks.census(self._world)
            return not leaks.leaked(before, after)

        try:
            self._judge.wait("nothing was left", is_clean)
        except BrokenPromiseError as error:
            raise BrokenPromiseError(f"{error}: {leaks.leaked(before, after)}") from None
        return after

    def _slices(self) -> int:
        return sum(map(len, self._world.kubelet.held.values()))

    def _strike(self, fault: Fault) -> None:
        self._outcome.faults[fault.name] += 1
        self._say(f"{time.strftime('%T')} {self._outcome.faults.total():5} {fault.name}")
        self._open.append((fault, course := fault.strike(self._world, self._judge)))
        next(course)
        self._world.churn()
        self._judge.see_canaries_advance()

    def _end_round(self) -> None:
        self._judge.watch(self._world.chance.uniform(0, LONGEST_ROUND_S))
        self._world.chance.shuffle(self._open)
        self._put_right(lasting=False)
        self._outcome.recoveries_s.append(took_s := self._judge.see_recovery())
        self._say(f"{time.strftime('%T')}       shares held after {took_s:.1f} s")
        self._put_right(lasting=True)
        self._open.clear()
        for _ in range(3):
            self._world.churn()

    def _put_right(self, lasting: bool) -> None:
        for fault, course in self._open:
            if fault.lasting == lasting:
                next(course, None)

    def _come_to_rest(self) -> None:
        world, judge = self._world, self._judge
        pods = world.pods.values()
        judge.wait(
            "each pod had its own settings", lambda: all(time_limit(pod) == pod.time_limit for pod in pods)
        )
        while world.visitors:
            world.delete(world.visitors[0])
        judge.see_recovery()
