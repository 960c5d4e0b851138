"""When a card is taken out of service, and when it may return.

A card goes out at the first bad sign, and returns only after a probation in which the driver has found
nothing wrong. Each relapse doubles the probation, so that a flapping card soon stays out.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

# Xids that blame a program (an illegal address, a time-out), or tell of what an examination finds anyway.
HARMLESS_XIDS = frozenset({8, 11, 13, 31, 43, 45, 63, 68, 94, 109, 154})

MOST_DOUBLINGS = 6
# A card that has been in service for this long starts with a clean sheet.
FORGIVEN_S = 3600.0


@dataclass(frozen=True)
class Examination:
    """What the driver says of a card's health now."""

    defect: str | None = None
    complete: bool = True  # each question was answered, or is one that this card does not support
    vouches: bool = False  # the driver keeps track of whether a reset is needed, as recent ones do


@dataclass(frozen=True)
class Fault:
    """This is stored on disk."""

    cause: str
    # Only an Xid told of it. That nothing shows now proves nothing, unless the driver vouches for the card.
    traceless: bool = False


class Health:
    def __init__(self, probation_s: float, faults: Mapping[str, Fault]) -> None:
        self.faults = dict(faults)  # by GPU
        self._probation_s = probation_s
        self._well_since_s: dict[str, float] = {}
        self._returns: dict[str, tuple[int, float]] = {}  # how often of late, and when last

    def observe(self, gpu: str, examination: Examination, xids: Collection[int], now_s: float) -> None:
        known, defect = self.faults.get(gpu), examination.defect
        if harmful := sorted(set(xids) - HARMLESS_XIDS):
            known = known or Fault(f"it reported Xid {harmful[0]}", traceless=True)
        if defect:
            known = Fault(known.cause if known else defect)
        if known is None:
            return
        if gpu not in self.faults and now_s - self._returns.get(gpu, (0, now_s))[1] >= FORGIVEN_S:
            del self._returns[gpu]
        self.faults[gpu] = known
        if harmful or defect or not examination.complete or (known.traceless and not examination.vouches):
            self.interrupt(gpu)
            return
        returns, _ = self._returns.get(gpu, (0, now_s))
        well_s = now_s - self._well_since_s.setdefault(gpu, now_s)
        if well_s >= self._probation_s * 2 ** min(returns, MOST_DOUBLINGS):
            del self.faults[gpu], self._well_since_s[gpu]
            self._returns[gpu] = returns + 1, now_s

    def interrupt(self, gpu: str) -> None:
        """The probation starts again: time in which nobody looked does not count."""
        self._well_since_s.pop(gpu, None)

    def serviced(self, gpu: str) -> None:
        """The node has rebooted, or an administrator has put the card back. It must still pass."""
        self._returns.pop(gpu, None)
        if gpu in self.faults:
            self.faults[gpu] = replace(self.faults[gpu], traceless=False)
