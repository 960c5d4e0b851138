"""What the time that passes does to each tenant's lag and to its usage.

A tenant is *billed* for its work. It is *charged*, against its part, for all the time in which it has its
GPUs to itself, and in company for its work. Either way it gets at least as far as it would alone in the
time charged, and no moment is charged twice.
"""

from collections.abc import Sequence

from fairslice.core.arbitration import work
from fairslice.core.arbitration.duty_cycle import FULL
from fairslice.core.arbitration.tenant_state import TenantState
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


def elapse(competing: Sequence[TenantState], rates: Sequence[float], elapsed_ns: int, now_ns: int) -> None:
    work.measure([tenant for tenant in competing if tenant.busy], elapsed_ns)
    for tenant, rate in zip(competing, rates, strict=True):
        if tenant.busy:
            _run(tenant, rate, elapsed_ns)
        elif tenant.active and tenant.is_plain:  # what `_wait` comes to; in a crowd, most do only this
            tenant.lag_ns += rate * elapsed_ns
            tenant.waited_ns += elapsed_ns
        elif tenant.active:
            _wait(tenant, rate, elapsed_ns)
        else:
            pause_is_over = tenant.lag_ns > 0 and now_ns - tenant.idle_since_ns > LONGEST_PAUSE_NS
            tenant.elapse(elapsed_ns, 0 if pause_is_over else rate, 0, 0)
            tenant.advance_for_free(elapsed_ns)
        if tenant.concurrent and tenant.active:
            tenant.note_demand(elapsed_ns)


def note_gap(tenant: TenantState) -> None:
    """If it has closed its gate, the gap before that has so far looked like any other."""
    gap_ns, tenant.gap_ns = tenant.gap_ns, 0
    if gap_ns and not tenant.active:
        alone_ns = min(gap_ns, tenant.alone_for_ns)
        tenant.duty_cycle.learn(0, 0, alone_ns)
        tenant.advance_for_free(gap_ns - alone_ns)
        tenant.waited_ns -= gap_ns - alone_ns


def _run(tenant: TenantState, rate: float, elapsed_ns: int) -> None:
    worked_ns, duty_cycle = tenant.worked_ns, tenant.duty_cycle
    duty_cycle.age(elapsed_ns)
    if not tenant.company:
        if tenant.catching_up_ns > 0:
            tenant.catching_up_ns -= elapsed_ns
        else:
            if tenant.unexplained_ns <= tenant.alone_for_ns:  # until it shows some work, it is only waking
                waking_ns = 0 if tenant.alone_for_ns else min(WAKING_NS, elapsed_ns - worked_ns)
                duty_cycle.learn(worked_ns, elapsed_ns - waking_ns)
            tenant.note_time_alone(elapsed_ns)
        tenant.elapse(elapsed_ns, rate, elapsed_ns, worked_ns)
        tenant.billed_ns += worked_ns
        tenant.advanced_ns = float(elapsed_ns)
        return
    tenant.alone_for_ns, tenant.catching_up_ns = 0, CATCH_UP_NS * duty_cycle.sparse
    if duty_cycle.sparse:
        # While it lags, its promise may rest on its duty cycle. Long kernels are best billed alone, and on a
        # full GPU nothing else would show that their tenant has become dense.
        may_be_dense = duty_cycle.is_nearly_dense or worked_ns + tenant.others_ns > FULL * elapsed_ns
        is_suspect = tenant.long_for_ns > 0 and may_be_dense
        in_doubt = tenant.late_ns > LAGGING_NS or duty_cycle.is_first_impression or is_suspect
        tenant.unmeasured_ns += elapsed_ns * (PROBES_IN_DOUBT if in_doubt else 1)
    else:  # little rests on its duty cycle, unless the GPU is far from full
        empty_ns = max(0, FULL * elapsed_ns - worked_ns - tenant.others_ns)
        tenant.unmeasured_ns += elapsed_ns / DENSE_PROBE_ROUNDS + DOUBT * empty_ns
    tenant.advanced_ns = worked_ns / duty_cycle.busy_part
    tenant.elapse(elapsed_ns, rate, worked_ns, worked_ns)
    tenant.advance_for_free(tenant.advanced_ns - worked_ns)
    # Side by side more than a second of work is done in a second, and the bills divide that second.
    billed_ns = worked_ns * elapsed_ns / max(elapsed_ns, worked_ns + tenant.others_ns)
    tenant.billed_ns += billed_ns
    tenant.waited_ns += elapsed_ns - tenant.advanced_ns
    if tenant.concurrent:
        tenant.note_time_together(elapsed_ns)


def _wait(tenant: TenantState, rate: float, elapsed_ns: int) -> None:
    throttled_ns = min(elapsed_ns, -tenant.limit_credit_ns / tenant.share.limit) if tenant.capped else 0
    tenant.elapse(elapsed_ns, rate, 0, 0)
    tenant.advance_for_free(throttled_ns)  # it is not owed what its own limit denies it
    tenant.waited_ns += elapsed_ns
    # While its limit sets its part, it would wait as long on an empty GPU.
    at_limit = rate >= tenant.share.limit and tenant.duty_cycle.busy_part > rate and not tenant.short
    tenant.throttled_ns += elapsed_ns if at_limit and tenant.share.limit < 1 else throttled_ns
