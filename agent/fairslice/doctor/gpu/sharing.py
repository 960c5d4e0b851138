"""Whether shares and limits of time hold, and what they cost, judged by the work that programs complete."""

import time
from collections.abc import Callable, Iterator, Sequence

from fairslice.core.units import GIB, MIB, MS, US
from fairslice.doctor.gpu import loads
from fairslice.doctor.gpu.harness import Harness
from fairslice.doctor.gpu.probe import Steps, step_together
from fairslice.doctor.report import Finding, Verdict

# The smallest share has the longest kernels, which the bare driver would favour.
KERNEL_NS_BY_SHARE = {0.1: 5 * MS, 0.2: 1 * MS, 0.4: 100 * US}
TIME_LIMIT = 0.3
SHARE_TOLERANCE = 0.03
LEAST_BUSY = 0.9
LEAST_SOLE_SPEED = 0.97


def check_shares(harness: Harness) -> Iterator[Finding]:
    tenants = [
        harness.tenant(
            loads.saturate, kernel_ns, harness.measurement_s, quota_bytes=GIB, flags=f"--time-share {share}"
        )
        for share, kernel_ns in KERNEL_NS_BY_SHARE.items()
    ]
    step_together(tenants)
    yield judge_shares(list(KERNEL_NS_BY_SHARE), step_together(tenants))
    harness.end_probes()

    limited = harness.tenant(
        loads.saturate, 1 * MS, harness.measurement_s, flags=f"--time-limit {TIME_LIMIT}"
    )
    limited.step()
    busy = limited.step()
    yield Finding(
        "time-limit",
        Verdict.of(abs(busy - TIME_LIMIT) <= SHARE_TOLERANCE),
        f"Alone on the card with a limit of {TIME_LIMIT:.0%}, a tenant used {busy:.1%}.",
        {"limit": TIME_LIMIT, "busy": busy},
    )


def judge_shares(shares: Sequence[float], received: Sequence[float]) -> Finding:
    busy = sum(received)
    due = [busy * share / sum(shares) for share in shares]
    error = max(abs(got - owed) for got, owed in zip(received, due, strict=True))
    figures = {
        f"share {share}": {"due": owed, "received": got}
        for share, owed, got in zip(shares, due, received, strict=True)
    }
    return Finding(
        "shares",
        Verdict.of(error <= SHARE_TOLERANCE and busy >= LEAST_BUSY),
        f"Shares of {', '.join(map(str, shares))} received {', '.join(f'{got:.1%}' for got in received)}: "
        f"an error of {error * 100:.1f} points, with the GPU {busy:.1%} busy.",
        {**figures, "error": error, "busy": busy},
    )


def check_overhead(harness: Harness) -> Iterator[Finding]:
    load = (loads.saturate, 100 * US, harness.measurement_s)
    bare, tenant = harness.bare(*load), harness.tenant(*load)
    step_together([bare, tenant])
    speed = tenant.step() / bare.step()
    yield Finding(
        "sole-speed",
        Verdict.of(speed >= LEAST_SOLE_SPEED),
        f"Alone on the card, a tenant runs 100 us kernels at {speed:.1%} of its speed on the bare driver.",
        {"speed": speed},
    )
    harness.end_probes()

    bare_ns, tenant_ns = harness.bare(time_calls).step(), harness.tenant(time_calls).step()
    told = [f"{tenant_ns[call] - ns:+.0f} ns on {ns:.0f} for {call}" for call, ns in bare_ns.items()]
    yield Finding(
        "call-cost",
        Verdict.NOTE,
        f"Timed from Python, and so only to about 100 ns, a sole tenant pays {', and '.join(told)}.",
        {call: {"bare_ns": round(ns), "tenant_ns": round(tenant_ns[call])} for call, ns in bare_ns.items()},
    )


def time_calls() -> Steps:
    gpu = loads.warm_gpu()

    def best_ns(call: Callable[[], object]) -> float:
        """Rounds are too short to fill the driver's queue. The best is the one least disturbed."""
        rounds_ns, calls = [], 100
        for _ in range(50):
            gpu.synchronize()
            began_ns = time.perf_counter_ns()
            for _ in range(calls):
                call()
            rounds_ns.append(time.perf_counter_ns() - began_ns)
        return min(rounds_ns) / calls

    yield {
        "a launch": best_ns(lambda: gpu.launch(0)),
        "an allocation and its free": best_ns(lambda: gpu.free(gpu.allocate(2 * MIB) or 0)),
    }
