"""One step of lending on one GPU: who gets a loan, who is suspended, and who wakes.

What is held for the tenants never exceeds the GPU. Guarantees are served first, then the queue of loans and
wakes in order, and idle borrowers then make room for the next wake.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

from fairslice.core.elastic.members import (
    GRACE_S,
    LendingGpu,
    LoanSettings,
    Member,
    Notice,
    available_bytes,
)
from fairslice.core.units import SLICE_BYTES, whole_slices

# If nobody else will do, a stuck borrower is tried again after this many times the bound of a recall.
RETRY_IN_RECALLS = 2


def lend(members: Sequence[Member], gpu: LendingGpu, settings: LoanSettings, now_s: float) -> list[Notice]:
    """Changes the members' allowances and timings."""
    return _Step(members, gpu, settings, now_s).take()


class _Step:
    def __init__(
        self, members: Sequence[Member], gpu: LendingGpu, settings: LoanSettings, now_s: float
    ) -> None:
        self.members, self.gpu, self.settings, self.now_s = members, gpu, settings, now_s
        self.notices: list[Notice] = []
        self.host_room_bytes = gpu.host_room_bytes
        self.room_bytes = self.coming_bytes = 0  # that can be lent now; that cuts and recalls will add

    def take(self) -> list[Notice]:
        for member in self.members:
            if notice := member.settle(self.now_s, self.gpu, self.settings):
                self.notices.append(notice)
            member.note_waiting(self.now_s)
        unmet_bytes = self._raise_to_guarantees()
        kept_bytes = sum(each.kept_bytes for each in self.members)
        self.room_bytes = min(self.gpu.usable_bytes - kept_bytes, self.gpu.free_bytes)
        queue = sorted((each for each in self.members if each.waits), key=self._place_in_queue)
        self._cut_unused(bool(unmet_bytes) or sum(map(_extra_bytes, queue)) > max(self.room_bytes, 0))
        self.coming_bytes = sum(map(self._coming_from, self.members))
        self._recall(unmet_bytes - self.coming_bytes, lambda _: True, or_fewer=True)
        if all(self._serve(each, queue[place + 1 :]) for place, each in enumerate(queue)):
            self._make_room_early()
        return self.notices

    def _make_room_early(self) -> None:
        """Not during a wake, which would have to share the bus with it."""
        asleep = [each for each in self.members if each.allowance.phase in ("suspended", "waking")]
        if asleep and not any(each.waits or each.allowance.phase == "waking" for each in asleep):
            largest_bytes = max(each.need_bytes for each in asleep)
            self._recall(largest_bytes - self.room_bytes - self.coming_bytes, self._is_idle)

    def _raise_to_guarantees(self) -> int:
        """Returns what loans still keep from them."""
        for member in (each for each in self.members if each.is_owed and not each.is_growing):
            others = [each for each in self.members if each is not member]
            size_bytes = available_bytes(member.guarantee_bytes, others, self.gpu.usable_bytes)
            if size_bytes > member.allowance.size_bytes:
                member.change(
                    self.now_s, size_bytes=size_bytes, held_bytes=max(size_bytes, member.allowance.held_bytes)
                )
        owed_bytes = sum(
            max(m.guarantee_bytes - m.allowance.held_bytes, 0) for m in self.members if m.is_owed
        )
        return owed_bytes - available_bytes(owed_bytes, self.members, self.gpu.usable_bytes)

    def _place_in_queue(self, member: Member) -> tuple[bool, float]:
        """One that is in its turn goes first, or it would lose its room to sleepers between two
        allocations."""
        if member.is_awake and member.is_in_turn(self.now_s, self.gpu.speed):
            return False, member.timing.turn_began_s
        return True, member.timing.waiting_since_s or 0

    def _is_idle(self, member: Member) -> bool:
        return member.memory.idle_s >= self.settings.idle_s and not member.waits

    def _cut_unused(self, is_short: bool) -> None:
        for member in (each for each in self.members if each.is_awake and each.loan_bytes):
            memory = member.memory
            size_bytes = max(member.guarantee_bytes, whole_slices(memory.used_bytes))
            is_due = is_short or self._is_idle(member) or size_bytes == member.guarantee_bytes
            # One that does not answer is cut too, and so is found to be stuck.
            quiet_s = GRACE_S if memory.is_confirmed else self.settings.patience_s if is_short else math.inf
            is_quiet = not memory.wanted_bytes and self.now_s - member.timing.changed_s >= quiet_s
            if size_bytes < member.allowance.size_bytes and is_due and is_quiet:
                member.change(self.now_s, size_bytes=size_bytes)

    def _coming_from(self, member: Member) -> int:
        allowance = member.allowance
        if allowance.phase == "suspending":
            return allowance.held_bytes
        is_recent = self.now_s - member.timing.changed_s <= self.settings.patience_s
        cut_bytes = allowance.held_bytes - max(allowance.size_bytes, member.guarantee_bytes)
        return max(cut_bytes, 0) if member.is_awake and is_recent and not allowance.is_stuck else 0

    def _serve(self, member: Member, later: Sequence[Member]) -> bool:
        """Returns False if it must wait for a turn, and the rest of the queue with it."""
        if not member.waits or not self._may_be_served(member):
            return True

        def may_go(other: Member) -> bool:
            is_between_turns = not other.is_in_turn(self.now_s, self.gpu.speed) and not other.waits
            return other is not member and (self._is_idle(other) or is_between_turns or other in later)

        extra_bytes = _extra_bytes(member)
        is_restoring = not member.is_awake and any(each.allowance.phase == "waking" for each in self.members)
        if extra_bytes <= max(self.room_bytes, 0) and not is_restoring:
            self._grant(member)
        elif not self._recall(extra_bytes - self.room_bytes - self.coming_bytes, may_go):
            return False
        at_once_bytes = min(max(self.room_bytes, 0), extra_bytes)
        self.room_bytes -= at_once_bytes
        self.coming_bytes -= extra_bytes - at_once_bytes
        return True

    def _may_be_served(self, member: Member) -> bool:
        staying = [m for m in self.members if m is not member and m.is_awake and not self._can_recall(m)]
        most_bytes = self.gpu.usable_bytes - sum(each.kept_bytes for each in staying)
        if not member.is_awake:
            if min(member.memory.wanted_bytes, member.ceiling_bytes) > max(
                most_bytes, member.guarantee_bytes
            ):
                self.notices.append(Notice(member.name, "no-room", most_bytes - SLICE_BYTES))
            return member.need_bytes <= most_bytes
        if (
            not self.gpu.lends
            or member.is_rehearsing
            or not member.memory.can_sleep
            or member.allowance.is_stuck
        ):
            return False
        # With the slice for its wake, or it might never have room to wake in.
        if member.need_bytes + SLICE_BYTES > most_bytes:
            self.notices.append(Notice(member.name, "no-room", most_bytes - SLICE_BYTES))
            return False
        on_host_bytes = self.host_room_bytes + (member.allowance.held_bytes if member.loan_bytes else 0)
        if member.need_bytes > on_host_bytes:
            self.notices.append(Notice(member.name, "no-host-memory", on_host_bytes))
            return False
        return True

    def _grant(self, member: Member) -> None:
        need_bytes, allowance = member.need_bytes, member.allowance
        if not member.is_awake:
            size_bytes = min(
                need_bytes, max(member.ceiling_bytes, member.guarantee_bytes, allowance.size_bytes)
            )
            member.change(self.now_s, phase="waking", size_bytes=size_bytes, held_bytes=need_bytes)
            return
        self.host_room_bytes -= _extra_bytes(member) if member.loan_bytes else need_bytes
        if not member.loan_bytes:
            member.timing.turn_began_s = self.now_s
        member.timing.waiting_since_s = None
        member.change(self.now_s, size_bytes=need_bytes, held_bytes=max(need_bytes, allowance.held_bytes))

    def _can_recall(self, member: Member) -> bool:
        has_rested = self.now_s - member.timing.changed_s >= RETRY_IN_RECALLS * self.settings.recall_s
        return (
            bool(member.loan_bytes)
            and member.memory.can_sleep
            and (has_rested or not member.allowance.is_stuck)
        )

    def _recall(self, short_bytes: int, may_go: Callable[[Member], bool], or_fewer: bool = False) -> bool:
        """Suspends borrowers that free so much. If they cannot, it suspends all of them only `or_fewer`."""
        if short_bytes <= 0:
            return True
        by_pool = Counter[str]()
        for member in self.members:
            by_pool[member.pool] += member.loan_bytes

        def cost(member: Member) -> tuple[bool, bool, int, float, float]:
            is_protected = member.is_in_turn(self.now_s, self.gpu.speed) and not self._is_idle(member)
            debt = by_pool[member.pool] / member.pool_weight
            # Of those that wait, the latest goes first.
            turn_s = member.timing.turn_began_s * (-1 if member.waits else 1)
            return member.allowance.is_stuck, is_protected, -int(member.memory.idle_s), -debt, turn_s

        victims, freed_bytes = [], 0
        for member in sorted(
            (m for m in self.members if m.is_in_debt and self._can_recall(m) and may_go(m)), key=cost
        ):
            if freed_bytes < short_bytes:
                victims.append(member)
                freed_bytes += member.allowance.held_bytes - self._coming_from(member)
        if freed_bytes < short_bytes and not or_fewer:
            return False
        for member in reversed(victims):
            own_bytes = member.allowance.held_bytes - self._coming_from(member)
            if freed_bytes - own_bytes >= short_bytes:
                freed_bytes -= own_bytes
            else:
                member.change(self.now_s, phase="suspending")
        self.coming_bytes += freed_bytes
        return True


def _extra_bytes(member: Member) -> int:
    return max(member.need_bytes - member.kept_bytes, 0)
