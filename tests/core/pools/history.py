"""Random histories of a small cluster, and a reckoning of them that shares no code with the pass."""

import dataclasses
import math
import random
from collections import Counter, defaultdict

from fairslice.core.placement.model import WHOLE_PPM, Request
from fairslice.core.pools.decide import Decider, decide
from fairslice.core.pools.model import Gang, PoolLimits
from fairslice.core.units import SECOND
from tests.core.pools.rig import FIRM, Cluster, node

STEP_SECONDS = 10
TIMEOUT_SECONDS = 40
SETTINGS = {
    "minimum_run_ns": 20 * SECOND,
    "promise_timeout_ns": TIMEOUT_SECONDS * SECOND,
    "gang_timeout_ns": TIMEOUT_SECONDS * SECOND,
    "longest_grace_ns": 60 * SECOND,
    "patience_ns": 30 * SECOND,
}


class History(Cluster):
    """With `faults`, the leader dies at any write, evictions are refused or slow, some pods never bind."""

    def __init__(self, seed, faults):
        self.draw = draw = random.Random(seed)
        machines = [
            node(f"n{index}", draw.choice([1, 2, 4]), draw.choice([100, 100, 200]), draw.choice("AAB"), 16)
            for index in range(draw.randint(2, 5))
        ]
        self.card_slices = {gpu.uuid: gpu.slices for each in machines for gpu in each.gpus}
        super().__init__(self._random_pools(len(self.card_slices)), machines, **SETTINGS)
        self.faults, self._decider = faults, Decider()
        self.goes_at_ns = {}
        self.unevictable, self.unacceptable = set(), set()
        self.more = {"succeeded": Counter(), "budgets": {}}

    def _random_pools(self, gpus):
        def terms(parent, most):
            guarantee = self.draw.choice([0, 0.5, 1, 1]) * most
            maximum = self.draw.choice([math.inf, math.inf, guarantee + 0.5, guarantee + 2])
            return PoolLimits(parent, guarantee, self.draw.choice([1, 3]), maximum)

        lab = terms(None, gpus / 2)
        children = {name: terms("lab", lab.guarantee_gpus / 2) for name in "xy"}
        return {"lab": lab, **children, "z": terms(None, gpus / 2), "default": PoolLimits()}

    def happen(self):
        """Pods come, end and die."""
        draw = self.draw
        for _ in range(draw.choice([0, 1, 1, 2, 4])):
            self._submit_random()
        for key, pod in list(self.pods.items()):
            if pod.leaving_since_ns is None and draw.random() < (0.04 if pod.placements else 0.02):
                self.remove(key)
                if pod.gang and pod.placements and draw.random() < 0.5:
                    self.more["succeeded"][pod.gang.name] += 1
                elif pod.gang and draw.random() < 0.5:
                    self.replace(pod)

    def replace(self, pod):
        fields = {
            name: getattr(pod, name) for name in ("priority", "parts", "nodes", "gang", "budgets", "evicts")
        }
        self.submit(pod.pool, **fields)

    def _submit_random(self):
        draw, size = self.draw, self.draw.choice([1, 1, 1, 2, 3])
        parts = [self._random_part()._replace(cpu_milli=draw.choice([0, 1000, 7000]))]
        keys = self.submit(
            draw.choice(list(self.pools)),
            size,
            draw.choice([10, 50, 50, FIRM, 125]),
            parts=(*parts, self._random_part()) if draw.random() < 0.1 else tuple(parts),
            evicts=draw.choice([None, None, None, True, True, False]),
            gang=Gang(f"gang-{next(self._numbers)}", size) if size > 1 else None,
            nodes=frozenset({"n0", "n2"}) if draw.random() < 0.15 else None,
            budgets=("budget",) if draw.random() < 0.15 else (),
            progress=draw.random(),
        )
        if self.faults and draw.random() < 0.1:
            draw.choice([self.unevictable, self.unacceptable]).add(keys[-1])

    def _random_part(self):
        draw = self.draw
        return Request(
            gpus=draw.choice([1, 1, 1, 1, 2]),
            slices=draw.choice([10, 25, 50, 100, 100]),
            time_ppm=draw.choice([None, None, None, 0, 600_000]),
            models=frozenset(draw.choice(["", "", "", "A"])),
        )

    def control(self):
        """One pass, carried out as the controller does. Returns the pods as they were, and the decisions."""
        self.remove(*[key for key in self.pods if self.goes_at_ns.get(key, math.inf) <= self.now_ns])
        covered = [pod for pod in self.pods.values() if pod.budgets and pod.leaving_since_ns is not None]
        self.more["budgets"]["budget"] = max(2 - len(covered), 0)
        before, decisions = dict(self.pods), decide(self.snapshot())
        assert in_order(self._decider.decide(self.snapshot())) == in_order(decisions)

        stores = [(self._store, key, promise) for key, promise in decisions.promises.items()]
        acts = [(self._evict, each.victim) for each in decisions.evictions]
        acts += [
            (self.bind, key) for key in sorted(decisions.ready) if self._passes_the_barrier(key, decisions)
        ]
        self.draw.shuffle(stores), self.draw.shuffle(acts)
        writes = stores + acts
        if self.faults and self.draw.random() < 0.2:
            del writes[self.draw.randint(0, len(writes)) :]
        for write, *arguments in writes:
            write(*arguments)
        self.wait(STEP_SECONDS)
        return before, decisions

    def _store(self, key, promise):
        self.change(key, promise=promise)

    def _evict(self, key):
        if key not in self.unevictable and not (self.faults and self.draw.random() < 0.2):
            self.evict(key)
            self.goes_at_ns[key] = self.now_ns + self.draw.choice([0, 30, 100 * self.faults]) * SECOND
            self.replace(self.pods[key])

    def _passes_the_barrier(self, key, decisions):
        gang = self.pods[key].gang
        together = {each for each in decisions.ready if gang and self.pods[each].gang == gang} | {key}
        return not together & self.unacceptable

    def ancestry(self, pool):
        return [pool, *self.ancestry(self.pools[pool].parent)] if pool else []

    def charge_gpus(self, placements):
        cards = [(place.request, self.card_slices[uuid]) for place in placements for uuid in place.gpus]
        return sum(max(part.slices / card, (part.time_ppm or 0) / WHOLE_PPM) for part, card in cards)

    def excesses(self, placed):
        """What these pairs of a pod and its placements overdraw: GPUs, nodes, maximums and guarantees."""
        parts = defaultdict(float)
        for pod, placements in placed:
            for request, name, uuids in placements:
                parts["cpu", name] += request.cpu_milli / 16_000
                for uuid in uuids:
                    memory = request.slices / self.card_slices[uuid]
                    parts["memory", uuid] += memory
                    parts["time", uuid] += (
                        memory if request.time_ppm is None else request.time_ppm / WHOLE_PPM
                    )
            for pool in self.ancestry(pod.pool):
                terms, charge = self.pools[pool], self.charge_gpus(placements)
                parts["maximum", pool] += charge / terms.maximum_gpus
                if pod.priority >= FIRM:
                    parts["guarantee", pool] += charge / (terms.guarantee_gpus or 1e-9)
        return [what for what, part in parts.items() if part > 1 + 1e-9]

    def partial_gangs(self):
        running = Counter(pod.gang for pod in self.pods.values() if pod.gang and is_staying(pod))
        return {
            gang for gang, count in running.items() if count + self.more["succeeded"][gang.name] < gang.size
        }


def in_order(decisions):
    lists = {
        name: sorted(getattr(decisions, name), key=repr)
        for name in ("evictions", "borrowed_gpus", "first_for_room")
    }
    return dataclasses.replace(decisions, **lists)


def is_staying(pod):
    return bool(pod.placements) and pod.leaving_since_ns is None
