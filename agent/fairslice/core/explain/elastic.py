"""What a container's figures say of its resizes and loans."""

from collections.abc import Iterator

from fairslice.core.explain.model import CauseName
from fairslice.core.reports.pod_reports import ElasticMemory
from fairslice.core.units import format_bytes


def findings(memory: ElasticMemory) -> Iterator[tuple[CauseName, str, str | None]]:
    asked = f"a resize to {format_bytes(memory.wanted_bytes)}" if memory.wanted_bytes else "its first size"
    if memory.resize == "refused":
        summary = f"It has asked for {asked}, but {memory.resize_note}."
        yield (
            "ResizeRefused",
            summary,
            "It grows by itself if that changes. Ask for less, or make a larger pod.",
        )
    elif memory.resize == "waiting" and memory.resize_note:
        yield "Resizing", f"It has asked for {asked}, and {memory.resize_note}.", None
    if memory.lent_bytes:
        summary = (
            f"Its allocations wait for borrowers to give back {format_bytes(memory.lent_bytes)} of its "
            "guarantee."
        )
        yield "WaitingForMemory", summary, "If this lasts, tell an administrator to look for GPURecallFailed."
    if memory.suspended_bytes:
        summary = (
            f"Its {format_bytes(memory.suspended_bytes)} of GPU memory are on the host, until its next CUDA "
            "call has room."
        )
        yield (
            "Suspended",
            summary + _past(memory),
            "Resize it to what it uses, and it will not be suspended again.",
        )
    elif memory.borrowed_bytes:
        summary = (
            f"It has borrowed {format_bytes(memory.borrowed_bytes)}, and is suspended when others need that."
        )
        yield "Borrowing", summary + _past(memory), None
    if memory.loan_problem and memory.limit_bytes:
        yield "CannotBorrow", f"It cannot borrow more, as {memory.loan_problem}.", None


def _past(memory: ElasticMemory) -> str:
    if not memory.wake_seconds:
        return ""
    woken = f" The last wake was for {memory.woken_by}." if memory.woken_by else ""
    return (
        f" Suspensions so far: {memory.suspensions}, for which its calls waited {memory.wake_seconds:.1f} "
        f"s.{woken}"
    )
