"""What Pool objects mean, and which are refused."""

import itertools
import math
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fairslice.core.errors import InputError
from fairslice.core.pool_specs.policy import WarningReason, read_policy
from fairslice.core.pool_specs.stored import ACCEPTED_SPEC, read_stored, spec_text
from fairslice.core.pools.model import PoolLimits
from tests.core.pools.objects import NOW, policy, pool


def guarantees(made, capacity=100, now=NOW):
    return {name: made.limits(capacity, now)[name].guarantee_gpus for name in made.pools}


@pytest.mark.parametrize(
    ("written", "gpus"),
    [(30, 30), (0.5, 0.5), ("0.5", 0.5), (" 30 ", 30), ("30%", 2.4), ("12.5 %", 1), (0, 0)],
)
def test_a_figure_is_a_number_in_quotes_or_not_or_a_part_of_the_cluster(written, gpus):
    terms = policy(pool("a", guarantee=written, maximum=written, weight="3")).limits(8, NOW)
    assert terms["a"] == PoolLimits(None, gpus, 3, gpus)


@pytest.mark.parametrize("spec", [{}, {"maximum": -1}, {"maximum": "-1"}, {"maximum": None, "parent": ""}])
def test_a_pool_that_says_nothing_is_like_the_default_one(spec):
    terms = policy(pool("a", **spec)).limits(8, NOW)
    assert terms == dict.fromkeys(["a", "default"], PoolLimits(None, 0, 1, math.inf))


def during(**schedule):
    return {"schedules": [{"timeZone": "UTC", "weight": 2, **schedule}]}


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"guarentee": 3}, "spec.guarentee: unknown key; did you mean 'guarantee'?"),
        ({"guarantee": 30, "maximum": 20}, "spec.maximum: 20 is below the guarantee, 30"),
        ({"guarantee": "30%", "maximum": "20%"}, "spec.maximum: 20% is below the guarantee, 30%"),
        ({"guarantee": "30%", "maximum": 0}, "spec.maximum: 0 is below"),
        *(
            ({"guarantee": bad}, "spec.guarantee: ")
            for bad in (-1, "101%", "0,5", True, "nan", math.inf, [3])
        ),
        ({"maximum": -2}, "or -1 for none"),
        ({"weight": 0}, "give it a maximum"),
        ({"weight": "50%"}, "spec.weight: '50%' is not a number"),
        ({"namespaces": "vision"}, "spec.namespaces: 'vision' is not a list"),
        ({"namespaces": ["ok", "Vision"]}, "spec.namespaces[1]: 'Vision' cannot name a namespace"),
        ({"namespaces": [2024]}, "put the name in quotes"),
        ({"parent": "a"}, "spec.parent: makes a cycle of parents, a -> a"),
        (during(timeZone="Europe/Paree"), "spec.schedules[0].timeZone: 'Europe/Paree' is not a time zone"),
        (during(timeZone=None), "spec.schedules[0].timeZone: missing"),
        (during(days=["Mon-Fry"]), "spec.schedules[0].days[0]: 'Mon-Fry' is not a day"),
        (during(days=[]), "names no day"),
        (during(hours="9-25"), "spec.schedules[0].hours: '9-25' is not a span"),
        (during(hours="9-09:00"), "ends when it starts"),
        (during(weight=None), "changes nothing"),
        (during(guarantee=9) | {"maximum": 8}, "spec.schedules[0].guarantee: 9 is above the maximum, 8"),
    ],
)
def test_a_mistake_is_named_with_its_field_and_only_its_pool_is_left_out(spec, said):
    made, (mistake,) = read_policy([pool("b"), pool("a", **spec)])
    assert (mistake.place, mistake.pool, list(made.pools)) == (1, "a", ["b"])
    assert said in str(mistake)


def test_every_member_of_a_cycle_is_told_so_whichever_closed_it():
    _, mistakes = read_policy([pool("a", parent="b"), pool("b", parent="a"), pool("leaf", parent="a")])
    assert [(each.pool, "cycle" in each.cause) for each in mistakes] == [("a", True), ("b", True)]


def changed(name, accepted, **spec):
    return pool(name, **spec) | {"status": {ACCEPTED_SPEC: spec_text(pool(name, **accepted))}}


