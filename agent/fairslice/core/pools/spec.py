"""One Pool object, read and checked by itself."""

import math
import re
from dataclasses import dataclass
from datetime import datetime

from fairslice.core.errors import InputError
from fairslice.core.pools.schedules import SPAN_KEYS, Span, read_span
from fairslice.core.requests import selectors
from fairslice.core.requests.fields import Field, number, shown

API_VERSION = "fairslice.io/v1alpha1"
MAX_POOL_GPUS = 1_000_000
LOWEST_WEIGHT, HIGHEST_WEIGHT = 0.001, 1_000_000
MAX_NAMESPACES, MAX_SCHEDULES = 5000, 50

_FIGURES = ("guarantee", "weight", "maximum")
# A pool's name is also a label's value, and so is shorter than other objects' may be.
_POOL_NAME = re.compile(r"(?=.{1,63}$)[a-z0-9]+((-+|\.)[a-z0-9]+)*")
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass(frozen=True)
class Amount:
    """Of GPUs. A percentage is always of the whole cluster, so it does not change with a pool's parent."""

    size: float
    is_percent: bool = False

    def gpus(self, capacity_gpus: float) -> float:
        return self.size * capacity_gpus / 100 if self.is_percent else self.size

    def __str__(self) -> str:
        return "none" if self.size == math.inf else f"{self.size:.10g}{'%' * self.is_percent}"


@dataclass(frozen=True)
class Figures:
    guarantee: Amount | None = None  # None: the sum of its children's
    weight: float = 1.0
    maximum: Amount = Amount(math.inf)


@dataclass(frozen=True)
class Pool:
    name: str
    parent: str | None = None
    namespaces: tuple[str, ...] = ()
    usual: Figures = Figures()
    schedules: tuple[tuple[Span, Figures], ...] = ()
    namespace_selector: selectors.Json | None = None

    def figures(self, now: datetime) -> Figures:
        return next((figures for span, figures in self.schedules if span.holds(now)), self.usual)


def read_pool(root: Field) -> Pool:
    """Mistakes go to `root.mistakes`. The result then holds what could be read, perhaps with no name."""
    root.entries(("apiVersion", "kind", "metadata", "spec", "status"))
    for key, wanted in (("apiVersion", API_VERSION), ("kind", "Pool")):
        if (value := root[key].read(shown, if_missing=f"write {wanted}")) and root[key].value != wanted:
            root[key].refuse(f"{value} is not known: write {wanted}")
    name = root["metadata"]["name"].read(pool_name, if_missing="give the pool a name")
    for key, misplaced in root["metadata"].entries().items():
        if key in (*_FIGURES, "namespaces", "namespaceSelector", "parent", "schedules", "spec"):
            misplaced.refuse("does not belong under metadata: check the indentation")

    spec = root["spec"]
    selectors.check(spec["namespaceSelector"])
    spec.entries(("namespaces", "namespaceSelector", *_FIGURES, "parent", "schedules"))
    namespaces = [each.read(namespace_name) for each in spec["namespaces"].items("[vision]", MAX_NAMESPACES)]
    parent = None if spec["parent"].value == "" else spec["parent"].read(pool_name)
    usual, scheduled = _figures(spec, Figures()), []
    for schedule in spec["schedules"].items("[{hours: 9-18, timeZone: UTC, weight: 2}]", MAX_SCHEDULES):
        schedule.entries((*SPAN_KEYS, *_FIGURES))
        if isinstance(schedule.value, dict):
            if not any(schedule[key].given for key in _FIGURES):
                schedule.refuse("changes nothing: give it a guarantee, a weight or a maximum")
            span, figures = read_span(schedule), _figures(schedule, usual)
            scheduled += [(span, figures)] if span else []
    named, selector = tuple(dict.fromkeys(filter(None, namespaces))), spec["namespaceSelector"].value
    return Pool(
        name or "", parent, named, usual, tuple(scheduled), selector if isinstance(selector, dict) else None
    )


def _figures(section: Field, otherwise: Figures) -> Figures:
    guarantee, maximum = section["guarantee"].read(_guarantee), section["maximum"].read(_maximum)
    weight = section["weight"].read(_weight) or otherwise.weight
    least, most = guarantee or otherwise.guarantee, maximum or otherwise.maximum
    # Which of a percentage and a number is larger depends on the cluster, unless one of them is 0.
    if least and most.size < least.size and (least.is_percent == most.is_percent or not most.size):
        if maximum:
            section["maximum"].refuse(f"{most} is below the guarantee, {least}: raise it, or lower that")
        elif guarantee:
            section["guarantee"].refuse(f"{least} is above the maximum, {most}: lower it, or raise that")
    return Figures(least, weight, most)


def _guarantee(value: object) -> Amount:
    return _amount(value, "100% for all")


def _maximum(value: object) -> Amount:
    return Amount(math.inf) if number(value) == -1 else _amount(value, "-1 for none")


def _amount(value: object, hint: str) -> Amount:
    is_percent = isinstance(value, str) and value.rstrip().endswith("%")
    size = number(str(value).rstrip()[:-1] if is_percent else value)
    if not 0 <= size <= (100 if is_percent else MAX_POOL_GPUS):
        raise InputError(
            f"{shown(value)} is not a number of GPUs or a part of the cluster: "
            f"write it like 30, 0.5 or 30%, or {hint}"
        )
    return Amount(abs(size), is_percent)


def _weight(value: object) -> float:
    if not LOWEST_WEIGHT <= number(value) <= HIGHEST_WEIGHT:
        cure = "to stop a pool borrowing, give it a maximum" if number(value) == 0 else "write it like 2"
        raise InputError(f"{shown(value)} is not a number from {LOWEST_WEIGHT} to {HIGHEST_WEIGHT}: {cure}")
    return number(value)


def pool_name(value: object) -> str:
    return _name(value, _POOL_NAME, "a pool")


def namespace_name(value: object) -> str:
    return _name(value, _NAMESPACE, "a namespace")


def _name(value: object, pattern: re.Pattern[str], kind: str) -> str:
    if isinstance(value, int | float):
        raise InputError(f"YAML reads this as {shown(value)}, which is not text: put the name in quotes")
    if not isinstance(value, str) or not pattern.fullmatch(value):
        raise InputError(
            f"{shown(value)} cannot name {kind}: use up to 63 lower-case letters, digits and inner dashes"
        )
    return value
