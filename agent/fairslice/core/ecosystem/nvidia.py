"""Requests for NVIDIA's device plugin, and selectors on the labels of its GPU Feature Discovery."""

import re
from collections.abc import Collection

from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import GpuType
from fairslice.core.requests.mutable_pod import NVIDIA_GPU, MutablePod
from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER, MEMORY_RESOURCE, PREFIX, RESOURCE
from fairslice.core.units import parse_quantity

PRODUCT = "nvidia.com/gpu.product"
QUOTA_KEY = f"requests.{NVIDIA_GPU}"
QUOTA_LAPSES = "does not count pods that fairslice serves: give the namespace a Pool with a maximum"
_MIG = "nvidia.com/mig-"
_PART = f"ask for the part that it needs, with {MEMORY_RESOURCE} or {PREFIX}fraction"


def is_resource(key: str) -> bool:
    """Not all under nvidia.com are: its network cards are there too."""
    return key == NVIDIA_GPU or key.startswith((NVIDIA_GPU + ".", _MIG))


def requested(draft: MutablePod, container: str) -> dict[str, int]:
    counts = {}
    for key, text in draft.limits[container].items():
        if not is_resource(key):
            continue
        if (number := parse_quantity(text)) % 1 or number < 0:
            raise InputError(f"{key} is {quoted(text)}: write a whole number, or {_PART}")
        if number:
            counts[key] = int(number)
    return counts


def product_label(model: str) -> str:
    return "-".join(re.sub(r"[^-\w. ]", "", model).split())


def translate(draft: MutablePod, cards: Collection[GpuType], node_labels: Collection[str] | None) -> None:
    """`node_labels` has the keys that fairslice's nodes have, and is None if there are no such nodes."""
    asking = {name: counts for name in draft.limits if (counts := requested(draft, name))}
    if not asking and not any(map(draft.asks, draft.limits)):
        return
    models = _take_products(draft, node_labels or ())
    for name, counts in asking.items():
        if (draft.asks(name) and not draft.exists) or len(counts) > 1:
            raise InputError(
                f"container {name} asks for a GPU in two ways, such as {min(counts)}: remove one"
            )
        ((key, count),) = counts.items()
        del draft.limits[name][key]
        if key.endswith(".shared"):
            raise InputError(f"{key} is a replica of a GPU, which has no size: {_PART}")
        if key.startswith(_MIG):
            _take_instance(draft, name, key.removeprefix(_MIG), count, cards)
        elif key != NVIDIA_GPU:
            raise InputError(f"{key} is not known: ask for {NVIDIA_GPU}, and set {PREFIX}gpu-model")
        elif len(models) == 1 and "-MIG-" in models[0] and not models[0].startswith("!"):
            _take_instance(draft, name, models[0].partition("-MIG-")[2], count, cards)
        else:
            draft.set_default(name, "fraction", "1")
            set_gpus(draft, name, count)
    for name in filter(draft.asks, draft.limits) if models else ():
        _set_models(draft, name, models)
    if node_labels is not None:
        _refuse_absent_labels(draft, node_labels)


def set_gpus(draft: MutablePod, name: str, count: int) -> None:
    if count > MAX_GPUS_PER_CONTAINER:
        raise InputError(f"container {name} asks for {count} GPUs: {MAX_GPUS_PER_CONTAINER} is the most")
    differs = draft.values(name).get("gpus", str(count)).strip() != str(count)
    if draft.exists and draft.values(name).get("gpus", "1").strip() != str(count):
        draft.warnings.append(f"the GPUs of container {name} stay as they were: create the pod again")
    elif differs:
        raise InputError(f"{NVIDIA_GPU} of container {name} differs from its {PREFIX}gpus: remove one")
    elif count > 1:
        draft.set_default(name, "gpus", str(count))


def _take_instance(
    draft: MutablePod, name: str, profile: str, count: int, cards: Collection[GpuType]
) -> None:
    sizes = [
        card.slices
        for card in cards
        if product_label(card.model.replace("+", ".")).endswith(f"MIG-{profile}")
    ]
    if count > 1:
        raise InputError(f"container {name} asks for {count} MIG instances: ask for one, or for whole GPUs")
    if not sizes:
        raise InputError(
            f"no node of fairslice's is known to have a MIG instance {quoted(profile)}: create one, or ask "
            f"for its size with {MEMORY_RESOURCE}"
        )
    draft.limits[name].setdefault(RESOURCE, str(min(sizes)))
    draft.set_default(name, "gpu-model", f"MIG {profile}")


def _set_models(draft: MutablePod, name: str, models: list[str]) -> None:
    if not draft.exists and draft.values(name).get("gpu-model", ",".join(models)) != ",".join(models):
        if any("-MIG-" in each for each in models):
            return
        raise InputError(f"container {name} chooses a model in two ways: remove the selector on {PRODUCT}")
    draft.set_default(name, "gpu-model", ",".join(models))


def _take_products(draft: MutablePod, node_labels: Collection[str]) -> list[str]:
    """Takes out a choice of product that our nodes' labels cannot answer, and returns it as our models."""
    rules = [
        each
        for term in draft.node_terms
        for each in term.get("matchExpressions", ())
        if each["key"] == PRODUCT
    ]
    wanted = [name for each in rules if each["operator"] == "In" for name in each.get("values", ())]
    if PRODUCT in draft.node_selector:
        wanted = [draft.node_selector[PRODUCT]]
    if wanted and all(name.endswith("-SHARED") for name in wanted):
        raise InputError(
            f"{PRODUCT} is {quoted(wanted[0])}, which chooses a replica of a GPU, with no size: remove the "
            f"selector, and {_PART}"
        )
    if PRODUCT in node_labels and not any("-MIG-" in name for name in wanted):
        return []
    ways = len(rules) + (PRODUCT in draft.node_selector)
    if ways > 1 or (rules and len(draft.node_terms) > 1):
        raise InputError(f"the pod has several rules on {PRODUCT}: write them as one {PREFIX}gpu-model")
    draft.node_selector.pop(PRODUCT, None)
    for each in (each for each in rules if each["operator"] in ("In", "NotIn", "Exists")):
        (term,) = draft.node_terms
        term["matchExpressions"].remove(each)
        draft.node_terms = [term] if any(term.values()) else []
        wanted += [f"!{name}" for name in each.get("values", ()) if each["operator"] == "NotIn"]
    return [name for name in wanted if not name.endswith("-SHARED")]


def _refuse_absent_labels(draft: MutablePod, node_labels: Collection[str]) -> None:
    def absent(keys: Collection[str]) -> list[str]:
        return [key for key in keys if key.startswith("nvidia.com/") and key not in node_labels]

    needed = ("In", "Exists", "Gt", "Lt")
    of_terms = [
        absent([each["key"] for each in term.get("matchExpressions", ()) if each["operator"] in needed])
        for term in draft.node_terms
    ]
    for key in absent(draft.node_selector) + (of_terms[0] if of_terms and all(of_terms) else []):
        raise InputError(
            f"the pod selects nodes by {key}, which no node of fairslice's has: run NVIDIA's GPU Feature "
            f"Discovery there, or choose by {PREFIX}gpu-model and {MEMORY_RESOURCE}"
        )
