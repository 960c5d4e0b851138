"""What pods of other systems become."""

import copy
import json
from collections import Counter
from dataclasses import replace

import pytest

from fairslice.core.ecosystem import translation
from fairslice.core.ecosystem.related import Reference, Related
from fairslice.core.ecosystem.translation import Destination
from fairslice.core.errors import InputError
from fairslice.core.placement.model import GpuType
from fairslice.core.pool_specs.policy import read_policy
from fairslice.core.requests.mutable_pod import PriorityClass
from fairslice.core.requests.request import GANG, POOL, PREEMPTIBLE, RESOURCE
from fairslice.core.scheduling.admission import admit
from fairslice.core.scheduling.demand import demand_of, parse_gang
from fairslice.kube.pod_drafts import read_draft, write_spec
from fairslice.kube.pods import read_pod
from tests.core.ecosystem.workloads import (
    COSCHEDULING_GROUP,
    VOLCANO_GROUP,
    hkube_pod,
    kai_pod,
    nvidia,
    osmo_group,
    owner,
    pod,
    pod_group,
)
from tests.core.pools.objects import pool

T4, A100 = GpuType("Tesla T4", 59), GpuType("NVIDIA A100-SXM4-40GB", 157)
SMALL_MIG = GpuType("NVIDIA A100-SXM4-40GB MIG 1g.5gb", 18, 142_857)
LARGE_MIG = GpuType("NVIDIA A100-SXM4-40GB MIG 3g.20gb", 77, 428_571)
CARDS = Counter([T4, A100, SMALL_MIG, LARGE_MIG])
PRODUCT, QUEUE = "nvidia.com/gpu.product", "kai.scheduler/queue"
PREEMPTIBILITY = "kai.scheduler/preemptibility"
CLASSES = {"corp": PriorityClass("corp", 1000), "train": PriorityClass("train", 50)}


class Admitted:
    """A pod after the webhook. A second review must change nothing."""

    def __init__(self, item, *owners, group=None, unread=(), **differences):
        target = replace(Destination(cards=CARDS, node_labels=()), **differences)
        self.draft, stored = self._review(item, target, Related(owners, group, CLASSES, unread))
        assert self._review(stored, target, Related())[1] == stored
        self.spec, self.labels = stored["spec"], stored["metadata"]["labels"]
        self.gang = parse_gang(self.labels, self.draft.annotations)
        self.parts = demand_of(read_pod(stored), CARDS).parts
        self.said = " | ".join(translation.stored_warnings(self.draft.annotations))

    @staticmethod
    def _review(item, target, related):
        item = copy.deepcopy(item)
        draft = read_draft(item["metadata"]["namespace"], item)
        translation.translate(draft, target, related)
        admit(draft, target.cards, target.policy)
        write_spec(draft, item["spec"])
        item["metadata"] |= {"labels": draft.labels, "annotations": draft.annotations, "uid": "u"}
        return draft, item

    @property
    def slices(self):
        """On each kind of card that could hold it."""
        (part,) = self.parts
        sizes = {card: part.slices_on(card.slices) for card in CARDS if part.accepts(card)}
        return part.gpus, {card: size for card, size in sizes.items() if size <= card.slices}


def affinity(*terms):
    terms = [
        {"matchExpressions": [dict(zip(("key", "operator", "values"), rule, strict=False)) for rule in term]}
        for term in terms
    ]
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}


@pytest.mark.parametrize("system", ["nvidia", "hami"])
@pytest.mark.parametrize("count", [1, 3])
def test_a_plain_request_is_whole_gpus_of_any_size(system, count):
    made = Admitted(pod(limits=nvidia(gpu=count, hostdev=1)), systems=[system])
    assert (made.slices, made.spec["schedulerName"], made.said) == (
        (count, {T4: 59, A100: 157}),
        "fairslice",
        "",
    )
    assert made.draft.limits["main"].keys() == {RESOURCE, "nvidia.com/hostdev"}


