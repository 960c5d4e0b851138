"""How a node finds the plan of a container that the kubelet does not name, and what it takes from it."""

from dataclasses import replace

import pytest

from fairslice.core.allocation.owners import configure
from fairslice.core.allocation.plans import PLAN, PodPlan, under_admission
from fairslice.core.allocation.slices import check, count_by_gpu, follow, slice_ids
from fairslice.core.errors import InputError
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner
from tests.tenants import tenant_of_slices

PLAN_1 = (
    '{"version":1,"places":[{"containers":["main"],"gpus":["A"],"slices":4,"timePpm":600000}],'
    '"timeShares":{"main":0.6},"pool":"research","poolWeight":3.0,"gang":"g","gangSize":2}'
)


def pod(name, **containers):
    return Pod(
        "ns",
        name,
        name,
        {each: Container(size, kind=each if each == "init" else "app") for each, size in containers.items()},
    )


def found(count, listed, pods, served=()):
    listing = {Owner("ns", *key.split("/")): ids for key, ids in listed.items()}
    return [f"{owner.pod}/{owner.container}" for _, owner in under_admission(count, listing, pods, served)]


def test_it_is_the_listed_container_of_that_size_with_no_slices_yet():
    pods = [
        pod("old", main=4),
        pod("new", a=8, b=4, c=4),
        pod("next", main=4),
        replace(pod("refused", main=4), ended=True),
    ]
    listed = {"old/main": ["x"], "new/a": ["y"], "new/b": [], "new/c": [], "refused/main": []}
    assert found(4, listed, pods) == ["new/b"]


def test_an_init_container_is_a_candidate_only_until_it_is_served_or_its_pod_starts():
    first, listed = pod("p", init=4, main=0), {"p/main": []}
    assert found(4, listed, [first]) == ["p/init"]
    assert found(4, listed, [first], [Owner("ns", "p", "init", "p")]) == []
    assert found(4, listed, [replace(first, started_s=1)]) == []


def test_only_a_plan_spreads_a_container_over_parts_of_gpus():
    capacity, available = {"A": 8, "B": 8}, slice_ids("A", 8) + slice_ids("B", 3)
    assert follow(["A", "B"], available, [], 8) is None
    ids = follow(["A", "B"], available, [], 6)
    assert count_by_gpu(ids) == {"A": 3, "B": 3}
    check(ids, capacity, planned=True)
    with pytest.raises(InputError):
        check(ids, capacity)


def test_a_plan_of_version_1_opens_whole_and_grants_its_share_only_on_its_own_gpu():
    planned = replace(pod("p", main=4), annotations={PLAN: PLAN_1, "fairslice.io/time-share": "0.6"})
    plan = PodPlan.of(planned)
    assert plan.text() == PLAN_1
    for gpu, guarantee in ("A", 0.6), ("B", 0.1):
        tenant = tenant_of_slices("t", 1, 0, tuple(slice_ids(gpu, 4)), 0.1, Share.of_time(0.1))
        share = configure(tenant, planned, "main", plan)[0].share
        assert (share.guarantee, share.pool, share.pool_weight) == (guarantee, "research", 3)


@pytest.mark.parametrize(
    "text", ["", "{}", "[]", PLAN_1.replace('"version":1', '"version":2'), PLAN_1.replace("0.6", "7")]
)
def test_a_plan_that_cannot_be_read_is_no_plan(text):
    assert PodPlan.of(replace(pod("p", main=4), annotations={PLAN: text})) is None
