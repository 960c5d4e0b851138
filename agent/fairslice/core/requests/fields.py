"""Reading parsed YAML or JSON so that every mistake is found, and each knows its place."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import TypeVar

from fairslice.core.errors import InputError, quoted
from fairslice.core.requests.request import suggest

T = TypeVar("T")
FieldPath = tuple[str | int, ...]

_MOST_UNKNOWN_KEYS = 20  # to report from one map
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_PLAIN_KEY = re.compile(r"[\w./-]{1,80}")


@dataclass(frozen=True)
class Field:
    """A value and the way to it. A key with nothing after it is absent, as it is to Kubernetes."""

    value: object
    path: FieldPath = ()
    # Every field of an object shares these two.
    mistakes: list[tuple[FieldPath, str]] = field(default_factory=list)
    warnings: list[tuple[FieldPath, str]] = field(default_factory=list)

    def __getitem__(self, key: str) -> "Field":
        value = self.value.get(key) if isinstance(self.value, dict) else None
        return replace(self, value=value, path=(*self.path, key))

    @property
    def given(self) -> bool:
        return self.value is not None

    def refuse(self, cause: str) -> None:
        self.mistakes.append((self.path, cause))

    def warn(self, cause: str) -> None:
        self.warnings.append((self.path, cause))

    def read(self, parse: Callable[[object], T], if_missing: str | None = None) -> T | None:
        """None if it is absent or `parse` raises InputError. `if_missing` is the cure, if it is required."""
        try:
            if self.given:
                return parse(self.value)
            if if_missing:
                self.refuse(f"missing: {if_missing}")
        except InputError as error:
            self.refuse(str(error))
        return None

    def entries(self, known: Collection[str] | None = None) -> dict[str, "Field"]:
        if not isinstance(self.value, dict):
            if self.given:
                self.refuse(f"{shown(self.value)} is not a map: write keys with values")
            return {}
        if known is not None:
            for key in [key for key in self.value if key not in known][:_MOST_UNKNOWN_KEYS]:
                self[key].refuse(f"unknown key; {suggest(key, known)}")
        return {key: self[key] for key in self.value}

    def items(self, example: str, most: int) -> list["Field"]:
        if not isinstance(self.value, list):
            if self.given:
                self.refuse(f"{shown(self.value)} is not a list: write it like {example}")
            return []
        if len(self.value) > most:
            self.refuse(f"has {len(self.value)} entries: keep to {most}")
            return []
        items = [replace(self, value=each, path=(*self.path, place)) for place, each in enumerate(self.value)]
        for item in items:
            if not item.given:
                item.refuse("is empty: fill it in or remove it")
        return [item for item in items if item.given]


def spelt(path: FieldPath) -> str:
    """Like `spec.schedules[0].hours`."""
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step if _PLAIN_KEY.fullmatch(step) else quoted(step)}"
        for step in path
    )
    return "".join(steps).removeprefix(".")


def shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "a map" if isinstance(value, dict) else "a list"
    return quoted(str(value).lower() if isinstance(value, bool) else value)


def number(value: object) -> float:
    """In quotes or not. Anything else is NaN, which lies in no range."""
    text = str(value).strip() if type(value) in (int, float, str) else ""
    return float(text) if _NUMBER.fullmatch(text) else math.nan