@pytest.mark.parametrize(("count", "systems"), [(0, ["nvidia"]), (1, ["kai", "hkube", "volcano"])])
def test_a_request_for_no_gpu_or_with_no_translation_stays(count, systems):
    made = Admitted(pod(limits=nvidia(gpu=count)), systems=systems)
    assert (made.draft.limits, made.spec["schedulerName"]) == (
        {"main": nvidia(gpu=count)},
        "default-scheduler",
    )


@pytest.mark.parametrize(
    ("choice", "cards"),
    [
        ({"nodeSelector": {PRODUCT: "Tesla-T4", "zone": "a"}}, {T4: 59}),
        ({"affinity": affinity([(PRODUCT, "In", ["NVIDIA-A100-SXM4-40GB", "NVIDIA-L4"])])}, {A100: 157}),
        ({"affinity": affinity([(PRODUCT, "NotIn", ["Tesla-T4"]), ("zone", "Exists")])}, {A100: 157}),
        ({"nodeSelector": {PRODUCT: "NVIDIA-A100-SXM4-40GB-MIG-3g.20gb"}}, {LARGE_MIG: 77}),
    ],
)
def test_a_choice_of_product_becomes_one_of_model_and_other_rules_stay(choice, cards):
    made = Admitted(pod(limits=nvidia(gpu=1), **choice))
    assert made.slices == (1, cards)
    assert PRODUCT not in json.dumps(made.spec)
    assert ("zone" in json.dumps(made.spec)) == ("zone" in json.dumps(choice))


def test_a_choice_of_product_stays_where_our_nodes_have_the_label():
    made = Admitted(pod(limits=nvidia(gpu=1), nodeSelector={PRODUCT: "Tesla-T4"}), node_labels={PRODUCT})
    assert made.spec["nodeSelector"] == {PRODUCT: "Tesla-T4"}


def test_a_mig_resource_is_a_whole_instance_of_that_profile():
    assert Admitted(pod(limits={"nvidia.com/mig-1g.5gb": "1"})).slices == (1, {SMALL_MIG: 18})


@pytest.mark.parametrize(
    ("item", "said"),
    [
        (pod(limits={"nvidia.com/gpu.shared": "1"}), "no size: ask for the part that it needs"),
        (pod(limits=nvidia(gpu=1), nodeSelector={PRODUCT: "Tesla-T4-SHARED"}), "remove the selector"),
        (pod(limits=nvidia(gpu=1), nodeSelector={"nvidia.com/gpu.memory": "15360"}), "Feature Discovery"),
        (pod(limits=nvidia(gpu=1), affinity=affinity(*[[(PRODUCT, "In", [n])] for n in "ab"])), "several"),
        (pod(limits={"nvidia.com/mig-2g.10gb": "1"}), "create one, or ask for its size"),
        (pod(limits={"nvidia.com/mig-1g.5gb": "2"}), "ask for one"),
        (pod(limits=nvidia(gpu=17)), "16 is the most"),
        (pod(limits=nvidia(gpu=0.5)), "write a whole number"),
        (pod(limits=nvidia(gpu=2), annotations={"fairslice.io/gpus": "1"}), "differs from its"),
        (kai_pod(annotations={"gpu-fraction": "0.5"}), "in two ways"),
        (kai_pod(annotations={"pod-group-name": "late"}), "create that before its pods"),
        (kai_pod(labels={PREEMPTIBILITY: "never"}), "write preemptible or non-preemptible"),
        (pod(limits={"volcano.sh/vgpu-number": "1"}, schedulerName="volcano"), "fairslice.io/gpu-memory"),
        (pod(limits=nvidia(gpu=1), annotations={"nvidia.com/use-gpuuuid": "GPU-1"}), "choose by"),
    ],
)
def test_what_cannot_be_translated_is_refused_with_a_fix(item, said):
    with pytest.raises(InputError, match=said):
        Admitted(item)


def test_kais_queue_is_the_pod_groups_then_the_top_owners_then_the_pods():
    item = kai_pod(labels={QUEUE: "own"}, annotations={"pod-group-name": "group"})
    top, middle = (
        owner("apps/v1", "Deployment", {"runai/queue": "top"}),
        owner("apps/v1", "ReplicaSet", {QUEUE: "own"}),
    )
    assert Admitted(item, top, middle, group=pod_group(queue="its")).labels[POOL] == "its"
    assert Admitted(item, top, middle).labels[POOL] == "top"
    assert Admitted(item, owner("batch/v1", "Job")).labels[POOL] == "own"


