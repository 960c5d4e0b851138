"""The parts of a tenant's memory that change while it runs. All of this is stored on disk."""

from dataclasses import dataclass
from typing import Literal

from fairslice.core.requests.memory import NO_MEMORY_REQUEST, MemoryRequest

Phase = Literal["awake", "suspending", "suspended", "waking"]
# Whether a process is to sleep once after it has made its first context. In the order of limits.h.
Rehearsal = Literal["none", "due", "after-self-test"]


@dataclass(frozen=True)
class Allowance:
    """What a tenant may hold of a GPU without asking, where that is not simply its guarantee."""

    gpu: str
    size_bytes: int  # of a suspended tenant, what it had in use
    held_bytes: int  # what is kept from the others. After a cut it is more, until the cut is confirmed.
    phase: Phase = "awake"
    is_stuck: bool = False  # it has failed to give its loan back


@dataclass(frozen=True)
class Elasticity:
    # From its pod
    request: MemoryRequest = NO_MEMORY_REQUEST
    consents: bool = False  # it has stated a limit. That lasts, since it may be in debt.
    in_gang: bool = False
    booked_bytes: int = 0  # the most that the controller has granted
    booking_refusal: str = ""

    # Its guarantee on each GPU, where that is more than it was admitted with
    resized_bytes: int = 0
    shrinking_to_bytes: int = 0  # its processes are held to this, but have yet to confirm it

    # Loans
    allowances: tuple[Allowance, ...] = ()
    ceiling_bytes: int = 0  # the most that it may ask for now
    rehearsal: Rehearsal = "none"
    barred: str = ""  # why it is lent no more
    waits_s: tuple[float, float] = (0, 0)  # the longest of an allocation, and of a wake

    revision: int = 0  # of its limits file. It rises with each change of the above.

    def allowance_on(self, gpu: str) -> Allowance | None:
        return next((each for each in self.allowances if each.gpu == gpu), None)

    @property
    def phase(self) -> Phase:
        return self.allowances[0].phase if self.allowances else "awake"


RIGID = Elasticity()