@pytest.mark.parametrize(
    ("a", "b", "parents"),
    [
        # b closes a cycle; with the spec that a has kept; or with one that was accepted at another time.
        (changed("a", {"parent": "b"}, parent="b"), changed("b", {}, parent="a"), {"a": "b", "b": None}),
        (changed("a", {"parent": "b"}, wieght=1), changed("b", {}, parent="a"), {"a": "b", "b": None}),
        (
            changed("a", {"parent": "b"}, wieght=1),
            changed("b", {"parent": "a"}, parent="a"),
            {"a": None, "b": None},
        ),
        (changed("a", {"wieght": 1}, wieght=1), pool("b", wieght=1) | {"status": {ACCEPTED_SPEC: "{"}}, {}),
    ],
)
def test_accepted_specs_stand_in_for_mistaken_ones_and_never_make_a_cycle(a, b, parents):
    made, mistakes = read_stored([a, b])
    assert {name: each.parent for name, each in made.pools.items()} == parents
    assert [(each.place, each.pool) for each in mistakes] == [(0, "a"), (1, "b")]


_KEYS = "spec parent namespaces guarantee weight maximum schedules days hours timeZone".split()  # noqa: SIM905
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "9-5", "UTC", "3%"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(_KEYS), inner, max_size=4),
    max_leaves=8,
)


@given(_VALUES)
def test_any_json_is_either_a_usable_pool_or_a_mistake(value):
    for each in (value, pool("a") | {"spec": value}, pool("a", schedules=[value])):
        made, mistakes = read_policy([each])
        assert bool(made) != bool(mistakes)
        assert all(0 <= t.guarantee_gpus <= t.maximum_gpus for t in made.limits(8, NOW).values())


FAMILY = [
    pool("dept", guarantee=30),
    pool("a", parent="dept", guarantee=40),
    pool("b", parent="dept"),
    pool("b1", parent="b", guarantee="20%"),
]


def test_children_shrink_alike_to_fit_their_parent_and_are_told():
    made = policy(*FAMILY)
    assert guarantees(made) == {"dept": 30, "a": 20, "b": 10, "b1": 10}
    assert {(each.pool, each.reason) for each in made.shortfalls(100, NOW)} == {
        (name, WarningReason.GUARANTEE_REDUCED) for name in ("a", "b", "b1")
    }


def test_pools_may_be_created_and_deleted_in_any_order():
    for count in range(len(FAMILY)):
        for some in itertools.combinations(FAMILY, count):
            terms = policy(*some).limits(100, NOW)
            assert all(each.parent in (None, *terms) for each in terms.values())


def test_a_pool_whose_parent_is_gone_stands_alone_with_its_own_figures():
    made = policy(*FAMILY[1:])
    assert made.limits(100, NOW)["a"] == PoolLimits(None, 40, 1, math.inf)
    assert [(each.pool, each.reason) for each in made.doubts()] == [
        (n, WarningReason.PARENT_MISSING) for n in "ab"
    ]


def test_a_maximum_wins_over_a_guarantee_in_another_unit():
    made = policy(pool("a", guarantee="50%", maximum=10))
    assert (guarantees(made, 10), guarantees(made, 100)) == ({"a": 5}, {"a": 10})
    assert [each.reason for each in made.shortfalls(100, NOW)] == [WarningReason.GUARANTEE_REDUCED]


def test_guarantees_above_the_capacity_stand_but_are_doubted():
    made = policy(pool("a", guarantee=6), pool("b", guarantee=4), pool("none"))
    assert guarantees(made, 8) == {"a": 6, "b": 4, "none": 0}
    assert [(each.pool, each.reason) for each in made.shortfalls(8, NOW)] == [
        (name, WarningReason.OVER_CAPACITY) for name in "ab"
    ]
    assert not list(made.shortfalls(10, NOW))


SHARED = [pool("x", namespaces=["one", "two", "y"]), pool("y", namespaces=["two", "y"])]


@pytest.mark.parametrize(
    ("namespace", "label", "chosen"),
    [("one", None, "x"), ("two", "y", "y"), ("y", None, "y"), ("y", "x", "x"), ("other", None, "default")],
)
def test_a_pod_gets_the_pool_that_it_names_or_else_the_evident_one(namespace, label, chosen):
    assert policy(*SHARED).pool_of(namespace, label) == chosen


