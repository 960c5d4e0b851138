"""Gives a pod the priority class that another scheduler would have found for it."""

from collections.abc import Iterable

from fairslice.core.ecosystem.related import Related
from fairslice.core.errors import quoted
from fairslice.core.requests.mutable_pod import MutablePod, PriorityClass

_HIGH = PriorityClass("fairslice-high", 125)
_NORMAL = PriorityClass("fairslice-normal", 100)
_LOW = PriorityClass("fairslice-low", 50)
OUR_CLASSES = (_HIGH.name, _NORMAL.name, _LOW.name)
# KAI's and OSMO's classes go when their charts are removed. Ours have the same values, but for the 75 of
# build-preemptible.
OURS_FOR = {
    **{"inference": _HIGH, "build": _NORMAL, "build-preemptible": _LOW, "train": _LOW},
    **{"osmo-high": _HIGH, "osmo-normal": _NORMAL, "osmo-low": _LOW},
}


def take_first(draft: MutablePod, names: Iterable[object], related: Related) -> None:
    """The first of these classes that exists."""
    for name in map(str, filter(None, names)):
        if name == draft.priority_class:
            return
        if related.classes is None:
            found = OURS_FOR.get(name, PriorityClass(name, 0))
        elif known := related.classes.get(name) or OURS_FOR.get(name):
            found = known
        else:
            draft.warnings.append(f"priority class {quoted(name)} is not honoured: it does not exist")
            continue
        draft.new_priority_class = found
        return
