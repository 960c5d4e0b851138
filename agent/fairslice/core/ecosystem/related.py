"""The objects beside a pod from which other schedulers take its queue, its priority and its gang."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fairslice.core.requests.fields import Field, number
from fairslice.core.requests.mutable_pod import MutablePod, PriorityClass
from fairslice.core.requests.request import GANG, PREFIX
from fairslice.core.requests.selectors import Json, is_label_value


class Reference(NamedTuple):
    api_version: str
    kind: str
    name: str


@dataclass(frozen=True)
class Related:
    owners: Sequence[Json] = ()  # the top one first. One that may not be read has only its kind and name.
    pod_group: Json | None = None
    classes: Mapping[str, PriorityClass] | None = None  # None: there is no cluster to ask
    unread: Sequence[Reference] = ()  # the owners that may not be read


def labels_of(item: Json) -> Mapping[str, str]:
    return {key: str(each.value) for key, each in Field(item)["metadata"]["labels"].entries().items()}


def annotations_of(item: Json) -> Mapping[str, str]:
    return {key: str(each.value) for key, each in Field(item)["metadata"]["annotations"].entries().items()}


def group_and_kind(item: Json) -> tuple[str, str]:
    return str(item.get("apiVersion")).rpartition("/")[0], str(item.get("kind"))


def count(field: Field, default: int = 0) -> int:
    """The object's own controller has judged it, so what is not a count is as if it were absent."""
    return int(number(field.value)) if 0 <= number(field.value) < 2**31 else default


def join_gang(draft: MutablePod, name: str, size: int) -> None:
    """An object's name may be longer than a label."""
    if not is_label_value(name):
        name = "gang-" + hashlib.sha256(name.encode()).hexdigest()[:20]
    if GANG not in draft.labels:
        draft.labels[GANG] = name
        draft.annotations.setdefault(PREFIX + "gang-size", str(max(size, 1)))
