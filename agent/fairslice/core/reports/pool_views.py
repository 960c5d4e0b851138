"""What a namespace is told of a pool that it may use, which is the status of a PoolView. It names no pod."""

from fairslice.core.messages import Message


class ModelFigures(Message):
    model: str
    guarantee: float = 0
    maximum: float | None = None
    in_use: float = 0


class Opening(Message):
    memory_bytes: int = 0  # the largest request on one GPU, with the usual share of its time
    whole_gpus: int = 0


class Openings(Message):
    """What would start now on one model, with no eviction."""

    model: str
    preemptible: Opening = Opening()
    non_preemptible: Opening = Opening()


class PoolView(Message):
    guarantee: float = 0
    maximum: float | None = None
    in_use: float = 0
    borrowed: float = 0
    waiting: int = 0
    models: tuple[ModelFigures, ...] = ()
    can_start: tuple[Openings, ...] = ()
