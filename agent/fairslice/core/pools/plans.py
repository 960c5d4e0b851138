"""A unit's places and victims, booked for later while they are being decided."""

from dataclasses import dataclass, field

from fairslice.core.pools.capacity import LATER, NOW, Berth, Room, Space, Tense
from fairslice.core.pools.model import Cause
from fairslice.core.pools.victims import Victims
from fairslice.core.pools.work import Job, Unit


@dataclass(eq=False)
class Plan:
    unit: Unit
    room: Room
    victims: Victims
    berths: list[Berth] = field(default_factory=list)  # in the order of the unit's pods
    doomed: dict[Job, tuple[Cause, str]] = field(default_factory=dict)  # each with its `doom`

    def add(self, berth: Berth) -> None:
        self.berths.append(berth)
        self.unit.book(self.room, berth, LATER, +1)

    def doom(self, job: Job, cause: Cause, taker: str) -> None:
        self.doomed[job] = cause, taker
        self.victims.doom(job, cause, taker)

    def book(self, tense: Tense, sign: int) -> None:
        for berth in self.berths:
            self.unit.book(self.room, berth, tense, sign)

    def undo(self) -> None:
        self.book(LATER, -1)
        for job in self.doomed:
            self.victims.spare(job)

    def redo(self) -> None:
        self.book(LATER, +1)
        for job, (cause, taker) in self.doomed.items():
            self.victims.doom(job, cause, taker)

    def fits(self, tense: Tense) -> bool:
        """Whether, booked as it is, it overdraws neither room nor pool."""
        return not (
            self.unit.account.overdrawn(self.unit.firm, tense)
            or any(space.overdrawn(tense) for space in self._spaces())
        )

    def arrive(self) -> bool:
        """Book it for now as well, if those that it waits for have gone."""
        self.book(NOW, +1)
        if not (has_room := self.fits(NOW)):
            self.book(NOW, -1)
        return has_room

    def spare_the_needless(self) -> None:
        """Nothing is evicted in vain: spare each victim that it can do without, the last chosen first."""
        spaces = self._spaces()
        for job, (_, taker) in reversed(list(self.doomed.items())):
            self.victims.spare(job)
            if any(space in spaces and space.overdrawn(LATER) for space, _, _ in job.claims):
                self.doom(job, Cause.ROOM, taker)
            elif self.unit.account.overdrawn(self.unit.firm, LATER):
                self.doom(job, Cause.MAXIMUM, taker)
            else:
                del self.doomed[job]

    def _spaces(self) -> set[Space]:
        return {space for berth in self.berths for space, _, _ in berth.claims}
