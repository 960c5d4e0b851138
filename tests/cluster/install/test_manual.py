"""The examples run, and a cluster accepts the manual's objects and its kubectl and helm commands."""

import shlex
from string import Template

import pytest
import yaml

from fairslice.core.allocation.plans import PLAN, PodPlan
from hack.cluster import helm, images
from hack.cluster.control_plane import KUBECONFIG
from hack.cluster.kubectl import listing
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until
from tests import manual
from tests.cluster.pods import PROGRAM_SOURCE, Namespace, filled, fresh_namespace

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("agent")]

EXAMPLES = helm.CHART.parent / "examples"
RUN_AS_THEY_ARE = {"first-pod", "tinygrad"}  # by test_lifecycle.py and test_tinygrad.py
# The slices of each pod that an example makes, on two cards of 63.
SIZES = {"notebook": [16], "vllm-and-trainer": [24, 32], "gang": [63, 63], "two-pools": [31, 31, 31]}
POOL_KEYS = {"guarantee", "maximum", "namespaces", "parent", "schedules", "weight"}


@pytest.fixture(scope="module")
def agent(agent_on):
    controller = {"replicas": 1, "config": {"translate": ["kai", "hkube", "hami"]}}
    return agent_on("2x16Gi", mode="controller", values={"controller": controller})


def pod_spec(item):
    spec = item.get("spec", {})
    return spec.get("template", item).get("spec", {})


def pools_have_status(cluster):
    return all("status" in each for each in cluster.kubectl.list("pools"))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({path.stem for path in EXAMPLES.iterdir()} - RUN_AS_THEY_ARE))
def test_each_pod_of_an_example_gets_its_memory(cluster, name):
    objects = list(yaml.safe_load_all((EXAMPLES / f"{name}.yaml").read_text()))
    with fresh_namespace(cluster, profile="baseline") as home:
        for item in objects:
            for container in pod_spec(item).get("containers", []):
                container.update(
                    image=images.BASE, command=["python3", "-c", PROGRAM_SOURCE], args=["fill", "wait"]
                )
                place = item["metadata"].setdefault("namespace", home.name)
            if item["kind"] == "Service":
                item["metadata"]["namespace"] = home.name
        namespace = Namespace(cluster, place)
        try:
            for item in objects:
                namespace.kubectl.apply(item)
                wait_until("the controller knows the pools", lambda: pools_have_status(cluster))
            wait_until("its pods run", lambda: len(namespace.undisturbed()) == len(SIZES[name]))
            pods = namespace.kubectl.list("pods")
            reports = [namespace.report(pod["metadata"]["name"]) for pod in pods]
            assert sorted(reports, key=lambda report: report["total_mib"]) == list(map(filled, SIZES[name]))
            plans = [PodPlan.model_validate_json(pod["metadata"]["annotations"][PLAN]) for pod in pods]
            assert {plan.pool for plan in plans} == {"research" if name == "two-pools" else "default"}
        finally:
            namespace.kubectl(
                "delete", "--wait=false", "--ignore-not-found", "--filename=-", stdin=listing(objects)
            )
            namespace.delete()


def whole(document):
    """The manual often shows only the lines of a pod or a Pool that matter."""
    if POOL_KEYS & document.get("spec", {}).keys():
        item = {"apiVersion": "fairslice.io/v1alpha1", "kind": "Pool", **document}
    else:
        item = {"apiVersion": "v1", "kind": "Pod", **document}
    item["metadata"] = {"name": "example", **item.get("metadata", {})}
    item["metadata"].pop("namespace", None)
    if item["kind"] == "Pod":
        item.setdefault("spec", {}).setdefault("containers", [{}])
    for container in pod_spec(item).get("containers", []):
        container.update({"name": "main", "image": "none", **container})
    return item


@pytest.mark.parametrize("block", manual.yaml_for("cluster"), ids=str)
def test_the_api_server_and_the_webhook_accept_the_manuals_objects(cluster, block):
    objects = listing(map(whole, block.documents()))

    assert "created" in cluster.kubectl("create", "--dry-run=server", "--filename=-", stdin=objects)


def harmless(words):
    """The command in a form that changes nothing and waits for nothing."""
    program, *arguments = (Template(word).safe_substitute(IMAGE="fairslice", VERSION="1") for word in words)
    verbs = set(arguments[:3])
    if program == "helm" and verbs & {"install", "upgrade"}:
        arguments = ["upgrade" if word == "install" else word for word in arguments]
        return [program, *arguments, "--dry-run=server"]
    if verbs & {"annotate", "apply", "create", "label", "patch"} and "-" not in arguments:
        return [program, *arguments, "--dry-run=server"]
    if verbs & {"describe", "get"} and not {"-w", "--watch"} & set(arguments):
        return [program, *arguments]
    return [program, *arguments, "--help"]  # which still refuses an unknown flag


@pytest.mark.parametrize("words", manual.commands("kubectl", "helm"), ids=shlex.join)
def test_the_cluster_understands_the_manuals_command(cluster, words):
    try:
        cluster.sandbox.run("env", f"--chdir={manual.CHECKOUT}", f"KUBECONFIG={KUBECONFIG}", *harmless(words))
    except CommandError as error:
        # The names of the reader's own objects and files are made up, and no other system's CRDs are here.
        is_foreign = "have a resource type" in str(error) and words[2].count(".") > 1
        if not (is_foreign or "(NotFound)" in str(error) or "does not exist" in str(error)):
            raise
