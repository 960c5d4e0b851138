"""A group's places and victims, booked for later while they are being decided."""

from dataclasses import dataclass, field

from fairslice.core.pools.capacity import (
    LATER,
    NOW,
    FreeCapacity,
    FreeResources,
    Horizon,
    Reservation,
    total_of,
)
from fairslice.core.pools.model import EvictionCause
from fairslice.core.pools.victims import Victims
from fairslice.core.pools.work import Job, PendingGroup


@dataclass(eq=False)
class PreemptionPlan:
    group: PendingGroup
    capacity: FreeCapacity
    victims: Victims
    reservations: list[Reservation] = field(default_factory=list)  # in the order of the group's pods
    doomed: dict[Job, tuple[EvictionCause, str]] = field(default_factory=dict)  # each with its `doom`

    @property
    def by_model(self) -> tuple[int, ...]:
        has_some = self.reservations and self.capacity.models
        return total_of(each.charge for each in self.reservations).by_model if has_some else ()

    def add(self, reservation: Reservation) -> None:
        self.reservations.append(reservation)
        self.group.book(self.capacity, reservation, LATER, +1)

    def doom(self, job: Job, cause: EvictionCause, taker: str) -> None:
        self.doomed[job] = cause, taker
        self.victims.doom(job, cause, taker)

    def book(self, horizon: Horizon, sign: int) -> None:
        for reservation in self.reservations:
            self.group.book(self.capacity, reservation, horizon, sign)

    def undo(self) -> None:
        self.book(LATER, -1)
        for job in self.doomed:
            self.victims.spare(job)

    def redo(self) -> None:
        self.book(LATER, +1)
        for job, (cause, taker) in self.doomed.items():
            self.victims.doom(job, cause, taker)

    def fits(self, horizon: Horizon) -> bool:
        """Whether, booked as it is, it overdraws neither room nor pool."""
        return not (
            self.group.account.overdrawn(self.group.non_preemptible, horizon, self.by_model)
            or any(resources.overdrawn(horizon) for resources in self._all_resources())
        )

    def arrive(self) -> bool:
        """Book it for now as well, if those that it waits for have gone."""
        self.book(NOW, +1)
        if not (has_room := self.fits(NOW)):
            self.book(NOW, -1)
        return has_room

    def spare_the_needless(self) -> None:
        """Nothing is evicted in vain: spare each victim that it can do without, the last chosen first."""
        all_resources = self._all_resources()
        for job, (_, taker) in reversed(list(self.doomed.items())):
            self.victims.spare(job)
            if any(
                resources in all_resources and resources.overdrawn(LATER) for resources, _, _ in job.claims
            ):
                self.doom(job, EvictionCause.ROOM, taker)
            elif self.group.account.overdrawn(self.group.non_preemptible, LATER, self.by_model):
                self.doom(job, EvictionCause.MAXIMUM, taker)
            else:
                del self.doomed[job]

    def _all_resources(self) -> set[FreeResources]:
        return {resources for reservation in self.reservations for resources, _, _ in reservation.claims}
