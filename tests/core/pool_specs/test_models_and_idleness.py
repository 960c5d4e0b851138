from datetime import UTC, datetime

import pytest

from fairslice.core.pool_specs.policy import read_policy
from fairslice.core.pools.model import IdleRule
from fairslice.core.units import SECOND
from tests.core.pools.objects import pool

NOON, NIGHT = (datetime(2030, 1, 7, hour, tzinfo=UTC) for hour in (12, 23))
CARDS = {"NVIDIA H100 80GB HBM3": 8, "Tesla T4": 20}


def policy_of(*pools):
    policy, mistakes = read_policy(pools)
    assert not mistakes
    return policy


def test_models_add_up_to_a_guarantee_that_is_not_stated_however_they_are_spelt():
    policy = policy_of(
        pool("org", models={"H100": {"maximum": 6}}),
        pool("x", parent="org", models={"h100": {"guarantee": "25%"}, "T4": {"guarantee": 3}}),
        pool("y", parent="org", guarantee=4, models={"h100": {"guarantee": 1}}),
    )
    limits = policy.limits(28, NOON, CARDS)
    assert {name: each.guarantee_gpus for name, each in limits.items()} == {
        "default": 0,
        "org": 9,
        "x": 5,
        "y": 4,
    }
    assert limits["org"].models["h100"] == (3, 6)
    assert not list(policy.shortfalls(28, NOON, cards=CARDS))


def test_a_schedule_changes_only_the_figures_that_it_names():
    day = {"hours": "9-18", "timeZone": "UTC", "models": {"h100": {"guarantee": 4}}}
    policy = policy_of(pool("a", models={"H100": {"guarantee": 1, "maximum": 5}}, schedules=[day]))
    assert [policy.limits(28, now, CARDS)["a"].models["H100"] for now in (NOON, NIGHT)] == [(4, 5), (1, 5)]


@pytest.mark.parametrize(
    ("models", "reason"),
    [
        ({"H100": {"guarantee": 9}}, "OverCapacity"),
        ({"H10": {"maximum": 1}}, "ModelMissing"),
        ({"T4": {"guarantee": "100%"}}, "GuaranteeReduced"),
    ],
)
def test_a_model_that_the_cluster_lacks_is_a_warning(models, reason):
    policy = policy_of(pool("a", guarantee=10, models=models))
    assert [each.reason for each in policy.shortfalls(28, NOON, cards=CARDS)] == [reason]


def test_a_rule_for_idle_pods_is_off_by_default_and_inherited():
    policy = policy_of(
        pool("org", idle={"after": "1h30m"}),
        pool("x", parent="org"),
        pool("y", parent="org", idle={"after": "2m", "action": "Evict"}),
    )
    rules = {name: each.idle for name, each in policy.limits(1, NOON).items()}
    long = IdleRule(5400 * SECOND)
    assert rules == {"default": None, "org": long, "x": long, "y": IdleRule(120 * SECOND, 600 * SECOND)}


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"models": ["H100"]}, "is not a map"),
        ({"models": {"H100": 2}}, "is not a map"),
        ({"models": {"H100": None}}, "changes nothing"),
        ({"models": {"H100": {"weight": 2}}}, "unknown key"),
        ({"models": {"H100,T4": {"maximum": 2}}}, "cannot name a model"),
        ({"models": {"A100": {"maximum": 2}, "A100 80GB": {"maximum": 1}}}, "names too"),
        ({"models": {"H100": {"guarantee": 3, "maximum": 2}}}, "below the guarantee"),
        ({"guarantee": 2, "models": {"H100": {"guarantee": 3}}}, "a part of it"),
        ({"idle": {"after": 30}}, "with its unit"),
        ({"idle": {"after": "5s"}}, "from a minute"),
        ({"idle": {"action": "Evict"}}, "missing"),
        ({"idle": {"after": "5m", "action": "kill"}}, "PreemptFirst or Evict"),
        ({"idle": {"after": "5m", "warning": "1m"}}, "only for the action Evict"),
    ],
)
def test_a_mistake_is_named(spec, words):
    (mistake,) = read_policy([pool("a", **spec)])[1]
    assert words in mistake.cause
