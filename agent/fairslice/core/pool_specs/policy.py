"""All the Pools of a cluster: who may use which, and what each is owed at a given moment.

A cluster's Pools change one at a time and in any order, so every state on the way from one sound policy to
another must have a meaning. Only a cycle has none. Whatever else is odd between pools is a `PolicyWarning`.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

from fairslice.core.errors import InputError, quoted
from fairslice.core.pool_specs.spec import Figures, Pool, read_pool
from fairslice.core.pools.model import DEFAULT_POOL, ModelLimits, PoolLimits
from fairslice.core.requests.fields import Field, FieldPath, spelt
from fairslice.core.requests.request import model_words, names_model
from fairslice.core.requests.selectors import selects

MAX_DEPTH = 8
UNLIMITED = (
    f"a namespace that no pool names may take every GPU: give a Pool named {DEFAULT_POOL} a maximum, "
    "which may be 0 or 100%"
)
_ROUNDING_GPUS = 1e-6


@dataclass(frozen=True)
class PolicyError:
    place: int  # of the object, among those read
    pool: str  # empty if it has no name
    path: FieldPath
    cause: str

    def __str__(self) -> str:
        return f"{spelt(self.path)}: {self.cause}"


class WarningReason(enum.StrEnum):
    PARENT_MISSING = "ParentMissing"
    NAMESPACE_AMBIGUOUS = "NamespaceAmbiguous"
    GUARANTEE_REDUCED = "GuaranteeReduced"
    OVER_CAPACITY = "OverCapacity"
    MODEL_MISSING = "ModelMissing"


@dataclass(frozen=True)
class PolicyWarning:
    """Something that has a meaning, but perhaps not the one intended."""

    pool: str
    reason: WarningReason
    path: FieldPath
    cause: str

    def __str__(self) -> str:
        return f"{spelt(self.path)}: {self.cause}"


class PoolPolicy:
    """Immutable, and falsy if there is no Pool. Make it with `read_policy`."""

    def __init__(self, pools: Iterable[Pool] = ()) -> None:
        self.pools: Mapping[str, Pool] = {pool.name: pool for pool in sorted(pools, key=lambda p: p.name)}
        self._all = {DEFAULT_POOL: Pool(DEFAULT_POOL), **self.pools}
        self._children: dict[str | None, list[str]] = {name: [] for name in (None, *self._all)}
        self._usable: dict[str, list[str]] = defaultdict(list)
        every = (
            each for pool in self.pools.values() for each in (pool.usual, *(f for _, f in pool.schedules))
        )
        # Of the ways in which pools spell a model, one stands for all.
        self.models = tuple({model_words(name): name for each in every for name in each.models}.values())
        for pool in self._all.values():
            self._children[pool.parent if pool.parent in self._all else None].append(pool.name)
            for namespace in pool.namespaces:
                self._usable[namespace].append(pool.name)

    def __bool__(self) -> bool:
        return bool(self.pools)

    @property
    def has_selectors(self) -> bool:
        return any(pool.namespace_selector is not None for pool in self.pools.values())

    def among(self, namespaces: Mapping[str, Mapping[str, str]]) -> "PoolPolicy":
        """For a cluster whose namespaces have these labels. No selector takes one that a pool names."""
        unnamed = {name: namespaces[name] for name in sorted(namespaces) if name not in self._usable}

        def selected(pool: Pool) -> Iterator[str]:
            if (selector := pool.namespace_selector) is not None:
                yield from (name for name, labels in unnamed.items() if selects(selector, labels))

        return PoolPolicy(
            replace(pool, namespaces=(*pool.namespaces, *selected(pool))) for pool in self.pools.values()
        )

    @property
    def is_default_unlimited(self) -> bool:
        name: str | None = DEFAULT_POOL
        while name in self._all:
            if self._all[name].usual.maximum.size < math.inf:
                return False
            name = self._all[name].parent
        return True

    def pools_for(self, namespace: str) -> list[str]:
        return self._usable.get(namespace, [DEFAULT_POOL])

    def pool_of(self, namespace: str, label: str | None) -> str:
        if not self:
            return DEFAULT_POOL
        usable = self.pools_for(namespace)
        if (chosen := label or self._unlabelled(namespace)) in usable:
            return chosen
        cure = f"set the label fairslice.io/pool to {_either(usable)}"
        if not label:
            raise InputError(f"namespace {namespace} has several pools: {cure}")
        problem = f"does not name namespace {namespace}" if label in self._all else "does not exist"
        raise InputError(f"pool {quoted(label)} {problem}: {cure}, or ask an administrator")

    def _unlabelled(self, namespace: str) -> str:
        """Empty if it has several and none stands out: a guess would charge a team for another's work."""
        usable = self.pools_for(namespace)
        evident = usable if len(usable) == 1 else (namespace, DEFAULT_POOL)
        return next((name for name in evident if name in usable), "")

    def limits(
        self, capacity_gpus: float, now: datetime, cards: Mapping[str, float] = {}
    ) -> dict[str, PoolLimits]:
        """Parents come before their children. `cards` has the cluster's GPUs by model."""
        asked, asked_by_model = self._asked_gpus(capacity_gpus, now, cards)
        granted_by_model = {model: self._granted(each) for model, each in asked_by_model.items()}
        limits: dict[str, PoolLimits] = {}
        for name, guarantee in self._granted(asked).items():
            pool = self._all[name]
            figures, parent = pool.figures(now), pool.parent if pool.parent in self._all else None
            by_model_gpus = sum(granted[name] for granted in granted_by_model.values())
            part = guarantee / by_model_gpus if by_model_gpus > guarantee + _ROUNDING_GPUS else 1
            models = {
                model: ModelLimits(
                    granted[name] * part, _of_model(figures, model).maximum.gpus(_supply_gpus(model, cards))
                )
                for model, granted in granted_by_model.items()
            }
            limits[name] = PoolLimits(
                parent,
                guarantee,
                figures.weight,
                figures.maximum.gpus(capacity_gpus),
                {model: each for model, each in models.items() if each != ModelLimits()},
                pool.idle or (limits[parent].idle if parent else None),
            )
        return limits

    def _granted(self, asked: Mapping[str, float]) -> dict[str, float]:
        """Children's guarantees shrink alike if they do not fit inside their parent's."""
        granted = {}

        def grant(parent: str | None, part: float) -> None:
            for name in self._children[parent]:
                granted[name] = guarantee = asked[name] * part
                wanted = sum(asked[child] for child in self._children[name])
                grant(name, guarantee / wanted if wanted > guarantee + _ROUNDING_GPUS else 1)

        grant(None, 1)
        return granted

    def _asked_gpus(
        self, capacity_gpus: float, now: datetime, cards: Mapping[str, float]
    ) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
        """Each pool's guarantee: in all, and for each model."""
        figures = {name: pool.figures(now) for name, pool in self._all.items()}

        def ask(name: str, model: str | None, asked: dict[str, float]) -> float:
            own, whole_gpus = figures[name], capacity_gpus
            implied = sum((ask(child, model, asked) for child in self._children[name]), 0.0)
            if model:
                own, whole_gpus = _of_model(own, model), _supply_gpus(model, cards)
            else:
                implied = max(implied, sum(each[name] for each in by_model.values()))
            stated = own.guarantee.gpus(whole_gpus) if own.guarantee else implied
            asked[name] = min(stated, own.maximum.gpus(whole_gpus))
            return asked[name]

        in_all: dict[str, float] = {}
        by_model: dict[str, dict[str, float]] = {model: {} for model in self.models}
        for model, asked in (*by_model.items(), (None, in_all)):
            for name in self._children[None]:
                ask(name, model, asked)
        return in_all, by_model

    def doubts(self) -> Iterator[PolicyWarning]:
        """Those that depend on neither the time nor the cluster's size."""
        for pool in self.pools.values():
            if pool.parent and pool.parent not in self._all:
                cause = f"there is no pool {quoted(pool.parent)}: create it, or name another"
                yield PolicyWarning(pool.name, WarningReason.PARENT_MISSING, ("spec", "parent"), cause)
            if unclear := [each for each in pool.namespaces if not self._unlabelled(each)]:
                cause = (
                    f"other pools also name {_either(unclear, 'and')}, "
                    "so pods there are refused unless they have the label fairslice.io/pool"
                )
                yield PolicyWarning(
                    pool.name, WarningReason.NAMESPACE_AMBIGUOUS, ("spec", "namespaces"), cause
                )

    def shortfalls(
        self, capacity_gpus: float, now: datetime, group: str = " GPUs", cards: Mapping[str, float] = {}
    ) -> Iterator[PolicyWarning]:
        """Guarantees that cannot be kept as they are written."""
        limits, (asked, by_model) = (
            self.limits(capacity_gpus, now, cards),
            self._asked_gpus(capacity_gpus, now, cards),
        )
        total, path = sum(asked[name] for name in self._children[None]), ("spec", "guarantee")
        for name, pool in self.pools.items():
            stated, granted = pool.figures(now).guarantee, limits[name].guarantee_gpus
            if granted < asked[name] - _ROUNDING_GPUS:
                cause = f"is cut to {granted:g}{group}, to fit with its siblings' in that of {pool.parent}"
                yield PolicyWarning(name, WarningReason.GUARANTEE_REDUCED, path, cause)
            elif stated and granted < stated.gpus(capacity_gpus) - _ROUNDING_GPUS:
                yield PolicyWarning(
                    name, WarningReason.GUARANTEE_REDUCED, path, f"is cut to its maximum, {granted:g}{group}"
                )
            if granted and total > capacity_gpus + _ROUNDING_GPUS:
                cause = f"the guarantees add up to {total:g}{group}, and there are {capacity_gpus:g}{group}"
                yield PolicyWarning(name, WarningReason.OVER_CAPACITY, path, cause)
            for spelling in pool.figures(now).models:
                model = next(each for each in self.models if model_words(each) == model_words(spelling))
                at, granted = (
                    ("spec", "models", spelling),
                    limits[name].models.get(model, ModelLimits()).guarantee_gpus,
                )
                wanted, supply = (
                    sum(by_model[model][top] for top in self._children[None]),
                    _supply_gpus(model, cards),
                )
                if granted < by_model[model][name] - _ROUNDING_GPUS:
                    cause = (
                        f"its guarantee is cut to {granted:g} GPUs, to fit in its parent's or in the pool's "
                        "whole one"
                    )
                    yield PolicyWarning(name, WarningReason.GUARANTEE_REDUCED, at, cause)
                if cards and not supply:
                    cause = f"no GPU is of this model: the cluster has {_either(sorted(cards), 'and')}"
                    yield PolicyWarning(name, WarningReason.MODEL_MISSING, at, cause)
                elif cards and granted and wanted > supply + _ROUNDING_GPUS:
                    cause = f"the guarantees add up to {wanted:g} GPUs, and there are {supply:g}"
                    yield PolicyWarning(name, WarningReason.OVER_CAPACITY, at, cause)


