"""The chart with no values, on a node whose driver the GPU Operator has installed."""

import json
import sys
import time
from pathlib import Path

import pytest

from fairslice.node.monitors.shortages import LASTING_S
from hack.cluster import driver_container, images
from hack.cluster.agent import SLICES
from hack.cluster.control_plane import KUBECONFIG
from hack.cluster.sandbox import CommandError
from hack.cluster.waiting import wait_until
from tests.cluster.explaining import User
from tests.cluster.neighbours import autoscaler, webhooks
from tests.cluster.pods import PROGRAM, container, filled, fresh_namespace, pod, statuses
from tests.core.pools.objects import pool

pytestmark = [pytest.mark.cluster, pytest.mark.slow]

CARDS = "1x16Gi,1x24Gi"  # 63 and 95 slices
UPGRADE_STATE = "nvidia.com/gpu-driver-upgrade-state"


@pytest.fixture(scope="module")
def agent(agent_on):
    agent = agent_on(CARDS, by_operator=True, mode="controller")
    assert agent.setup.all_values() == {"mode": "controller", "agent": {"config": {}}}
    reported(agent, injection="own-cdi")
    return agent


def reported(agent, **facts):
    def holds():
        found = agent.kubectl.list("gpunodes")
        return found and facts.items() <= found[0]["status"].items() and found[0]["status"]

    return wait_until(f"the node reports {facts}", holds)


def node_of(cluster):
    return cluster.kubectl.get("node", cluster.node.name)


def test_a_mesh_a_tracer_a_quota_and_a_notebook_work_together(cluster, agent):
    with (
        fresh_namespace(cluster, "privileged") as namespace,
        webhooks.serving(cluster.sandbox, cluster.kubectl),
    ):
        cluster.kubectl.apply(pool("lab", namespaces=[namespace.name], guarantee=1))
        namespace.kubectl("create", "quota", "works", f"--hard=requests.{SLICES}=20")
        namespace.kubectl("create", "quota", "does-nothing", "--hard=requests.fairslice.io/gpu-memory=8Gi")
        try:
            spawner = [
                sys.executable,
                Path(__file__).with_name("spawn_notebook.py"),
                namespace.name,
                images.PRELOADING,
            ]
            labels = json.dumps(webhooks.labels("datadog", "linkerd"))
            name = cluster.sandbox.run(
                *spawner, labels, *PROGRAM, "libraries", "fill", "wait", env={"KUBECONFIG": KUBECONFIG}
            ).strip()

            assert {"libfairslice.so", "tracer.so", "of-the-image.so"} <= set(
                namespace.report(name, "notebook")["loaded"]
            )
            assert namespace.report(name, "notebook", 1) == filled(16)
            plan = json.loads(
                namespace.kubectl.get("pod", name)["metadata"]["annotations"]["fairslice.io/plan"]
            )
            assert (plan["pool"], plan["places"][0]["containers"]) == ("lab", ["notebook"])
            look = (
                "echo $NVIDIA_VISIBLE_DEVICES; find /dev /usr/lib -maxdepth 1 -name '*nvidia*' -o -name "
                "'*cuda*'"
            )
            assert (
                namespace.kubectl("exec", name, "--container=linkerd-proxy", "--", "sh", "-c", look)
                == "void\n"
            )
            with pytest.raises(CommandError, match="exceeded quota: works"):
                namespace.kubectl.apply(pod("too-much", container(5, "wait")))

            troubles, passed = User.administrator(cluster).troubles()
            assert passed >= {"cdi", "injection", "quota", "time-limit", "bystander"}
            assert {name: each["verdict"] for name, each in troubles.items()} == {
                "resource-quota": "warn",
                "pools": "warn",
                "policy-engine": "note",
            }
            assert f"requests.{SLICES}: 32" in troubles["resource-quota"]["fix"]
        finally:
            cluster.kubectl("delete", "pool", "lab")


def test_a_container_gets_the_drivers_files_and_its_own_gpu_alone(agent, namespace):
    namespace.kubectl("create", "configmap", "settings", "--from-literal=NVIDIA_VISIBLE_DEVICES=all")
    main = container(4, "libraries describe look wait", envFrom=[{"configMapRef": {"name": "settings"}}])
    namespace.start(pod("p", main))

    assert namespace.report("p")["visible"] == "void"
    assert namespace.report("p", number=1)["devices"] == 1
    mounts = namespace.report("p", number=2)["mounts"]
    libraries = {"libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1"}
    assert {
        Path(path).name: mode for path, mode in mounts.items() if path.startswith("/usr/lib/")
    } == dict.fromkeys(libraries, "ro")
    namespace.kubectl("exec", "p", "--", "sh", "-c", "test -c /dev/nvidia-uvm && : >/dev/nvidia-uvm")


