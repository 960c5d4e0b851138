from dataclasses import replace

from fairslice.core.allocation.owners import (
    Listing,
    configure,
    forgotten,
    identify,
    listed_owners,
    seems_over,
)
from fairslice.core.requests.pods import Container, Pod
from fairslice.core.shares import Share
from fairslice.core.tenants.tenant import Owner
from tests.tenants import tenant_of_slices

SLICES = ("A::0", "A::1")
LISTED = Owner("ns", "pod", "main")
BOUND = replace(LISTED, pod_uid="uid")
POD = Pod("ns", "pod", "uid", {"main": Container(2), "init": Container(2, "c0ffee")}, started_s=1000)


def tenant(serial=1, **more):
    return tenant_of_slices(f"t{serial}", serial, 1000, SLICES, 0.25, Share.of_time(0.25), **more)


def annotated(**values):
    return replace(POD, annotations={f"fairslice.io/{k.replace('_', '-')}": v for k, v in values.items()})


def test_reused_slices_belong_to_their_latest_tenant():
    assert listed_owners([tenant(2), tenant(1)], Listing({LISTED: SLICES}, 2), {"t1", "t2"}) == {"t2": LISTED}


def test_a_listing_older_than_the_tenant_names_nobody():
    assert listed_owners([tenant(1), tenant(2)], Listing({LISTED: SLICES}, 1), {"t1", "t2"}) == {}


def test_a_new_pod_does_not_get_the_settings_of_its_predecessor_of_the_same_name():
    (named,) = identify([tenant(1, owner=BOUND), tenant(2)], {"t2": LISTED}, [POD], {})
    assert named.owner == LISTED
    (bound,) = identify([tenant(1, owner=BOUND), named], {}, [replace(POD, uid="next")], {})
    assert bound.owner.pod_uid == "next"


def test_an_init_container_is_known_by_its_cgroup_under_any_layout():
    for cgroup in (
        "0::/kubepods.slice/cri-containerd-c0ffee.scope",
        "4:memory:/kubepods/pod1/c0ffee",
        "0::/../c0ffee",
    ):
        (found,) = identify([tenant()], {}, [POD], {"t1": cgroup})
        assert found.owner == Owner("ns", "pod", "init", "uid")
    assert not list(identify([tenant()], {}, [POD], {"t1": "0::/user.slice"}))


def test_a_bad_annotation_never_means_unlimited():
    held, warning = configure(tenant(), annotated(time_limit="half"), "main")
    assert held.share.limit == 0.25
    assert "time-limit is 'half'" in warning.message

    good, _ = configure(tenant(), annotated(time_limit="0.5"), "main")
    assert configure(good, annotated(time_limit="half"), "main")[0] == good


def test_a_pod_cannot_promise_itself_more_time_than_it_has_memory():
    cut, warning = configure(tenant(), annotated(time_share="0.9"), "main")
    assert (cut.share, warning.reason) == (Share.of_time(0.25), "TimeShareReduced")


def test_whole_gpus_are_intercepted_until_their_pod_is_known_to_set_no_limit():
    whole = replace(tenant(), memory_part=1)
    assert whole.intercepted
    assert not configure(whole, POD, "main")[0].intercepted
    assert configure(whole, annotated(time_limit="0.5"), "main")[0].intercepted
    assert configure(whole, annotated(time_limit="half"), "main")[0].intercepted


def test_a_tenant_is_over_when_its_pod_has_ended_or_gone():
    owned = tenant(owner=BOUND)
    assert not seems_over(owned, {"uid": POD}, set(), 9999)
    assert seems_over(owned, {"uid": replace(POD, ended=True)}, set(), 1001)
    assert seems_over(owned, {"next": replace(POD, uid="next")}, set(), 1001)


def test_an_unidentified_tenant_lasts_only_while_a_pod_that_began_with_it_might_own_it():
    assert not seems_over(tenant(), {}, set(), 1001)
    assert not seems_over(tenant(), {"uid": POD}, set(), 9999)
    assert seems_over(tenant(), {"uid": replace(POD, started_s=1)}, set(), 9999)
    assert seems_over(tenant(), {}, set(), 9999)


def test_a_tenant_of_no_known_pod_is_forgotten_only_between_two_that_the_kubelet_remembers():
    tenants = [tenant(1), tenant(2), tenant(3, owner=LISTED), tenant(4, owner=BOUND), tenant(5), tenant(6)]
    assert forgotten(tenants, {"t1", "t5"}) == {"t2", "t3"}
    assert forgotten(tenants, {"t1", "t2", "t5"}) == {"t3"}
    assert not forgotten(tenants, {"t5", "t6"})  # the checkpoint was lost
    assert not forgotten(tenants, {"t1", "another's"})  # or is not yet written
    assert not forgotten(tenants, ())


def test_a_container_that_has_its_tenant_keeps_no_other_alive():
    assert seems_over(tenant(owner=LISTED), {"uid": POD}, {BOUND}, 9999)


def test_of_two_tenants_that_bore_one_name_the_newer_is_the_living_pods():
    (bound,) = identify([tenant(1, owner=LISTED), tenant(2, owner=LISTED)], {}, [POD], {})
    assert (bound.name, bound.owner) == ("t2", BOUND)


def test_a_good_limit_holds_beside_a_bad_annotation():
    assert (
        configure(tenant(), annotated(time_limit="0.1", latency_sensitive="yes"), "main")[0].share.limit
        == 0.1
    )
