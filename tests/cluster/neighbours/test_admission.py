"""Our webhooks between other systems', under a real API server."""

import json

import pytest

from hack.cluster.agent import SLICES
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until
from tests.cluster.deciding import deciding, gpu_node, plan_of, pod
from tests.cluster.neighbours import webhooks
from tests.core.pools.objects import pool

pytestmark = pytest.mark.cluster

VARIABLE = "NVIDIA_VISIBLE_DEVICES"


@pytest.fixture(scope="module")
def running(control_plane):
    with (
        deciding(control_plane, translate=["kai", "hami"]) as cluster,
        webhooks.serving(control_plane.sandbox, cluster.kubectl),
    ):
        yield cluster


@pytest.fixture
def plane(running):
    yield running
    print(running.logs())
    running.clear()
    assert "Traceback" not in running.logs()


def with_node(plane, **differences):
    """Returns once the webhook knows of it."""
    plane.add_nodes(gpu_node("n", 2, model="Fresh", **differences))
    trial = pod("p", {"gpu-memory": "1Gi"}, {"gpu-model": "Fresh"})
    wait_until("the webhook knows the node", lambda: "no node" not in plane.dry_run(trial)[1])


def among(item, *systems):
    item["metadata"]["labels"] |= webhooks.labels(*systems)
    return item


def by_container(item, read):
    spec = item["spec"]
    every = spec.get("initContainers", []) + spec["containers"] + spec.get("ephemeralContainers", [])
    return {each["name"]: read(each) for each in every}


def slices(container):
    return container["resources"].get("limits", {}).get(SLICES)


def visible(container):
    return [each.get("value") for each in container.get("env", []) if each["name"] == VARIABLE]


def test_only_the_container_with_slices_can_see_a_gpu(plane):
    with_node(plane)
    asks_for_all = {"image": "none", "env": [{"name": VARIABLE, "value": "all"}]}
    item = among(
        pod("p", {"gpu-memory": "6Gi"}, initContainers=[{"name": "unpack", "image": "none"}]), "linkerd"
    )
    item["spec"]["containers"][0] |= asks_for_all
    item["spec"]["containers"].append({"name": "upload", **asks_for_all})

    stored, warnings = plane.dry_run(item)
    assert by_container(stored, visible) == {"main": []} | {
        n: ["void"] for n in ("unpack", "linkerd-proxy", "upload")
    }
    assert "container main is dropped" in warnings and "container upload is dropped" in warnings

    plane.create(item)
    plane.kubectl("debug", "p", "--image=none", "--container=debugger", f"--env={VARIABLE}=all")
    assert by_container(plane.pods()["p"], visible)["debugger"] == ["void"]


@pytest.mark.parametrize(("injection", "value"), [("host-paths", ["void"]), ("envvar", [])])
def test_env_from_is_outranked_unless_the_node_itself_uses_the_variable(plane, injection, value):
    with_node(plane, injection=injection)
    item = pod("p", {"gpu-memory": "6Gi"})
    item["spec"]["containers"][0]["envFrom"] = [{"secretRef": {"name": "settings"}}]
    stored, warnings = plane.dry_run(item)
    assert (by_container(stored, visible)["main"], "envFrom" in warnings) == (value, not value)


@pytest.mark.parametrize("key", ["fairslice.io/fraction", "gpu-fraction"])
def test_a_proxy_that_a_mesh_puts_first_gets_no_gpu(plane, key):
    with_node(plane)
    item = among(pod("p"), "linkerd")
    item["metadata"]["annotations"][key] = "0.5"
    assert by_container(plane.dry_run(item)[0], slices) == {"linkerd-proxy": None, "main": "32"}


def test_a_tracers_list_is_refused_only_where_it_would_be_hidden(plane):
    item = among(pod("p", {"gpu-memory": "4Gi"}), "datadog")
    with_node(plane)
    assert by_container(plane.dry_run(item)[0], slices) == {"tracer-setup": None, "main": "16"}
    plane.add_nodes(gpu_node("old", 1, injection="host-paths"))
    assert wait_until("it is refused", lambda: plane.refusal(item)).count(
        "/etc/ld.so.preload, which on node old"
    )


def test_a_user_namespace_is_refused_where_gpus_are_asked_for_by_mounts(plane):
    with_node(plane, injection="volume-mounts")
    assert "/dev/null" in plane.refusal(pod("p", {"gpu-memory": "4Gi"}, hostUsers=False))