def test_a_fraction_is_of_whichever_card_it_gets_and_nobody_else_is_given_that_memory(agent, namespace):
    halves = [pod(f"half-{n}", container(0, "fill wait"), settings={"fraction": "0.5"}) for n in range(4)]
    namespace.start(*halves)
    reports = sorted((namespace.report(f"half-{n}") for n in range(4)), key=lambda each: each["total_mib"])
    assert reports == [filled(31), filled(31), filled(47), filled(47)]

    # The kubelet counts 31 slices for each, and so takes 34 for free.
    namespace.kubectl.apply(pod("round-the-scheduler", container(8, "wait"), nodeName=agent.node.name))
    wait_until(
        "it is refused",
        lambda: (
            "do not fit" in namespace.kubectl.get("pod", "round-the-scheduler")["status"].get("message", "")
        ),
    )


def test_a_container_that_ran_out_is_resized_as_explain_says_and_within_its_pool(cluster, agent, namespace):
    cluster.kubectl.apply(pool("lab", namespaces=[namespace.name], guarantee=0.25, maximum=0.25))
    try:
        wait_until("the pool is known", lambda: "status" in cluster.kubectl.get("pool", "lab"))
        namespace.start(pod("p", container(4, "fill refill=1025 wait")))
        user = User.administrator(cluster)

        def advice():
            return user.ask("explain", "p", "-n", namespace.name)["suggestions"]

        (suggestion,) = wait_until("it has advice", advice)
        assert user.run(*suggestion["command"].split()[1:]).returncode == 0
        grown = namespace.report("p", number=1)
        assert grown["allocated_mib"] == grown["total_mib"] - 1024 > 0

        refused = user.run("resize", "p", "8Gi", "-n", namespace.name)
        assert refused.returncode == 2 and "lab" in refused.stderr
        namespace.warning("p", "8Gi", "lab")
    finally:
        cluster.kubectl("delete", "pool", "lab")


def test_a_busy_node_is_taken_neither_for_broken_nor_for_idle(cluster, agent, namespace):
    cluster.kubectl("label", "node", agent.node.name, f"{autoscaler.GPU_LABEL}=nvidia-l4")
    try:
        wait_until("it counts as ready", lambda: autoscaler.is_ready(node_of(cluster)))
        # The kubelet keeps the name of a resource that another test's plugin has offered.
        assert node_of(cluster)["status"]["allocatable"].get("nvidia.com/gpu", "0") == "0"
        namespace.start(pod("p", container(4, "wait")))
        wait_until("it is kept", lambda: not autoscaler.is_removable(node_of(cluster)))
        namespace.delete()
        wait_until("it may go", lambda: autoscaler.is_removable(node_of(cluster)))
    finally:
        cluster.kubectl("label", "node", agent.node.name, f"{autoscaler.GPU_LABEL}-")


def test_a_pod_over_its_quota_is_evicted_once_a_neighbour_is_refused_its_own(agent, namespace):
    namespace.start(pod("other-card", container(95, "wait")))
    namespace.start(pod("over", container(8, "load=6000 wait")), pod("neighbour", container(50, "wait")))
    namespace.warning("over", "over its quota")
    assert namespace.execute("neighbour", *PROGRAM, "hold=4000") == {"held_mib": 4000}
    time.sleep(LASTING_S + 2)
    assert "over" in namespace.undisturbed() and not namespace.warned("GPUEviction")

    assert namespace.execute("neighbour", *PROGRAM, "fill")["allocated_mib"] < filled(50)["allocated_mib"]
    namespace.warning("neighbour", "within its quota")
    wait_until(
        "it has gone", lambda: not namespace.kubectl.list("pods", "--field-selector=metadata.name=over")
    )
    assert namespace.execute("neighbour", *PROGRAM, "fill") == filled(50)
    assert (namespace.warned("GPUEviction"), namespace.warned("GPUMemoryRefused") - {"neighbour"}) == (
        {"over"},
        set(),
    )