@pytest.mark.parametrize(("project", "chosen"), [("a", "a"), ("website", None)])
def test_the_label_project_is_a_queue_only_if_there_is_such_a_pool(project, chosen):
    policy, _ = read_policy([pool("a", namespaces=["team"])])
    assert Admitted(kai_pod(labels={"project": project}), policy=policy).labels.get(POOL) == chosen


@pytest.mark.parametrize(
    ("owners", "fields", "name"),
    [
        ([], {}, None),
        ([], {"labels": {"priorityClassName": "train"}}, "train"),
        ([owner("batch/v1", "Job")], {}, None),
        ([owner("apps/v1", "Deployment"), owner("apps/v1", "ReplicaSet")], {}, "fairslice-high"),
        ([owner("kubeflow.org/v1", "Notebook"), owner("apps/v1", "StatefulSet")], {}, "fairslice-normal"),
        ([owner("serving.knative.dev/v1", "Service"), owner("apps/v1", "Deployment")], {}, "fairslice-high"),
        ([owner("apps/v1", "Deployment")], {"priorityClassName": "mine"}, "mine"),
        ([], {"labels": {"priorityClassName": "corp"}, "priorityClassName": "mine"}, "corp"),
        (
            [owner("batch/v1", "Job", {"priorityClassName": "build"})],
            {"labels": {"priorityClassName": "corp"}},
            "fairslice-normal",
        ),
    ],
)
def test_kais_priority_comes_from_labels_the_pod_or_the_owners_kind(owners, fields, name):
    made = Admitted(kai_pod(**fields), *owners)
    assert (made.spec.get("priorityClassName"), made.said) == (name, "")


@pytest.mark.parametrize(("stated", "label"), [("preemptible", "true"), ("non-preemptible", "false")])
def test_kais_preemptibility_is_carried_from_the_owner_or_the_pod_group(stated, label):
    assert (
        Admitted(kai_pod(), owner("batch/v1", "Job", {PREEMPTIBILITY: stated})).labels[PREEMPTIBLE] == label
    )
    grouped = kai_pod(annotations={"pod-group-name": "group"})
    assert Admitted(grouped, group=pod_group(preemptibility=stated)).labels[PREEMPTIBLE] == label


ROLES = {"Master": {"replicas": 1}, "Worker": {"replicas": 4}}
MPI = {"mpiReplicaSpecs": {"Launcher": {"replicas": 1}, "Worker": {"replicas": 4}}}
LATE_LAUNCHER = owner("kubeflow.org/v2beta1", "MPIJob", launcherCreationPolicy="WaitForWorkersReady", **MPI)
RAY = {
    "headGroupSpec": {},
    "workerGroupSpecs": [{"replicas": 5, "minReplicas": 2, "numOfHosts": 2}, {"replicas": 3}],
}
JOBS = [{"name": "a", "replicas": 2, "template": {"spec": {"parallelism": 3}}}, {"name": "b"}]
IN_ORDER = {"startupPolicy": {"startupPolicyOrder": "InOrder"}, "replicatedJobs": JOBS}
LWS = "leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"
OF_LWS = {"leaderworkerset.sigs.k8s.io/group-index": "7", "leaderworkerset.sigs.k8s.io/worker-index": "1"}


