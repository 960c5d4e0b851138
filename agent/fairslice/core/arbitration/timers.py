"""How long a turn lasts, and when the selection must next be looked at if no process says anything."""

import math
from collections.abc import Sequence

from fairslice.core.arbitration.gates import DEFAULT_WINDOW_NS, SILENCE_NS
from fairslice.core.arbitration.selection import SLACK_NS, Selection
from fairslice.core.arbitration.tenant_state import ROUND_NS, Phase, TenantState
from fairslice.core.units import MS

TURN_NS, SHORTEST_TURN_NS = 10 * MS, 1 * MS
# A hand-over costs two messages for each process, so a tenant with many has fewer and longer turns.
TURN_PER_PROCESS_NS, LONGEST_TURN_NS = 3 * MS, 40 * MS
# A gang's ranks do not all work while it drains, so its turns are long against that.
GANG_TURN_PER_DRAIN, LONGEST_GANG_TURN_NS = 8, 200 * MS
# While a GPU is kept empty for a tenant's pause, it is looked at this often.
HOLD_CHECK_NS = 2 * MS


def turn_ns(tenant: TenantState, competing: Sequence[TenantState]) -> int:
    if tenant.is_gang:
        # If time is short, the wait for its GPUs must be a small part too.
        drains = [each for each in competing if each.gpus & tenant.gpus] if tenant.short else [tenant]
        length_ns = GANG_TURN_PER_DRAIN * max([each.drain_ns for each in drains])
        return round(min(max(LONGEST_TURN_NS, length_ns), LONGEST_GANG_TURN_NS))
    length_ns = min(max(tenant.part * ROUND_NS - DEFAULT_WINDOW_NS, SHORTEST_TURN_NS), TURN_NS)
    return round(min(length_ns + (tenant.active_processes - 1) * TURN_PER_PROCESS_NS, LONGEST_TURN_NS))


def next_wake_ns(competing: Sequence[TenantState], selection: Selection, now_ns: int) -> int | None:
    times_ns, waiting = [selection.until_ns], len(selection.chosen) < sum([each.active for each in competing])
    for tenant in competing:
        if tenant.drain:
            times_ns.append(tenant.drain.overdue_ns)
        if tenant.busy:
            times_ns.append(_while_busy_ns(tenant, waiting, len(competing) > 1, now_ns))
        elif waiting and not tenant.active and tenant.late_ns > SLACK_NS:
            times_ns.append(now_ns + HOLD_CHECK_NS)
        if tenant.is_plain or tenant.busy:
            continue
        if tenant.capped and (tenant.active or tenant.share.latency_sensitive):
            times_ns.append(now_ns - tenant.limit_credit_ns / tenant.share.limit)
        elif tenant.burst_ns < 0 < tenant.share.guarantee and not tenant.active:  # its permit returns then
            times_ns.append(now_ns - tenant.burst_ns / tenant.share.guarantee)
    return int(min(times_ns)) + 1 if min(times_ns) < math.inf else None


def _while_busy_ns(tenant: TenantState, anyone_waits: bool, has_rivals: bool, now_ns: int) -> float:
    running = tenant.phase is Phase.RUNNING
    times_ns: list[float] = [each.heard_ns + SILENCE_NS for each in tenant.processes.values() if each.busy]
    if running and not tenant.shared:
        if tenant.catching_up_ns > 0:
            times_ns.append(now_ns + tenant.catching_up_ns)
        elif tenant.probe_until_ns > now_ns:
            times_ns.append(now_ns + max(0, tenant.probe_left_ns))
    if running and tenant.dense and anyone_waits:
        times_ns.append(tenant.turn_ends_ns)
    elif tenant.share.limit < 1 or anyone_waits or tenant.urgent:
        times_ns.append(now_ns + TURN_NS)
    elif has_rivals:
        times_ns.append(now_ns + SLACK_NS)
    return min(times_ns)