@pytest.mark.in_full
def test_one_command_drains_a_gpu_or_the_node(cluster, agent, namespace):
    administrator, node = User.administrator(cluster), agent.node.name
    guarded = pod("large", container(80, "hold=2 wait"))
    guarded["metadata"]["labels"] = {"app": "guarded"}
    namespace.start(guarded, pod("small", container(40, "hold=2 wait")), pod("plain", container(0, "wait")))
    namespace.kubectl("create", "poddisruptionbudget", "x", "--selector=app=guarded", "--min-available=1")
    assert "give one of its indexes (0, 1)" in administrator.run("drain", node, "--gpu=7").stderr
    try:
        assert administrator.ask("drain", node, "--gpu=0")["evicted"] == [f"{namespace.name}/small"]
        refused = administrator.run("drain", node, "--timeout=6")
        assert (refused.returncode, "disruption budget" in refused.stderr) == (2, True)
        assert namespace.undisturbed() == {"large", "plain"}

        namespace.kubectl("delete", "poddisruptionbudget", "x")
        assert administrator.run("drain", node).returncode == 0
        assert namespace.undisturbed() == {"plain"}
        assert agent.machine().unload_driver()
        agent.machine().load_driver()
    finally:
        assert administrator.run("uncordon", node).returncode == 0
    wait_until("all is offered again", lambda: agent.offered_slices() == 63 + 95)


def test_the_operators_driver_upgrade_goes_through_by_itself(cluster, agent, namespace):
    def label(*labels):
        cluster.kubectl("label", "--overwrite", "node", agent.node.name, *labels)

    namespace.start(pod("before", container(4, "hold=2 spin")))
    namespace.report("before")
    try:
        # The driver's pod only restarts, and the Operator waits for jobs.
        label(
            "nvidia.com/gpu.deploy.dcgm=paused-for-driver-upgrade", f"{UPGRADE_STATE}=wait-for-jobs-required"
        )
        namespace.start(pod("meanwhile", container(4, "fill wait")))
        assert namespace.undisturbed() == {"before", "meanwhile"} and not agent.machine().unload_driver()

        label(f"{UPGRADE_STATE}=pod-deletion-required")
        wait_until("the driver can be unloaded", agent.machine().unload_driver)
        agent.install_driver(CARDS, "590.44.01")
        agent.machine().load_driver("590.44.01")
    finally:
        label("nvidia.com/gpu.deploy.dcgm-", f"{UPGRADE_STATE}=validation-required")
    reported(agent, driverVersion="590.44.01")
    namespace.start(pod("after", container(4, "fill")))
    assert namespace.report("after") == filled(4)
    assert namespace.warned("GPUEviction") == {"before", "meanwhile"}
    assert statuses(agent.pod())["agent"]["restartCount"] == 0
    label(f"{UPGRADE_STATE}-")


def test_a_runtime_that_ignores_cdi_is_found_out_and_no_container_runs_unenforced(cluster, agent):
    with fresh_namespace(cluster, "privileged") as namespace:
        namespace.start(pod("before", container(4, "hold=2 wait"), restartPolicy="Always"))
        namespace.report("before")
        agent.node.has_cdi = False
        try:
            agent.node.restart_runtime()
            assert "ignores CDI" in reported(agent, injection="host-paths")["injectionNote"]
            # A mount of /etc is no reason to refuse a pod, and ours lies on top of it.
            after = pod("after", container(4, "fill wait", image=images.PRELOADING))
            after["spec"]["containers"][0]["volumeMounts"].append({"name": "etc", "mountPath": "/etc"})
            after["spec"]["volumes"].append({"name": "etc", "emptyDir": {}})
            namespace.start(after)
            assert namespace.report("after") == filled(4)

            agent.node.signal_container(namespace.container_ids()["before"], "SIGKILL")
            namespace.warning("before", "cdi/must-be-on")
        finally:
            agent.node.has_cdi = True
            agent.node.restart_runtime()
        reported(agent, injection="own-cdi")


def test_a_node_that_has_no_way_offers_nothing_and_says_why(agent):
    uvm = agent.node.sandbox.path(f"{driver_container.ROOT}/dev/nvidia-uvm")
    hidden = uvm.rename(uvm.with_name("hidden"))
    try:
        wait_until("nothing is offered", lambda: agent.offered_slices() == 0)
        assert "nvidia-modprobe" in reported(agent, injection="")["gpus"][0]["problem"]
    finally:
        hidden.rename(uvm)
    agent.wait_until_serving()
