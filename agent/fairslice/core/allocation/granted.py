"""The controller's answer to a pod's request for a resize. Like the plan, only the controller may write
it."""

from typing import Literal, TypeVar

from pydantic import Field, ValidationError

from fairslice.core.messages import Message
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import PREFIX

GRANTED = PREFIX + "granted"

T = TypeVar("T")


class Granted(Message):
    """All are by container."""

    version: Literal[1] = 1
    slices: dict[str, int] = Field(default_factory=dict)  # booked on each GPU, its first ones included
    refusals: dict[str, str] = Field(default_factory=dict)
    refused: dict[str, int] = Field(default_factory=dict)  # the slices that each refusal is of

    @classmethod
    def of(cls, pod: Pod) -> "Granted":
        try:
            return (
                cls.model_validate_json(pod.annotations[GRANTED])
                if GRANTED in pod.annotations
                else NOTHING_GRANTED
            )
        except ValidationError:
            return NOTHING_GRANTED

    def with_answer(self, container: str, slices: int, refusal: str, wanted_slices: int) -> "Granted":
        return Granted(
            slices=_with(self.slices, container, slices),
            refusals=_with(self.refusals, container, refusal),
            refused=_with(self.refused, container, wanted_slices if refusal else 0),
        )

    def refusal_of(self, container: str, slices: int) -> str:
        """Empty too if the answer is to an earlier request."""
        return self.refusals.get(container, "") if self.refused.get(container) == slices else ""

    def text(self) -> str | None:
        return self.model_dump_json() if self.slices or self.refusals else None


def _with(values: dict[str, T], container: str, value: T) -> dict[str, T]:
    return {name: each for name, each in (values | {container: value}).items() if each}


NOTHING_GRANTED = Granted()