@pytest.mark.parametrize(
    ("namespace", "label", "said"),
    [
        ("one", "y", "pool 'y' does not name namespace one: set the label fairslice.io/pool to x"),
        ("one", "default", "does not name"),  # or it could escape its maximum
        ("other", "x", "does not name"),
        ("one", "z", "does not exist"),
        ("two", None, "has several pools: set the label fairslice.io/pool to x or y"),
    ],
)
def test_a_namespace_can_use_only_the_pools_that_name_it(namespace, label, said):
    with pytest.raises(InputError, match=said):
        policy(*SHARED).pool_of(namespace, label)


def test_with_no_pool_a_label_neither_fails_a_pod_nor_wins_it_a_pool():
    assert not policy()
    assert policy().pool_of("one", "mine") == "default"


@pytest.mark.parametrize(
    ("days", "hours", "moment", "holds"),
    [
        (["Mon-Fri"], "9-18", "2026-03-27T08:00Z", True),  # Friday, 09:00 in winter
        (["Mon-Fri"], "9-18", "2026-03-27T07:59Z", False),
        (["Mon-Fri"], "9-18", "2026-03-27T17:00Z", False),
        (["Mon-Fri"], "9-18", "2026-03-28T12:00Z", False),
        (["Mon-Fri"], "9-18", "2026-03-30T07:00Z", True),  # Monday, 09:00 in summer
        (["friday"], "22:30-06:00", "2026-03-27T21:30Z", True),
        (["friday"], "22:30-06:00", "2026-03-28T04:59Z", True),  # Saturday, but still Friday's night
        (["friday"], "22:30-06:00", "2026-03-27T04:00Z", False),  # Thursday's night
        (["Sat-Mon"], None, "2026-03-30T21:59Z", True),
        (["Sat-Mon"], None, "2026-03-30T22:00Z", False),
        (None, "18-0", "2026-03-27T22:59Z", True),
        (None, "2-3", "2026-03-29T01:00Z", False),  # the hour that is skipped
        (None, "2-3", "2026-10-25T00:30Z", True),  # the hour that comes twice
        (None, "2-3", "2026-10-25T01:30Z", True),
    ],
)
def test_a_schedule_follows_the_clock_on_the_wall(days, hours, moment, holds):
    made = policy(pool("a", **during(days=days, hours=hours, timeZone="Europe/Berlin", guarantee="30%")))
    assert guarantees(made, now=datetime.fromisoformat(moment)) == {"a": 30 if holds else 0}


def test_the_first_schedule_that_holds_applies_and_keeps_the_figures_that_it_does_not_name():
    schedules = [
        {"timeZone": "UTC", "hours": hours, "weight": n + 2} for n, hours in enumerate(["1-2", "9-18", None])
    ]
    made = policy(pool("a", guarantee=5, maximum=9, schedules=schedules))
    assert made.limits(100, NOW)["a"] == PoolLimits(None, 5, 3, 9)


def test_a_selector_takes_the_matching_namespaces_that_no_pool_names():
    rules = [{"key": "tier", "operator": "NotIn", "values": ["test"]}]
    selector = {"matchLabels": {"team": "v"}, "matchExpressions": rules}
    made = policy(pool("vision", namespaceSelector=selector), pool("old", namespaces=["named"]))
    labels = {
        "new": {"team": "v"},
        "named": {"team": "v"},
        "trial": {"team": "v", "tier": "test"},
        "bare": {},
    }
    pools = {name: made.among(labels).pool_of(name, None) for name in labels}
    assert pools == {"new": "vision", "named": "old", "trial": "default", "bare": "default"}


@pytest.mark.parametrize(
    ("selector", "said"),
    [
        ({"team": "v"}, "namespaceSelector.team: unknown key"),
        ("team=v", "is not a map"),
        ({"matchLabels": {"gpu": True}}, "put it in quotes"),
        ({"matchExpressions": [{"key": "a", "operator": "in", "values": ["b"]}]}, "write one of In"),
        ({"matchExpressions": [{"key": "a", "operator": "In"}]}, "need values"),
    ],
)
def test_a_mistaken_selector_is_refused_and_does_not_take_every_namespace(selector, said):
    made, mistakes = read_policy([pool("a", namespaceSelector=selector)])
    assert said in str(mistakes[0]) and not made
