"""What the agent makes of its counters, and how often it writes that down. Time is virtual."""

import random
from collections import Counter
from datetime import timedelta

from fairslice.core.accounting.trends import Trend
from fairslice.core.reports.pod_reports import BURST, HEARTBEAT_S, WRITES_PER_S, Backlog, MemoryRefusal, Pace
from fairslice.core.tenants.usage import Traits, Usage
from fairslice.core.units import GIB, SECOND
from tests.core.explain.builders import NOW, container, holding, report

TICK_S = 2


def test_a_trend_forgets_old_work_but_not_the_highest_demand():
    trend = Trend(Usage(), 0, NOW)
    for now_s in range(2, 62, 2):
        worked_ns = min(now_s, 20) * SECOND
        trend.note(
            Usage(gpu_ns=worked_ns // 4, wait_ns=worked_ns // 2), now_s, NOW + timedelta(seconds=now_s)
        )
        if now_s == 20:
            assert (trend.pace, trend.idle_since) == (Pace(busy=0.25, waiting=0.5), None)
    assert (trend.pace, trend.highest_demand) == (Pace(), 0.75)
    assert trend.idle_since == NOW + timedelta(seconds=20)


def test_a_tenant_has_work_for_all_the_time_that_it_runs_side_by_side():
    trend = Trend(Usage(), 0, NOW)
    trend.note(Usage(gpu_ns=3 * SECOND, traits=Traits(together_ns=9 * SECOND)), 10, NOW)
    assert (trend.pace.busy, trend.highest_demand) == (0.3, 0.9)


def test_what_contexts_took_outlasts_the_process():
    assert Usage(context_bytes=300).then(Usage()).then(Usage(context_bytes=100)).peak_context_bytes == 300


def writes(reports_at, seconds, succeeds=lambda report: True):
    """Each write, as its time and the pod's name."""
    backlog, made = Backlog(), []
    for now_s in range(0, seconds, TICK_S):
        for due in backlog.due(reports_at(now_s), now_s):
            backlog.tried(due, succeeds(due), now_s)
            made.append((now_s, due.name))
    return made


def test_a_pod_that_does_not_change_is_written_only_as_a_heartbeat_and_one_that_has_ended_once():
    pods = [report(name="steady"), report(container(ended=True), name="ended")]
    assert writes(lambda _: pods, 1300) == [
        (0, "steady"),
        (0, "ended"),
        (HEARTBEAT_S, "steady"),
        (1200, "steady"),
    ]


def test_a_node_of_restless_pods_keeps_to_its_rate_serves_all_and_lets_a_refusal_go_first():
    chance = random.Random(1)
    moods = [
        [report(container(recent=Pace(busy=busy)), name=f"p{n}") for busy in (0, 0.5, 1)] for n in range(100)
    ]
    refused = report(
        container(holding(refusal=MemoryRefusal(count=1, size_bytes=GIB, used_bytes=GIB))), name="late"
    )

    made = writes(
        lambda now_s: [*map(chance.choice, moods), refused if now_s >= 300 else report(name="late")], 400
    )
    assert 400 * WRITES_PER_S <= len(made) <= 400 * WRITES_PER_S + BURST
    assert min(Counter(name for _, name in made)[f"p{n}"] for n in range(100)) >= 3
    assert (300, "late") in made


def test_a_write_that_is_refused_is_repeated_slowly_and_holds_up_no_other():
    pods = [report(name="refused"), report(name="other")]
    made = writes(lambda _: pods, 25, lambda due: due.name != "refused")
    assert made == [(0, "refused"), (0, "other"), (10, "refused"), (20, "refused")]
