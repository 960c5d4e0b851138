"""An HKube algorithm, as the part of a pod that asks fairslice for the same."""

import json
import math
from typing import Any

from fairslice.core.ecosystem import hkube_pods
from fairslice.core.errors import InputError
from fairslice.core.pool_specs.spec import pool_name
from fairslice.core.requests.fields import Field, number, shown
from fairslice.core.requests.request import LOWEST_LIMIT, MAX_GPUS_PER_CONTAINER, MEMORY_RESOURCE, PREFIX
from fairslice.core.requests.selectors import is_label_value
from fairslice.core.units import MIB, parse_bytes


def is_algorithm(root: Field) -> bool:
    """As HKube stores it, or as `hkubectl` reads it. An OSMO pool has a map under `resources.gpu`."""
    has_count = _count(root).given and not isinstance(_count(root).value, dict)
    return any(root[key].given for key in ("kaiObject", "algorithmImage")) or (
        root["name"].given and (has_count or root["image"].given or root["code"].given)
    )


def _count(root: Field) -> Field:
    return root["gpu"] if root["gpu"].given else root["resources"]["gpu"]


def convert(root: Field) -> dict[str, Any] | None:
    """With both `memory` and `fraction`, as in HKube's documentation, the fraction is one of time."""
    kai, labels = root["kaiObject"], {}
    if name := root["name"].read(_label):
        labels["algorithm-name"] = name  # as on HKube's pods
    # HKube's dashboard adds `allocationType`, which only repeats which of the other two is there.
    kai.entries(("queue", "memory", "fraction", "allocationType"))
    if isinstance(kai.value, dict):
        queue = kai["queue"].read(pool_name, if_missing="name the queue, which becomes the pool")
        labels[PREFIX + "pool"] = queue or ""
    memory_bytes, fraction = kai["memory"].read(_memory_bytes), kai["fraction"].read(_fraction)
    gpus = _count(root).read(_gpus) or 0
    if 0 < gpus < 1 and fraction:
        _count(root).warn(f"{gpus:g} is not carried over: kaiObject.fraction takes its place")
    elif 0 < gpus < 1:
        fraction = gpus
    if not (memory_bytes or fraction or gpus):
        root.warn(f"{shown(name) if name else 'this algorithm'} asks for no GPU, and is skipped")
        return None

    settings, container = dict[str, str](), dict[str, Any](name=hkube_pods.CONTAINER)
    if memory_bytes:
        container["resources"] = {"limits": {MEMORY_RESOURCE: f"{math.ceil(memory_bytes / MIB)}Mi"}}
        settings |= {"time-share": f"{fraction:g}"} if fraction else {}
    else:
        settings["fraction"] = f"{fraction or 1:g}"
    if gpus > 1:
        settings["gpus"] = f"{gpus:g}"
    annotations = {PREFIX + key: value for key, value in settings.items()}
    if not memory_bytes:
        # On the pod, a fraction would go to the first container, which is HKube's own `worker`.
        annotations = {PREFIX + "containers": json.dumps({hkube_pods.CONTAINER: settings})}
    return {"metadata": {"labels": labels, "annotations": annotations}, "spec": {"containers": [container]}}


def _label(value: object) -> str:
    if not is_label_value(str(value)):
        raise InputError(f"{shown(value)} cannot be a label: use up to 63 letters, digits and inner dashes")
    return str(value)


def _memory_bytes(value: object) -> int | None:
    return None if value == "" else parse_bytes(str(value))


def _fraction(value: object) -> float:
    if not LOWEST_LIMIT <= number(value) <= 1:
        raise InputError(f"{shown(value)} is not a part of a GPU: write a number from {LOWEST_LIMIT} to 1")
    return number(value)


def _gpus(value: object) -> float:
    gpus = number(value)
    if not (LOWEST_LIMIT <= gpus < 1 or (0 <= gpus <= MAX_GPUS_PER_CONTAINER and gpus.is_integer())):
        raise InputError(
            f"{shown(value)} is not a part of one GPU, or a whole number up to {MAX_GPUS_PER_CONTAINER}"
        )
    return gpus
