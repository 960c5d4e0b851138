"""How long a turn lasts, and when the line-up must next be looked at if no process says anything."""

import math
from collections.abc import Sequence

from fairslice.core.arbitration.gates import DEFAULT_WINDOW_NS, SILENCE_NS
from fairslice.core.arbitration.selection import SLACK_NS, Lineup
from fairslice.core.arbitration.tenant_state import ROUND_NS, Member, Role
from fairslice.core.units import MS

TURN_NS, SHORTEST_TURN_NS = 10 * MS, 1 * MS
# A hand-over costs two messages for each process, so a tenant with many has fewer and longer turns.
TURN_PER_PROCESS_NS, LONGEST_TURN_NS = 3 * MS, 40 * MS
# A gang's ranks do not all work while it drains, so its turns are long against that.
GANG_TURN_PER_DRAIN, LONGEST_GANG_TURN_NS = 8, 200 * MS
# While a GPU is kept empty for a tenant's pause, it is looked at this often.
HOLD_CHECK_NS = 2 * MS


def turn_ns(member: Member, competing: Sequence[Member]) -> int:
    if member.is_gang:
        # If time is short, the wait for its GPUs must be a small part too.
        drains = [each for each in competing if each.gpus & member.gpus] if member.short else [member]
        length_ns = GANG_TURN_PER_DRAIN * max([each.drain_ns for each in drains])
        return round(min(max(LONGEST_TURN_NS, length_ns), LONGEST_GANG_TURN_NS))
    length_ns = min(max(member.part * ROUND_NS - DEFAULT_WINDOW_NS, SHORTEST_TURN_NS), TURN_NS)
    return round(min(length_ns + (member.active_processes - 1) * TURN_PER_PROCESS_NS, LONGEST_TURN_NS))


def next_wake_ns(competing: Sequence[Member], lineup: Lineup, now_ns: int) -> int | None:
    times_ns, waiting = [lineup.until_ns], len(lineup.chosen) < sum([each.active for each in competing])
    for member in competing:
        if member.drain:
            times_ns.append(member.drain.overdue_ns)
        if member.busy:
            times_ns.append(_while_busy_ns(member, waiting, len(competing) > 1, now_ns))
        elif waiting and not member.active and member.late_ns > SLACK_NS:
            times_ns.append(now_ns + HOLD_CHECK_NS)
        if member.is_plain or member.busy:
            continue
        if member.capped and (member.active or member.share.latency_sensitive):
            times_ns.append(now_ns - member.limit_credit_ns / member.share.limit)
        elif member.burst_ns < 0 < member.share.guarantee and not member.active:  # its permit returns then
            times_ns.append(now_ns - member.burst_ns / member.share.guarantee)
    return int(min(times_ns)) + 1 if min(times_ns) < math.inf else None


def _while_busy_ns(member: Member, anyone_waits: bool, has_rivals: bool, now_ns: int) -> float:
    seated = member.role is Role.SEATED
    times_ns: list[float] = [each.heard_ns + SILENCE_NS for each in member.processes.values() if each.busy]
    if seated and not member.shared:
        if member.catching_up_ns > 0:
            times_ns.append(now_ns + member.catching_up_ns)
        elif member.probe_until_ns > now_ns:
            times_ns.append(now_ns + max(0, member.probe_left_ns))
    if seated and member.dense and anyone_waits:
        times_ns.append(member.turn_ends_ns)
    elif member.share.limit < 1 or anyone_waits or member.urgent:
        times_ns.append(now_ns + TURN_NS)
    elif has_rivals:
        times_ns.append(now_ns + SLACK_NS)
    return min(times_ns)
