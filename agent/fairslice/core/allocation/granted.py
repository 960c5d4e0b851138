"""The controller's answer to a pod's request for a resize. Like the plan, only the controller may write
it."""

from typing import Literal

from pydantic import Field, ValidationError

from fairslice.core.messages import Message
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import PREFIX

GRANTED = PREFIX + "granted"


class Granted(Message):
    """Both are by container."""

    version: Literal[1] = 1
    slices: dict[str, int] = Field(
        default_factory=dict
    )  # booked on each of its GPUs, its first ones included
    refusals: dict[str, str] = Field(default_factory=dict)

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

    def text(self) -> str | None:
        return self.model_dump_json() if self.slices or self.refusals else None


NOTHING_GRANTED = Granted()