@pytest.mark.parametrize(
    ("owners", "labels", "gang"),
    [
        ([owner("batch/v1", "Job", parallelism=4)], {}, None),
        ([owner("kubeflow.org/v1", "PyTorchJob", pytorchReplicaSpecs=ROLES)], {}, ("pytorchjob-work", 5)),
        (
            [
                owner(
                    "kubeflow.org/v1",
                    "PyTorchJob",
                    pytorchReplicaSpecs=ROLES,
                    elasticPolicy={"minReplicas": 2},
                )
            ],
            {},
            ("pytorchjob-work", 2),
        ),
        ([LATE_LAUNCHER], {"training.kubeflow.org/job-role": "worker"}, ("mpijob-work", 4)),
        ([LATE_LAUNCHER], {"training.kubeflow.org/job-role": "launcher"}, None),
        ([owner("ray.io/v1", "RayJob"), owner("ray.io/v1", "RayCluster", **RAY)], {}, ("raycluster-work", 8)),
        ([owner("ray.io/v1", "RayJob"), owner("batch/v1", "Job")], {}, None),
        ([owner("jobset.x-k8s.io/v1alpha2", "JobSet", replicatedJobs=JOBS)], {}, ("jobset-work", 7)),
        (
            [owner("jobset.x-k8s.io/v1alpha2", "JobSet", **IN_ORDER)],
            {"jobset.sigs.k8s.io/replicatedjob-name": "a"},
            ("jobset-work-a", 6),
        ),
        ([owner(*LWS, leaderWorkerTemplate={"size": 3})], OF_LWS, ("leaderworkerset-work-7", 3)),
        (
            [owner(*LWS, leaderWorkerTemplate={"size": 3}, startupPolicy="LeaderReady")],
            OF_LWS,
            ("leaderworkerset-work-7", 2),
        ),
    ],
)
def test_the_owners_kind_makes_a_gang_as_it_does_under_kai(owners, labels, gang):
    assert Admitted(kai_pod(labels=labels), *owners).gang == gang


def test_a_pod_with_no_gpu_gets_a_scheduler_and_stays_with_its_gang():
    alone = Admitted(kai_pod(gpus=0, labels={QUEUE: "q"}))
    assert (alone.spec["schedulerName"], POOL in alone.labels) == ("default-scheduler", False)
    assert "no queue counts it" in alone.said
    member = kai_pod(gpus=0, annotations={"pod-group-name": "g" * 200})
    made = Admitted(member, group=pod_group(minMember=2, queue="q"))
    assert (made.spec["schedulerName"], made.labels[POOL], made.gang[1]) == ("fairslice", "q", 2)
    assert len(made.gang[0]) <= 63


@pytest.mark.parametrize("name", ["train-a", "osmo-pool-flows-train-a"])
def test_osmos_pods_find_the_pool_made_of_its_configuration_or_of_its_queue(name):
    policy, _ = read_policy([pool(name, namespaces=["flows"]), pool("other", namespaces=["flows"])])
    group, first, _ = osmo_group("g", "train-a", "normal", tasks=2, gpus=2)
    made = Admitted(first, group=group, policy=policy)
    assert (made.labels[POOL], made.gang, made.spec["priority"], made.said) == (name, ("g", 2), 100, "")
    assert made.slices == (2, {T4: 59, A100: 157})


def test_all_that_kai_would_have_honoured_and_we_do_not_is_said():
    subgroups = [
        {"name": "top", "minMember": 2},
        *({"name": n, "parent": "top", "minMember": 3} for n in "ab"),
    ]
    group = pod_group(subGroups=subgroups, topologyConstraint={"topology": "t"}, priorityClassName="gone")
    item = kai_pod(annotations={"pod-group-name": "group"}, labels={"kai.scheduler/node-pool": "east"})
    made = Admitted(item, group=group, unread=[Reference("example.com/v1", "Sweep", "s")])
    assert made.gang == ("group", 6)
    for lost in ("subGroups", "topologyConstraint", "'gone'", "node-pool", "Sweep s"):
        assert lost in made.said


@pytest.mark.parametrize(("queue", "chosen"), [("default", None), ("search", "search")])
def test_volcanos_pod_group_is_a_gang_with_its_queue_and_priority(queue, chosen):
    marks = {"scheduling.k8s.io/group-name": "group", "volcano.sh/preemptable": "true"}
    group = pod_group(VOLCANO_GROUP, minMember=3, queue=queue, priorityClassName="corp")
    made = Admitted(pod(limits=nvidia(gpu=1), annotations=marks, schedulerName="volcano"), group=group)
    assert (made.gang, made.labels.get(POOL), made.spec["priority"]) == (("group", 3), chosen, 1000)
    assert (made.labels[PREEMPTIBLE], made.spec["schedulerName"]) == ("true", "fairslice")


