"""Joins what Kubernetes and the agent know of a pod into an explanation."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import datetime

from fairslice.core.explain import advice, running
from fairslice.core.explain.model import Cause, ContainerState, Explanation, PodState, Remembered, Suggestion
from fairslice.core.explain.waiting import sentence, why_waiting
from fairslice.core.reports.pod_reports import ContainerReport, Mode, PodReport
from fairslice.core.units import format_duration

_ASK = "If this lasts, ask an administrator to run `fairslice doctor`."


def explain(pod: PodState, report: PodReport | None, now: datetime) -> Explanation:
    if report and (report.pod_uid, report.node) != (pod.uid, pod.node):
        report = None  # it is of an earlier pod with this name
    containers = report.containers if report else ()
    suggestions = [_suggest(each, pod, report.mode, now) for each in containers if report]
    causes = list(_causes(pod, report, now)) or [_remaining_cause(pod)]
    return Explanation(
        namespace=pod.namespace,
        pod=pod.name,
        phase=pod.phase,
        node=pod.node or None,
        pool=report.pool or None if report else None,
        reported_at=report.reported_at if report else None,
        causes=tuple(causes),
        suggestions=tuple(filter(None, suggestions)),
        containers=containers,
        remembered=tuple(_remembered(pod, containers)),
        events=pod.events,
    )


def explain_command(report: PodReport, now: datetime) -> Explanation:
    """From an agent's own figures alone."""
    states = {
        each.name: ContainerState("terminated" if each.ended else "running") for each in report.containers
    }
    phase = "Ended" if all(each.ended for each in report.containers) else "Running"
    pod = PodState(
        report.namespace,
        report.name,
        report.pod_uid,
        report.node,
        phase,
        containers=states,
        gpu_containers=(*states,),
    )
    return explain(pod, report, now)


def _remembered(pod: PodState, containers: Sequence[ContainerReport]) -> Iterator[Remembered]:
    measured, known = {each.name for each in containers if each.profile}, pod.remembered
    for name in pod.gpu_containers:
        if known and name in known.containers and name not in measured:
            yield Remembered(container=name, workload=known.workload, profile=known.containers[name])


def _state(pod: PodState, container: str) -> ContainerState:
    return pod.containers.get(container, ContainerState("waiting"))


def _suggest(figures: ContainerReport, pod: PodState, mode: Mode, now: datetime) -> Suggestion | None:
    state = _state(pod, figures.name)
    has_succeeded = state.exit_status == 0
    if has_succeeded or (state.state == "running" and state.exit_status is None):
        figures = advice.without_old_refusals(figures, now)
    where = ["--standalone"] if mode == "standalone" else ["-n", pod.namespace]
    where += ["-c", figures.name] if len(pod.gpu_containers) > 1 else []
    # A container that Kubernetes is about to start again gets the new size too.
    command = shlex.join(["fairslice", "resize", *where, pod.name]) if pod.phase == "Running" else ""
    return advice.suggest(figures, mode, has_succeeded, command)


def _causes(pod: PodState, report: PodReport | None, now: datetime) -> Iterator[Cause]:
    if not pod.node and pod.phase == "Pending":
        yield why_waiting(pod)
        return
    if (disruption := pod.conditions.get("DisruptionTarget")) and disruption.holds:
        yield Cause(name="Evicted", summary=sentence(disruption.message or disruption.reason))
    elif pod.reason == "UnexpectedAdmissionError" or pod.reason.startswith("OutOf"):
        yield Cause(name="RefusedByNode", summary=sentence(pod.message), cure="Make the pod anew.")
        return
    elif pod.phase == "Failed" and (why := ": ".join(filter(None, [pod.reason, pod.message]))):
        yield Cause(name="Ended", summary=sentence(why))

    is_current = report is not None and not report.is_stale(now)
    figures = {each.name: each for each in report.containers} if report else {}
    for name in dict.fromkeys([*pod.gpu_containers, *figures]):
        state = _state(pod, name)
        is_running = state.state == "running"
        if name in figures:
            yield from running.causes(
                figures[name], is_running and is_current and not figures[name].ended, now
            )
        if state.exit_reason == "OOMKilled":
            summary = "It was killed for want of host memory, which is not the GPU's."
            yield Cause(
                name="OutOfHostMemory", container=name, summary=summary, cure="Raise its `memory` limit."
            )
        if state.state == "waiting" and pod.phase in ("Pending", "Running"):
            summary = sentence(": ".join(filter(None, ["it is not running", state.reason, state.message])))
            yield Cause(name="NotRunning", container=name, summary=summary)
        if is_running and report and report.is_overdue(now):
            age = format_duration((now - report.reported_at).total_seconds())
            summary = f"The node's agent has not reported on it for {age}."
            yield Cause(name="NoFigures", container=name, summary=summary, cure=_ASK)


def _remaining_cause(pod: PodState) -> Cause:
    if not pod.gpu_containers:
        return Cause(name="NoGPU", summary="No container asks fairslice for a GPU.")
    states = {name: _state(pod, name) for name in pod.gpu_containers}
    if any(state.state == "running" for state in states.values()):
        return Cause(name="NoFigures", summary="The node's agent has not measured it yet.", cure=_ASK)
    exits = [
        f"Container {name} ended with status {state.exit_status}."
        for name, state in states.items()
        if state.exit_status is not None
    ]
    return Cause(
        name="Ended", summary=" ".join([*(exits or ["It has ended."]), "No GPU trouble is on record."])
    )
