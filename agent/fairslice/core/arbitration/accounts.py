"""What the time that passes does to each tenant's lag and to its usage.

A tenant is *billed* for its work. It is *charged*, against its part, for all the time in which it has its
GPUs to itself, and in company for its work. Either way it gets at least as far as it would alone in the
time charged, and no moment is charged twice.
"""

from collections.abc import Sequence

from fairslice.core.arbitration import work
from fairslice.core.arbitration.duty_cycle import FULL
from fairslice.core.arbitration.tenant_state import Member
from fairslice.core.units import MS, US

# Time that a dense tenant leaves empty brings it this many times nearer to being measured again.
DOUBT = 20
DENSE_PROBE_ROUNDS, PROBES_IN_DOUBT = 4, 8
LAGGING_NS = 8 * MS
# A sparse tenant that has had company first runs what it queued meanwhile, which would make it seem denser.
CATCH_UP_NS = 3 * MS
# A thread at the gate takes up to this long to launch, which would make a short turn seem sparse.
WAKING_NS = 400 * US
# A pause makes up for lost time only slowly if the share is near 1. Beyond this the tenant is just idle, and
# its share grows no longer, so a GPU is never kept empty for long.
LONGEST_PAUSE_NS = 250 * MS


def elapse(competing: Sequence[Member], rates: Sequence[float], elapsed_ns: int, now_ns: int) -> None:
    work.measure([member for member in competing if member.busy], elapsed_ns)
    for member, rate in zip(competing, rates, strict=True):
        if member.busy:
            _run(member, rate, elapsed_ns)
        elif member.active and member.is_plain:  # what `_wait` comes to; in a crowd, most do only this
            member.lag_ns += rate * elapsed_ns
            member.waited_ns += elapsed_ns
        elif member.active:
            _wait(member, rate, elapsed_ns)
        else:
            pause_is_over = member.lag_ns > 0 and now_ns - member.idle_since_ns > LONGEST_PAUSE_NS
            member.elapse(elapsed_ns, 0 if pause_is_over else rate, 0, 0)
            member.advance_for_free(elapsed_ns)
        if member.concurrent and member.active:
            member.note_demand(elapsed_ns)


def note_gap(member: Member) -> None:
    """If it has closed its gate, the gap before that has so far looked like any other."""
    gap_ns, member.gap_ns = member.gap_ns, 0
    if gap_ns and not member.active:
        alone_ns = min(gap_ns, member.alone_for_ns)
        member.density.learn(0, 0, alone_ns)
        member.advance_for_free(gap_ns - alone_ns)
        member.waited_ns -= gap_ns - alone_ns


def _run(member: Member, rate: float, elapsed_ns: int) -> None:
    worked_ns, density = member.worked_ns, member.density
    density.age(elapsed_ns)
    if not member.company:
        if member.catching_up_ns > 0:
            member.catching_up_ns -= elapsed_ns
        else:
            if member.unexplained_ns <= member.alone_for_ns:  # until it shows some work, it is only waking
                waking_ns = 0 if member.alone_for_ns else min(WAKING_NS, elapsed_ns - worked_ns)
                density.learn(worked_ns, elapsed_ns - waking_ns)
            member.note_time_alone(elapsed_ns)
        member.elapse(elapsed_ns, rate, elapsed_ns, worked_ns)
        member.billed_ns += worked_ns
        member.advanced_ns = float(elapsed_ns)
        return
    member.alone_for_ns, member.catching_up_ns = 0, CATCH_UP_NS * density.sparse
    if density.sparse:
        # While it lags, its promise may rest on its density. Long kernels are best billed alone, and on a
        # full GPU nothing else would show that their tenant has become dense.
        may_be_dense = density.is_nearly_dense or worked_ns + member.others_ns > FULL * elapsed_ns
        is_suspect = member.long_for_ns > 0 and may_be_dense
        in_doubt = member.late_ns > LAGGING_NS or density.is_first_impression or is_suspect
        member.unmeasured_ns += elapsed_ns * (PROBES_IN_DOUBT if in_doubt else 1)
    else:  # little rests on its density, unless the GPU is far from full
        empty_ns = max(0, FULL * elapsed_ns - worked_ns - member.others_ns)
        member.unmeasured_ns += elapsed_ns / DENSE_PROBE_ROUNDS + DOUBT * empty_ns
    member.advanced_ns = worked_ns / density.busy_part
    member.elapse(elapsed_ns, rate, worked_ns, worked_ns)
    member.advance_for_free(member.advanced_ns - worked_ns)
    # Side by side more than a second of work is done in a second, and the bills divide that second.
    billed_ns = worked_ns * elapsed_ns / max(elapsed_ns, worked_ns + member.others_ns)
    member.billed_ns += billed_ns
    member.waited_ns += elapsed_ns - member.advanced_ns
    if member.concurrent:
        member.note_time_together(elapsed_ns)


def _wait(member: Member, rate: float, elapsed_ns: int) -> None:
    throttled_ns = min(elapsed_ns, -member.limit_credit_ns / member.share.limit) if member.capped else 0
    member.elapse(elapsed_ns, rate, 0, 0)
    member.advance_for_free(throttled_ns)  # it is not owed what its own limit denies it
    member.waited_ns += elapsed_ns
    # While its limit sets its part, it would wait as long on an empty GPU.
    at_limit = rate >= member.share.limit and member.density.busy_part > rate and not member.short
    member.throttled_ns += elapsed_ns if at_limit and member.share.limit < 1 else throttled_ns