def _of_model(figures: Figures, model: str) -> Figures:
    return next(
        (each for name, each in figures.models.items() if model_words(name) == model_words(model)), Figures()
    )


def _supply_gpus(name: str, cards: Mapping[str, float]) -> float:
    return sum(gpus for model, gpus in cards.items() if names_model(name, model))


def read_policy(objects: Iterable[object]) -> tuple[PoolPolicy, list[PolicyError]]:
    """The policy of those Pool objects that are sound, and every mistake in the others."""
    roots = [Field(each) for each in objects]
    pools = [read_pool(root) for root in roots]
    parents: dict[str, str | None] = {}
    for root, pool in zip(roots, pools, strict=True):
        if pool.name and pool.name in parents:
            root["metadata"]["name"].refuse(f"another pool is also called {pool.name}: rename one")
        parents.setdefault(pool.name, pool.parent)
    for root, pool in zip(roots, pools, strict=True):
        if cause := _bad_ancestry(pool, parents):
            root["spec"]["parent"].refuse(cause)
    mistakes = [
        PolicyError(place, pool.name, path, cause)
        for place, (root, pool) in enumerate(zip(roots, pools, strict=True))
        for path, cause in root.mistakes
    ]
    return PoolPolicy(pool for root, pool in zip(roots, pools, strict=True) if not root.mistakes), mistakes


def _bad_ancestry(pool: Pool, parents: Mapping[str, str | None]) -> str | None:
    line, parent = [pool.name], pool.parent
    while parent and parent not in line:
        line.append(parent)
        parent = parents.get(parent)
        if len(line) > MAX_DEPTH:
            return f"nests more than {MAX_DEPTH} deep, or in a cycle of parents: shorten the chain"
    if parent == pool.name:
        return f"makes a cycle of parents, {' -> '.join([*line, parent])}: remove one of them"
    return None


def _either(names: list[str], word: str = "or") -> str:
    names = names if len(names) <= 6 else [*names[:5], f"{len(names) - 5} more"]
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if names[1:] else names[0]
