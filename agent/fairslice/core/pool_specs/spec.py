"""One Pool object, read and checked by itself."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from fairslice.core.errors import InputError
from fairslice.core.pool_specs.schedules import SPAN_KEYS, Span, read_span
from fairslice.core.pools.model import IdleRule
from fairslice.core.requests import selectors
from fairslice.core.requests.fields import Field, number, shown
from fairslice.core.requests.request import model_words, names_model
from fairslice.core.units import SECOND, parse_duration_s

API_VERSION = "fairslice.io/v1alpha1"
MAX_POOL_GPUS = 1_000_000
LOWEST_WEIGHT, HIGHEST_WEIGHT = 0.001, 1_000_000
MAX_NAMESPACES, MAX_SCHEDULES, MAX_MODELS = 5000, 50, 32
LONGEST_IDLE_S, USUAL_IDLE_WARNING_S = 365 * 86_400, 600

_FIGURES = ("guarantee", "weight", "maximum", "models")
_OTHER_KEYS = ("namespaces", "namespaceSelector", "parent", "schedules", "idle")
# A pool's name is also a label's value, and so is shorter than other objects' may be.
_POOL_NAME = re.compile(r"(?=.{1,63}$)[a-z0-9]+((-+|\.)[a-z0-9]+)*")
_NAMESPACE = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


@dataclass(frozen=True)
class Amount:
    """Of GPUs. A percentage is of the cluster's GPUs, or of those of one model, and never of a parent's."""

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
    models: Mapping[str, "Figures"] = field(default_factory=dict)  # each has only a guarantee and a maximum


@dataclass(frozen=True)
class Pool:
    name: str
    parent: str | None = None
    namespaces: tuple[str, ...] = ()
    usual: Figures = Figures()
    schedules: tuple[tuple[Span, Figures], ...] = ()
    namespace_selector: selectors.Json | None = None
    idle: IdleRule | None = None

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
        if key in (*_FIGURES, *_OTHER_KEYS, "spec"):
            misplaced.refuse("does not belong under metadata: check the indentation")

    spec = root["spec"]
    selectors.check(spec["namespaceSelector"])
    spec.entries((*_FIGURES, *_OTHER_KEYS))
    namespaces = [each.read(namespace_name) for each in spec["namespaces"].items("[vision]", MAX_NAMESPACES)]
    parent = None if spec["parent"].value == "" else spec["parent"].read(pool_name)
    usual, scheduled = _figures_with_models(spec, Figures()), []
    for schedule in spec["schedules"].items("[{hours: 9-18, timeZone: UTC, weight: 2}]", MAX_SCHEDULES):
        schedule.entries((*SPAN_KEYS, *_FIGURES))
        if isinstance(schedule.value, dict):
            if not any(schedule[key].given for key in _FIGURES):
                schedule.refuse("changes nothing: give it a guarantee, a weight or a maximum")
            span, figures = read_span(schedule), _figures_with_models(schedule, usual)
            scheduled += [(span, figures)] if span else []
    named, selector = tuple(dict.fromkeys(filter(None, namespaces))), spec["namespaceSelector"].value
    selector = selector if isinstance(selector, dict) else None
    return Pool(name or "", parent, named, usual, tuple(scheduled), selector, _idle_rule(spec["idle"]))


def _figures_with_models(section: Field, otherwise: Figures) -> Figures:
    figures, models = _figures(section, otherwise), dict(otherwise.models)
    stated = section["models"].entries()
    if len(stated) > MAX_MODELS:
        section["models"].refuse(f"has {len(stated)} entries: keep to {MAX_MODELS}")
        return figures
    for key, entry in stated.items():
        entry.entries(("guarantee", "maximum"))
        name = next(
            (each for each in otherwise.models if model_words(each) == model_words(str(key))), str(key)
        )
        rivals = [
            each for each in models if each != name and (names_model(each, name) or names_model(name, each))
        ]
        if not model_words(name) or len(name) > 63 or re.search("[!,|]", name):
            entry.refuse("cannot name a model: write one, like H100 or A100 80GB, in up to 63 characters")
        elif rivals:
            entry.refuse(f"names cards that {shown(rivals[0])} names too: keep one, or tell them apart")
        elif not entry.given or entry.value == {}:
            entry.refuse("changes nothing: give it a guarantee or a maximum")
        else:
            models[name] = _figures(entry, models.get(name, Figures()))
    gpus = sum(
        each.guarantee.size for each in models.values() if each.guarantee and not each.guarantee.is_percent
    )
    for key, whole in ("guarantee", figures.guarantee), ("maximum", figures.maximum):
        if whole and not whole.is_percent and whole.size < gpus - 1e-9 and (stated or section[key].given):
            section[key if section[key].given else "models"].refuse(
                f"the {key}, {whole}, is below the {gpus:g} that its models are guaranteed, which are a "
                "part of it: raise it, or leave it out"
            )
    return replace(figures, models=models)


def _idle_rule(section: Field) -> IdleRule | None:
    section.entries(("after", "action", "warning"))
    if not isinstance(section.value, dict):
        return None
    after_s = section["after"].read(_idle_time_s, if_missing="say how long a pod may be idle, like 30m")
    warning_s, evicts = section["warning"].read(_idle_time_s), section["action"].read(_evicts)
    if section["warning"].given and (evicts is False or not section["action"].given):
        section["warning"].refuse("is only for the action Evict: add that, or remove this")
    return IdleRule((after_s or 0) * SECOND, (warning_s or USUAL_IDLE_WARNING_S) * SECOND if evicts else None)


def _idle_time_s(value: object) -> int:
    # A node reports idleness once a minute.
    if not 60 <= (time_s := parse_duration_s(value)) <= LONGEST_IDLE_S:
        raise InputError(f"{shown(value)} is not from a minute to a year: write it like 30m")
    return time_s


def _evicts(value: object) -> bool:
    if str(value).lower() not in ("preemptfirst", "evict"):
        raise InputError(f"{shown(value)} is not an action: write PreemptFirst or Evict")
    return str(value).lower() == "evict"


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
