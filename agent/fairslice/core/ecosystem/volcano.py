"""What Volcano reads beside a gang: its queue, its priority, and whether it may be preempted."""

from fairslice.core.ecosystem import priorities
from fairslice.core.ecosystem.related import Related, annotations_of
from fairslice.core.errors import InputError
from fairslice.core.requests.fields import Field
from fairslice.core.requests.mutable_pod import MutablePod
from fairslice.core.requests.request import GANG, MEMORY_RESOURCE, POOL, PREEMPTIBLE, PREFIX

SCHEDULER = "volcano"
_QUEUE, _PREEMPTABLE = "scheduling.volcano.sh/queue-name", "volcano.sh/preemptable"
_MIN_MEMBER = "scheduling.volcano.sh/group-min-member"


def refuse_shared_gpus(draft: MutablePod) -> None:
    for name, limits in draft.limits.items():
        for key in (key for key in limits if key.startswith("volcano.sh/")):
            raise InputError(f"container {name} asks for {key}: write {MEMORY_RESOURCE} and {PREFIX}gpus")


def find_pool_and_priority(draft: MutablePod, related: Related) -> None:
    spec = Field(related.pod_group)["spec"]
    marks = {**annotations_of(related.pod_group or {}), **draft.labels, **draft.annotations}
    # A PodGroup that names no queue is stored with this one.
    if (queue := str(spec["queue"].value or marks.get(_QUEUE, "default"))) != "default":
        draft.labels.setdefault(POOL, queue)
    priorities.take_first(draft, [spec["priorityClassName"].value], related)
    if _PREEMPTABLE in marks:
        draft.labels.setdefault(PREEMPTIBLE, marks[_PREEMPTABLE])


def warn_of_the_rest(draft: MutablePod, related: Related) -> None:
    keys = {*draft.annotations}.union(*map(annotations_of, related.owners))
    if _MIN_MEMBER in keys and GANG not in draft.labels:
        draft.warnings.append(f"{_MIN_MEMBER} is not honoured: write a PodGroup, or the label {GANG}")
