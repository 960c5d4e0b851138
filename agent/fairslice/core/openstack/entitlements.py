"""From projects' limits in Keystone to Pools.

Keystone gives only figures. Which Pools exist, and their namespaces, follow from the cluster alone, so no
answer of Keystone's, however empty, can delete one. A figure that cannot be trusted stays as it is, and a
project whose figures were never known has a maximum of 0: with no Pool it could take whatever `default` may.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fairslice.core.errors import InputError, quoted
from fairslice.core.placement.model import WHOLE_MILLI
from fairslice.core.pool_specs.spec import HIGHEST_WEIGHT, MAX_POOL_GPUS, pool_name
from fairslice.core.requests.fields import number
from fairslice.core.requests.request import PREFIX
from fairslice.core.requests.selectors import Json

PROJECT = PREFIX + "openstack-project"  # a label: on a namespace, and on the Pool that follows the project
# On a Pool: the limits that were the project's own, and not the defaults.
OWN_LIMITS = PREFIX + "openstack-limits"

UNLIMITED = -1


class ProjectLimit(NamedTuple):
    figure: str  # in a Pool's spec
    default: int
    description: str


LIMITS = {
    "gpu_guarantee_milli": ProjectLimit(
        "guarantee", 0, "Thousandths of a GPU that nobody can take from a project"
    ),
    "gpu_maximum_milli": ProjectLimit(
        "maximum", UNLIMITED, "The most thousandths of a GPU that a project may hold"
    ),
    "gpu_weight": ProjectLimit("weight", 1, "A project's claim on spare GPUs, against the others'"),
}


class Problem(NamedTuple):
    reason: str  # fit for a condition or an Event
    message: str


@dataclass(frozen=True)
class Answer:
    """Keystone's. Limits are by their names."""

    defaults: Mapping[str, int]
    own: Mapping[str, Mapping[str, int]]  # by project, of all that the token sees and that have any
    unknown: Mapping[str, Problem] = field(default_factory=dict)  # projects for which it cannot speak
    disabled: Collection[str] = ()  # projects that are, or whose domain is


@dataclass
class Change:
    """For one project."""

    project: str
    pool: str
    namespaces: list[str]
    old: Json | None = None  # its Pool, if it has one
    spec: Json | None = None  # the keys that we set. None: it is to have no Pool
    own_limits: str = ""
    problems: list[Problem] = field(default_factory=list)

    @property
    def verb(self) -> str | None:
        if not self.old:
            return "create" if self.spec else None
        if not self.spec:
            return "delete"
        is_same = self.spec.items() <= _spec(self.old).items() and self.own_limits == _own_limits(self.old)
        return None if is_same else "update"


def name_for(project: str) -> str:
    """By ID, as projects can be renamed, and a pool's name is in its pods and its metrics."""
    return f"openstack-{project}"


def project_of(pool: Json) -> str | None:
    """None for an administrator's Pool, even one that began as a copy of ours."""
    project = pool["metadata"].get("labels", {}).get(PROJECT)
    return project if project and pool["metadata"]["name"] == name_for(project) else None


def changes(projects: Mapping[str, str], pools: Collection[Json], answer: Answer | Problem) -> list[Change]:
    """`projects` is by namespace."""
    ours = {project: pool for pool in pools if (project := project_of(pool))}
    theirs = {pool["metadata"]["name"]: pool for pool in pools if not project_of(pool)}
    claimed = {each: name for name, pool in theirs.items() for each in _spec(pool).get("namespaces") or ()}
    namespaces = defaultdict[str, list[str]](list)
    for namespace, project in sorted(projects.items()):
        namespaces[project].append(namespace)

    found = []
    for project in sorted(namespaces.keys() | ours.keys()):
        change = Change(project, name_for(project), namespaces[project], ours.get(project))
        found.append(change)
        if obstacle := _obstacle(change, theirs):
            change.problems.append(obstacle)
        elif change.namespaces:
            _set_figures(change, answer)
            _set_namespaces(change, claimed)
    return found


def _obstacle(change: Change, theirs: Collection[str]) -> Problem | None:
    try:
        pool_name(change.pool)
    except InputError:
        return Problem("ProjectMissing", f"{quoted(change.project)} is not the ID of a project")
    if change.pool in theirs:
        cure = f"delete it, or give it the label {PROJECT}={change.project}"
        return Problem("NameTaken", f"pool {change.pool} is an administrator's: to follow Keystone, {cure}")
    return None


def _set_figures(change: Change, answer: Answer | Problem) -> None:
    change.spec, change.own_limits = ({}, _own_limits(change.old)) if change.old else ({"maximum": 0}, "")
    if isinstance(answer, Problem):
        change.problems.append(answer)
    elif change.project in answer.unknown:
        change.problems.append(answer.unknown[change.project])
    elif change.project in answer.disabled:
        change.spec = {"guarantee": 0, "maximum": 0}
        cause = "the project or its domain is disabled in Keystone, so it gets no GPUs until that is enabled"
        change.problems.append(Problem("ProjectDisabled", cause))
    elif change.own_limits and not answer.own:
        cure = "if that is meant, delete this Pool, and it comes back with the defaults"
        change.problems.append(Problem("EmptyAnswer", f"Keystone lists no limit of any project: {cure}"))
    else:
        own = answer.own.get(change.project, {})
        change.own_limits = ",".join(sorted(own))
        change.spec = _figures({**answer.defaults, **own}, _spec(change.old), change.problems)


def _figures(limits: Mapping[str, int], old: Json, problems: list[Problem]) -> Json:
    figures: dict[str, float] = {}
    for name, value in limits.items():
        figure = LIMITS[name].figure
        scale, least, most = (1, 1, HIGHEST_WEIGHT) if figure == "weight" else (WHOLE_MILLI, 0, MAX_POOL_GPUS)
        if figure == "maximum" and not 0 <= value <= most * scale:
            figures[figure] = UNLIMITED
        elif least <= value / scale <= most:
            figures[figure] = value / scale if value % scale else value // scale
        else:
            cure = f"set it to a number from {least} to {most * scale}"
            problems.append(Problem("InvalidLimit", f"{name} is {value}, and is ignored: {cure}"))
    # Whoever lowers a quota expects it to bind, whatever else they forgot.
    if 0 <= figures["maximum"] < figures.get("guarantee", number(old.get("guarantee", 0))):
        figures["guarantee"] = figures["maximum"]
        problems.append(Problem("InvalidLimit", "the guarantee is above the maximum, and is cut to it"))
    return figures


def _set_namespaces(change: Change, claimed: Mapping[str, str]) -> None:
    """A namespace in two pools would have its pods refused until each named one."""
    change.spec = {**(change.spec or {}), "namespaces": [n for n in change.namespaces if n not in claimed]}
    change.problems += [
        Problem("NamespaceTaken", f"namespace {each} stays with pool {claimed[each]}, an administrator's")
        for each in change.namespaces
        if each in claimed
    ]


def _spec(pool: Json | None) -> Json:
    return (pool or {}).get("spec") or {}


def _own_limits(pool: Json) -> str:
    return str(pool["metadata"].get("annotations", {}).get(OWN_LIMITS, ""))