@pytest.mark.parametrize("key", ["fairslice.io/slices", "fairslice.io/gpu-memory"])
def test_a_request_that_a_later_webhook_adds_is_refused_and_the_advice_works(plane, key):
    item = among(pod("p"), "kyverno")
    item["metadata"]["annotations"]["example.com/add"] = key
    assert "give the pod the label fairslice.io/gpu-pod=true" in plane.refusal(item)
    item["metadata"]["labels"]["fairslice.io/gpu-pod"] = "true"
    stored, _ = plane.dry_run(item)
    assert (stored["spec"]["schedulerName"], by_container(stored, slices)) == ("fairslice", {"main": "16"})


@pytest.mark.parametrize("how", ["--server-side=false", "--server-side"])
def test_an_unchanged_manifest_can_be_applied_again_and_a_changed_request_cannot(plane, how):
    with_node(plane)
    own = {"tolerations": [{"key": "mine", "operator": "Exists"}]}
    size = pod("size", {"gpu-memory": "4Gi"}, schedulerName="lab-user-scheduler", **own)
    size["spec"]["containers"][0]["env"] = [{"name": VARIABLE, "value": "all"}, {"name": "A", "value": "b"}]
    part = among(
        pod("part", settings={"fraction": 0.5, "containers": '{"main": {"time-share": 0.1}}'}), "linkerd"
    )
    kai, hami = (
        pod("kai", schedulerName="kai-scheduler"),
        pod("hami", {"nvidia.com/gpu": 1, "nvidia.com/gpumem": 999}),
    )
    kai["metadata"]["annotations"]["gpu-fraction"] = "0.25"

    def apply(*items):
        plane.kubectl("apply", how, "--filename=-", stdin="\n".join(map(json.dumps, items)))
        return {
            name: (each["spec"], each["metadata"]["annotations"].get("fairslice.io/containers"))
            for name, each in plane.pods().items()
        }

    apply(size, part, kai, hami)
    plane.wait_for_bound(dict.fromkeys(["size", "part", "kai", "hami"], 1))
    before = apply(among(pod("size", {"gpu-memory": "4Gi"})) | {"spec": size["spec"]})
    assert apply(size, part, kai, hami) == before
    assert json.loads(before["part"][1]) == {"main": {"time-share": 0.1, "fraction": "0.5"}}

    size["spec"]["containers"][0]["resources"]["limits"]["fairslice.io/gpu-memory"] = "8Gi"
    with pytest.raises(CommandError, match=r"Forbidden|is invalid"):
        apply(size)


def test_a_known_scheduler_is_taken_over_and_the_refusal_of_another_names_the_setting(plane):
    plane.create(pool("search", namespaces=["default"]))
    other = pod("p", {"gpu-memory": "4Gi"}, schedulerName="volcano")
    assert "controller.config.takeOverSchedulers" in wait_until("it is refused", lambda: plane.refusal(other))
    stored, warnings = plane.dry_run(pod("p", {"gpu-memory": "4Gi"}, schedulerName="lab-user-scheduler"))
    assert (stored["spec"]["schedulerName"], len(stored["spec"]["schedulingGates"])) == ("fairslice", 1)
    assert "in place of 'lab-user-scheduler'" in warnings


def test_under_a_quota_a_fraction_gets_exactly_the_slices_that_are_counted(plane):
    plane.add_nodes(gpu_node("small", 2, slices=59), gpu_node("large", 1, "NVIDIA H100", 317))
    plane.kubectl("create", "quota", "gpus", f"--hard=requests.{SLICES}=1000")
    try:
        whole = pod("p", settings={"fraction": 1})
        wait_until(
            "it is known",
            lambda: not plane.refusal(whole) and "the fraction is of a" in plane.dry_run(whole)[1],
        )
        plane.create(*(pod(f"whole-{number}", settings={"fraction": 1}) for number in range(3)))
        plane.wait_for_condition("whole-2", "PodScheduled", "Unschedulable")
        assert {each["spec"]["nodeName"] for each in plane.bound().values()} == {"small"}
    finally:
        plane.kubectl("delete", "quota", "gpus")
        wait_until("it is forgotten", lambda: "exact" not in str(plane.dry_run(whole)[0]))


@pytest.mark.parametrize("pools", [[], [pool("search", namespaces=["default"])]], ids=["no pools", "pools"])
def test_a_fraction_made_with_no_nodes_runs_on_cards_of_any_size(plane, pools):
    plane.create(*pools, *(pod(f"half-{number}", settings={"fraction": 0.5}) for number in range(5)))
    plane.add_nodes(gpu_node("small", 1, slices=59), gpu_node("large", 1, "NVIDIA H100", 317))
    plane.wait_for_bound({"half": 4})
    planned = sorted(plan_of(each)["places"][0]["slices"] for each in plane.bound().values())
    assert planned == [29, 29, 158, 158]
