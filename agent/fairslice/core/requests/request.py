"""What a container asks for: the parser of pods' annotations and of `fairslice run`'s flags."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fractions import Fraction

from fairslice.core.errors import InputError, quoted
from fairslice.core.shares import Share

PREFIX = "fairslice.io/"
RESOURCE = PREFIX + "slices"
MEMORY_RESOURCE = PREFIX + "gpu-memory"  # the webhook turns it into slices
TICKET = PREFIX + "ticket"  # beneath KAI: it brings the interposer, and no GPU
POOL, GANG = PREFIX + "pool", PREFIX + "gang"  # labels; the first is also the scheduling gate
GPU_POD = PREFIX + "gpu-pod"  # a label, by which stand-ins keep off the nodes that have such pods
# A label: its fraction is of one size of card, so that a quota can count it.
EXACT = PREFIX + "exact-fraction"
PREEMPTIBLE = PREFIX + "preemptible"  # a label, which overrides what its priority says
SERVED_BY = PREFIX + "served-by"  # a label on a pod that NVIDIA's plugin could serve: nvidia or fairslice
LABELS = (POOL, GANG, GPU_POD, EXACT, PREEMPTIBLE, SERVED_BY)
SCHEDULER = "fairslice"
# The scheduler's profile for a pod all of whose ResourceClaims the controller allocates.
CLAIMS_SCHEDULER = "fairslice-claims"
OUR_SCHEDULERS = (SCHEDULER, CLAIMS_SCHEDULER)
DRIVER = "gpu.fairslice.io"  # of DRA, and the name of its DeviceClass
API = PREFIX + "api"  # a label on a node that uses DRA, or once did
CLAIMS = PREFIX + "claims"  # an annotation: by container, the slices that its ResourceClaim comes to

MAX_GPUS_PER_CONTAINER = 16  # MAX_GPUS in the interposer's protocol.h

# Below this, a single 10 ms turn would have to be repaid for more than ten seconds.
LOWEST_LIMIT = 0.001

_TIME_KEYS = ("time-share", "time-limit", "latency-sensitive")
# These decide where a pod goes. They are valid, and have had their effect by the time a node sees them.
_PLACEMENT_KEYS = ("fraction", "gpus", "gpu-model", "nvlink")
_MEMORY_KEYS = ("gpu-memory-resize", "gpu-memory-limit", "gpu-memory-shown")  # memory.py reads these
_CONTAINER_KEYS = _TIME_KEYS + _PLACEMENT_KEYS + _MEMORY_KEYS
# These are about a pod as a whole. The controller writes all but the first three.
POD_WIDE_KEYS = (
    *("gang-size", "progress", "checkpoint-time"),
    *("plan", "promise", "retried-at", "profile", "claims", "granted"),
)
_POD_KEYS = (*_CONTAINER_KEYS, "containers", *POD_WIDE_KEYS)
_BELONGS_IN = dict.fromkeys(("slices", "gpu-memory"), "limits") | dict.fromkeys(
    ("pool", "gang", "preemptible"), "labels"
)

_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-?[0-9]+)?")


@dataclass(frozen=True)
class TimeRequest:
    time_share: float | None = None  # None: the container's part of the GPU's memory
    time_limit: float = 1.0
    latency_sensitive: bool = False

    def share(self, default: float, at_most: float) -> Share:
        wanted = default if self.time_share is None else self.time_share
        return Share.of_time(min(wanted, at_most), self.time_limit, self.latency_sensitive)


@dataclass(frozen=True)
class PlaceRequest:
    fraction: Fraction | None = None  # exact, so that 0.29 of 100 slices is 29
    gpus: int | None = None
    models: tuple[str, ...] = ()
    needs_nvlink: bool = False

    def accepts(self, model: str) -> bool:
        """A name matches if the model has all its words, so that A10 is no A100. `!NAME` rules one out."""
        matches = {name: names_model(name, model) for name in self.models}
        wanted = [matched for name, matched in matches.items() if not name.startswith("!")]
        barred = [matched for name, matched in matches.items() if name.startswith("!")]
        return (not wanted or any(wanted)) and not any(barred)


def names_model(name: str, model: str) -> bool:
    return model_words(name) <= model_words(model)


def model_words(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z0-9]+", name.lower()))


def parse_place(values: Mapping[str, str]) -> PlaceRequest:
    fraction = parse_ratio(values, PREFIX, "fraction", LOWEST_LIMIT)
    models = tuple(filter(None, map(str.strip, re.split("[,|]", values.get("gpu-model", "")))))
    if "gpu-model" in values and not (0 < len(models) <= 64 and all(map(model_words, models))):
        raise InputError(f'{PREFIX}gpu-model is {quoted(values["gpu-model"])}: write it like "A100, H100"')
    gpus = parse_count(values, PREFIX, "gpus", MAX_GPUS_PER_CONTAINER)
    if (nvlink := values.get("nvlink", "preferred").strip().lower()) not in ("preferred", "required"):
        raise InputError(f"{PREFIX}nvlink is {quoted(values['nvlink'])}: write required or preferred")
    return PlaceRequest(
        None if fraction is None else Fraction(str(fraction)), gpus, models, nvlink == "required"
    )


def parse_settings(values: Mapping[str, str], prefix: str) -> TimeRequest:
    """Read the time keys. `prefix` is what the user wrote before each key, for messages."""
    share = parse_ratio(values, prefix, "time-share", lowest=0)
    limit = parse_ratio(values, prefix, "time-limit", lowest=LOWEST_LIMIT)
    if share is not None and limit is not None and share > limit:
        raise InputError(
            f"{prefix}time-share ({share:g}) is above {prefix}time-limit ({limit:g}): "
            "lower the share or raise the limit"
        )
    latency = values.get("latency-sensitive", "false").strip().lower()
    if latency not in ("true", "false"):
        raise InputError(f'{prefix}latency-sensitive is {quoted(latency)}: write "true" or "false"')
    return TimeRequest(share, 1.0 if limit is None else limit, latency == "true")


def parse_preemptible(labels: Mapping[str, str]) -> bool | None:
    if (text := labels.get(PREEMPTIBLE)) is None:
        return None
    if text.lower() not in ("true", "false"):
        raise InputError(f'{PREEMPTIBLE} is {quoted(text)}: write "true" or "false"')
    return text.lower() == "true"


def parse_annotations(
    annotations: Mapping[str, str], container: str, container_names: Collection[str]
) -> TimeRequest:
    return parse_settings(container_values(annotations, container, container_names), PREFIX)


def container_values(
    annotations: Mapping[str, str], container: str, container_names: Collection[str], is_first: bool = True
) -> dict[str, str]:
    """The settings of one container: the pod's, overridden by its own entry in `containers`."""
    values = {key.removeprefix(PREFIX): text for key, text in annotations.items() if key.startswith(PREFIX)}
    for key in values.keys() & _BELONGS_IN:
        raise InputError(f"{PREFIX}{key} is among the annotations: move it to the {_BELONGS_IN[key]}")
    if not is_first:
        values.pop("fraction", None)
    refuse_unknown(values, _POD_KEYS, f"annotation under {PREFIX}")
    if "containers" in values:
        values |= _own_values(values["containers"], container, container_names)
    return values


