"""A promise as it is stored on its pod, from where the next leader takes it up."""

from collections.abc import Sequence
from typing import Literal

from pydantic import ValidationError

from fairslice.core.messages import Message
from fairslice.core.placement.model import Placement, Request
from fairslice.core.pools.model import Promise
from fairslice.core.requests.pods import Pod
from fairslice.core.requests.request import PREFIX

PROMISE = PREFIX + "promise"


class _Stored(Message):
    version: Literal[1]
    since_ns: int
    node: str = ""
    gpus: tuple[tuple[str, ...], ...] = ()  # for each of the pod's parts
    victims: tuple[str, ...] = ()
    ready: bool = False
    lapses: int = 0
    refused: tuple[str, ...] = ()


def promise_text(promise: Promise) -> str:
    fields = promise._asdict()
    placements = fields.pop("placements")
    node, gpus = placements[0].node if placements else "", tuple(each.gpus for each in placements)
    return _Stored(version=1, node=node, gpus=gpus, **fields).model_dump_json(exclude_defaults=True)


def stored_promise(pod: Pod, parts: Sequence[Request]) -> Promise | None:
    try:
        stored = _Stored.model_validate_json(pod.annotations[PROMISE])
    except (KeyError, ValidationError):
        return None
    if stored.gpus and [part.gpus for part in parts] != list(map(len, stored.gpus)):
        return None  # the pod has been edited since
    placements = tuple(
        Placement(part, stored.node, gpus) for part, gpus in zip(parts, stored.gpus, strict=False)
    )
    return Promise(placements, stored.since_ns, stored.victims, stored.ready, stored.lapses, stored.refused)