def test_the_coscheduling_plugins_pod_group_is_a_gang_or_the_setting_is_named():
    item = pod(limits=nvidia(gpu=1), labels={"scheduling.x-k8s.io/pod-group": "group"})
    assert Admitted(item, group=pod_group(COSCHEDULING_GROUP, minMember=3)).gang == ("group", 3)
    without = Admitted(item, systems=["nvidia"])
    assert GANG not in without.labels and "add coscheduling to controller.config.translate" in without.said


@pytest.mark.parametrize(
    ("algorithm", "gpus", "slices", "time_ppm"),
    [
        ({"gpu": 2}, 2, 59, None),
        ({"gpu": 0.5}, 1, 29, None),
        ({"gpu": 2, "queue": "q"}, 2, 59, None),
        ({"gpu": 2, "queue": "q", "memory_mib": 3072}, 2, 12, None),
        ({"gpu": 0.25, "queue": "q", "memory_mib": 3072}, 1, 12, 250_000),
        ({"queue": "q", "fraction": 1}, 1, 59, None),
    ],
)
def test_hkubes_gpus_go_to_algorunner(algorithm, gpus, slices, time_ppm):
    made = Admitted(hkube_pod(**algorithm), systems=["hkube"])
    assert (made.slices[0], made.slices[1][T4], made.parts[0].time_ppm) == (gpus, slices, time_ppm)
    assert (made.draft.limits["worker"], made.labels.get(POOL)) == ({}, algorithm.get("queue"))
    assert made.draft.annotations.get("nvidia.com/gpu", "0") == str(algorithm.get("gpu", 0))


def test_hamis_whole_card_is_of_its_model():
    item = pod(limits=nvidia(gpu=1), annotations={"nvidia.com/use-gputype": "T4"})
    assert Admitted(item, systems=["hami"]).slices == (1, {T4: 59})


def test_hamis_mode_mig_gets_an_instance_if_one_would_do():
    mode = {"nvidia.com/vgpu-mode": "mig"}
    made = Admitted(pod(limits=nvidia(gpu=1, gpumem=5000), annotations=mode))
    assert (made.slices, made.said) == ((1, {LARGE_MIG: 20}), "")
    made = Admitted(pod(limits=nvidia(gpu=1, gpumem=30000), annotations=mode))
    assert made.slices == (1, {A100: 118}) and "no MIG instance" in made.said


@pytest.mark.parametrize(
    ("key", "value", "is_said"),
    [
        ("nvidia.com/vgpu-mode", "hami-core", False),
        ("nvidia.com/vgpu-mode", "mps", True),
        ("hami.io/gpu-scheduler-policy", "binpack", False),
        ("hami.io/node-scheduler-policy", "spread", True),
        ("nvidia.com/numa-bind", "true", True),
    ],
)
def test_each_annotation_of_hamis_is_honoured_or_said_not_to_be(key, value, is_said):
    assert (key in Admitted(pod(limits=nvidia(gpu=1), annotations={key: value})).said) == is_said


@pytest.mark.parametrize("item", [kai_pod(), pod(limits=nvidia(gpu=1, gpumem=2000))], ids=["kai", "hami"])
def test_nvidia_alone_does_not_half_translate_another_systems_pod(item):
    assert Admitted(item, systems=["nvidia"]).draft.limits["main"]["nvidia.com/gpu"] == "1"


def test_a_pod_that_never_named_kai_keeps_its_labels_meaning_but_gets_no_default():
    item = pod(annotations={"gpu-fraction": "0.5"}, labels={PREEMPTIBILITY: "non-preemptible"})
    made = Admitted(item, owner("apps/v1", "Deployment"))
    assert (made.labels[PREEMPTIBLE], "priorityClassName" in made.spec) == ("false", False)


def test_rays_autoscaler_does_not_change_the_gang():
    cluster = owner("ray.io/v1", "RayCluster", enableInTreeAutoscaling=True, **RAY)
    assert Admitted(kai_pod(), cluster).gang == ("raycluster-work", 5)