def stated_limit(annotations: Mapping[str, str]) -> float:
    """The pod's `time-limit` if that much can be read, whatever is wrong with its other annotations."""
    try:
        return parse_ratio(annotations, "", PREFIX + "time-limit", LOWEST_LIMIT) or 1
    except InputError:
        return 1


def _own_values(text: str, container: str, container_names: Collection[str]) -> dict[str, str]:
    where, example = f"{PREFIX}containers", 'write it like {"main": {"time-share": "0.3"}}'
    try:
        entries = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where} is not JSON ({error}): {example}") from None
    if not isinstance(entries, dict) or not all(isinstance(entry, dict) for entry in entries.values()):
        raise InputError(f"{where} is not a map from container names to settings: {example}")
    refuse_unknown(entries, container_names, f"container in {where}")
    own = {
        key.removeprefix(PREFIX): value if isinstance(value, str) else json.dumps(value)
        for key, value in entries.get(container, {}).items()
    }
    refuse_unknown(own, _CONTAINER_KEYS, f"key in {where}")
    return own


def refuse_unknown(names: Collection[str], known: Collection[str], kind: str) -> None:
    # Ignoring a misspelt `time-limit` would mean no limit at all.
    for name in names:
        if name not in known:
            raise InputError(f"unknown {kind}: {quoted(name)}; {suggest(name, known)}")


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name[:100], list(known), n=1)
    return f"did you mean {quoted(close[0])}?" if close else f"use one of {', '.join(known)}"


def parse_count(values: Mapping[str, str], prefix: str, key: str, highest: int) -> int | None:
    if key not in values:
        return None
    text = values[key].strip()
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= highest:
        raise InputError(f"{prefix}{key} is {quoted(text)}: write a whole number from 1 to {highest}")
    return int(text)


def parse_ratio(values: Mapping[str, str], prefix: str, key: str, lowest: float) -> float | None:
    if key not in values:
        return None
    text = values[key].strip()
    if not _NUMBER.fullmatch(text) or not lowest <= float(text) <= 1:
        raise InputError(f"{prefix}{key} is {quoted(text)}: write a number from {lowest:g} to 1, like 0.25")
    return float(text)
