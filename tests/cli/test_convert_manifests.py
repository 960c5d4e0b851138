"""`fairslice convert` on workloads."""

import json

import pytest
import yaml
from click.testing import CliRunner

from fairslice.cli import main
from tests.cli.test_convert import queue
from tests.core.ecosystem.workloads import kai_pod, nvidia, osmo_group, owner, pod

CHART = """\
---
# Source: shop/templates/service.yaml
apiVersion: v1
kind: Service
metadata: {name: ranker}
---
# Source: shop/templates/ranker.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ranker
  labels:
    kai.scheduler/queue: search
spec:
  template:
    metadata:
      labels:
        app: ranker  # the Service selects this
    spec:
%s      containers:
        - name: ranker
          resources:
            limits:
              cpu: 2
%s"""


def convert(text, *options):
    text = text if isinstance(text, str) else yaml.safe_dump_all(text, sort_keys=False)
    return CliRunner().invoke(main, ["convert", "-", *options], input=text, catch_exceptions=False)


def converted(*objects, options=()):
    result = convert(objects, *options)
    assert result.exit_code == 0, result.stderr
    return list(yaml.safe_load_all(result.stdout))


def template(item):
    return {"spec": item["spec"]}


def test_a_chart_comes_back_with_our_keys_and_every_other_line_as_it_was():
    result = convert(CHART % ("      schedulerName: kai-scheduler\n", "              nvidia.com/gpu: 2\n"))
    ours = """\
        fairslice.io/pool: search
      annotations:
        fairslice.io/fraction: '1'
        fairslice.io/gpus: '2'
"""
    expected = (CHART % ("", "      priorityClassName: fairslice-high\n")).replace("this\n", "this\n" + ours)
    assert (result.stdout, result.stderr) == (expected, "")
    assert convert(expected).stdout == expected


def test_json_stays_json_and_requests_lose_their_gpus_too():
    item = pod(limits=nvidia(gpu=1, gpumem=3000))
    item["spec"]["containers"][0]["resources"]["requests"] = {"cpu": 1, **nvidia(gpu=1)}
    made = json.loads(convert(json.dumps(item, indent=2)).stdout)
    resources = {"limits": {"fairslice.io/gpu-memory": "3000Mi"}, "requests": {"cpu": 1}}
    assert made["spec"]["containers"][0]["resources"] == resources


def test_a_pod_takes_its_gang_from_a_pod_group_in_the_same_files():
    group, *pods = converted(*osmo_group("g", "arms", "high", tasks=2))
    assert group == osmo_group("g", "arms", "high", tasks=2)[0]
    for each in pods:
        assert each["metadata"]["labels"].items() >= {
            ("fairslice.io/gang", "g"),
            ("fairslice.io/pool", "arms"),
        }
        assert each["metadata"]["annotations"]["fairslice.io/gang-size"] == "2"
        assert each["spec"]["priorityClassName"] == "fairslice-high"


def test_the_templates_of_a_ray_job_are_one_gang_but_for_its_submitter():
    workers = [{"replicas": 2, "template": template(kai_pod())}]
    cluster = {"headGroupSpec": {"template": template(kai_pod(gpus=0))}, "workerGroupSpecs": workers}
    job = owner("ray.io/v1", "RayJob", rayClusterSpec=cluster, submitterPodTemplate=template(kai_pod(gpus=0)))
    (made,) = converted(job)
    assert json.dumps(made).count('"fairslice.io/gang-size": "3"') == 2
    assert "metadata" not in made["spec"]["submitterPodTemplate"] and "kai-scheduler" not in str(made)


def test_a_queue_among_workloads_becomes_a_pool_in_its_place():
    made = converted(queue("q", (1, 1, 2)), pod(), options=("-n", "team"))
    assert (made[0]["kind"], made[0]["spec"]["guarantee"], made[1]) == ("Pool", 1, pod())


def test_a_warning_has_its_line():
    result = convert([pod(), pod(limits=nvidia(gpu=1), annotations={"nvidia.com/numa-bind": "true"})])
    assert result.stderr == "Warning: <stdin>:16: nvidia.com/numa-bind is not honoured\n"


@pytest.mark.parametrize(
    ("item", "said"),
    [
        (pod(limits={"nvidia.com/gpu.shared": 1}), "ask for the part that it needs"),
        (pod(limits=nvidia(gpu="many")), "many"),
        (pod(limits=nvidia(gpu=1), annotations={"fairslice.io/time-limt": "0.5"}), "did you mean"),
        (pod(containers=["main"]), "Kubernetes would not take this pod"),
        (osmo_group("g", "arms", "low")[1], "PodGroup 'g'"),
        (owner("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", t=template(kai_pod())), "spec.t: its gang"),
    ],
)
def test_a_workload_that_would_be_refused_gets_status_2_and_no_output(item, said):
    result = convert([item])
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


def test_a_fraction_for_an_init_container_needs_no_cluster():
    marks = {"gpu-fraction": "0.5", "gpu-fraction-container-name": "fetch"}
    (made,) = converted(kai_pod(gpus=0, annotations=marks, initContainers=[{"name": "fetch"}]))
    assert json.loads(made["metadata"]["annotations"]["fairslice.io/containers"]) == {
        "fetch": {"fraction": "0.5"}
    }


def test_a_knative_container_needs_no_name():
    served = {"spec": {"containers": [{"resources": {"limits": nvidia(gpu=1)}, "image": "i"}]}}
    (made,) = converted(owner("serving.knative.dev/v1", "Service", template=served))
    metadata = {"annotations": {"fairslice.io/fraction": "1"}}
    assert made["spec"]["template"] == {"spec": {"containers": [{"image": "i"}]}, "metadata": metadata}


@pytest.mark.parametrize(
    "item",
    [
        owner("kubeflow.org/v1", "Notebook", template=template(kai_pod())),
        owner("batch.volcano.sh/v1alpha1", "Job", minAvailable=2, tasks=[{"template": template(kai_pod())}]),
        owner(
            "serving.kserve.io/v1beta1",
            "InferenceService",
            predictor={"model": {"resources": {"limits": nvidia(gpu=1)}}},
        ),
        owner("v1", "ResourceQuota", hard={"requests.nvidia.com/gpu": 4}),
    ],
    ids=lambda item: item["kind"],
)
def test_a_gpu_that_is_left_as_it_was_is_warned_of(item):
    result = convert([item, pod()])
    assert list(yaml.safe_load_all(result.stdout)) == [item, pod()]
    assert result.stderr.count("nvidia.com/gpu: ") == 1
