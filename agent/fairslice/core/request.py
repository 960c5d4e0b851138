"""What a container asks for: the one parser of pods' annotations and of `fairslice run`'s flags."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fairslice.core.errors import InputError, quoted
from fairslice.core.shares import Share

PREFIX = "fairslice.io/"
RESOURCE = PREFIX + "slices"

# Below this, a single 10 ms turn would have to be repaid for more than ten seconds.
LOWEST_LIMIT = 0.001

_TIME_KEYS = ("time-share", "time-limit", "latency-sensitive")
# These decide where a pod goes. They are valid, and have had their effect by the time a node sees them.
_PLACEMENT_KEYS = ("fraction", "gpus", "gpu-model")
_CONTAINER_KEYS = _TIME_KEYS + _PLACEMENT_KEYS
_POD_KEYS = (*_CONTAINER_KEYS, "containers", "gang-size", "plan")

_NUMBER = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE]-?[0-9]+)?")


@dataclass(frozen=True)
class TimeRequest:
    time_share: float | None = None  # None: the container's part of the GPU's memory
    time_limit: float = 1.0
    latency_sensitive: bool = False

    def share(self, default: float, at_most: float) -> Share:
        wanted = default if self.time_share is None else self.time_share
        return Share.of_time(min(wanted, at_most), self.time_limit, self.latency_sensitive)


def parse_settings(values: Mapping[str, str], prefix: str) -> TimeRequest:
    """Read the time keys. `prefix` is what the user wrote before each key, for messages."""
    share = _ratio(values, prefix, "time-share", lowest=0)
    limit = _ratio(values, prefix, "time-limit", lowest=LOWEST_LIMIT)
    if share is not None and limit is not None and share > limit:
        raise InputError(
            f"{prefix}time-share ({share:g}) is above {prefix}time-limit ({limit:g}): "
            "lower the share or raise the limit"
        )
    latency = values.get("latency-sensitive", "false").strip().lower()
    if latency not in ("true", "false"):
        raise InputError(f'{prefix}latency-sensitive is {quoted(latency)}: write "true" or "false"')
    return TimeRequest(share, 1.0 if limit is None else limit, latency == "true")


def parse_annotations(
    annotations: Mapping[str, str], container: str, container_names: Collection[str]
) -> TimeRequest:
    """The settings of one container: the pod's, overridden by its own entry in `containers`."""
    values = {key.removeprefix(PREFIX): text for key, text in annotations.items() if key.startswith(PREFIX)}
    _refuse_unknown(values, _POD_KEYS, f"annotation under {PREFIX}")
    if "containers" in values:
        values |= _own_values(values["containers"], container, container_names)
    return parse_settings(values, PREFIX)


def stated_limit(annotations: Mapping[str, str]) -> float:
    """The pod's `time-limit` if that much can be read, whatever is wrong with its other annotations."""
    try:
        return _ratio(annotations, "", PREFIX + "time-limit", LOWEST_LIMIT) or 1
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
    _refuse_unknown(entries, container_names, f"container in {where}")
    own = {
        key.removeprefix(PREFIX): value if isinstance(value, str) else json.dumps(value)
        for key, value in entries.get(container, {}).items()
    }
    _refuse_unknown(own, _CONTAINER_KEYS, f"key in {where}")
    return own


def _refuse_unknown(names: Collection[str], known: Collection[str], kind: str) -> None:
    # Ignoring a misspelt `time-limit` would mean no limit at all.
    for name in names:
        if name not in known:
            raise InputError(f"unknown {kind}: {quoted(name)}; {suggest(name, known)}")


def suggest(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name[:100], list(known), n=1)
    return f"did you mean {quoted(close[0])}?" if close else f"use one of {', '.join(known)}"


def _ratio(values: Mapping[str, str], prefix: str, key: str, lowest: float) -> float | None:
    if key not in values:
        return None
    text = values[key].strip()
    if not _NUMBER.fullmatch(text) or not lowest <= float(text) <= 1:
        raise InputError(f"{prefix}{key} is {quoted(text)}: write a number from {lowest:g} to 1, like 0.25")
    return float(text)
