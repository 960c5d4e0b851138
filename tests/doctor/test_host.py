"""`fairslice doctor --host`, on made-up nodes under --root."""

import json
import os
import stat
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from fairslice.core.units import GIB
from fairslice.doctor.host import folders, runtime
from fairslice.doctor.host.files import Host
from fairslice.node.config import AgentConfig
from fairslice.sim.kubelet import Kubelet
from fairslice.sim.machine import Card, Machine
from hack.harness.background import Background
from hack.harness.standalone import FAIRSLICE

UUID = "GPU-11111111-2222-3333-4444-555555555555"
TOOLKIT = "/etc/nvidia-container-runtime/config.toml"
GUARDED = f"{runtime.BY_VARIABLE} = false\n"
SYSTEMD = {"/sys/fs/cgroup/kubepods.slice/cgroup.procs": ""}
SOCKETS = {f"/var/lib/kubelet/{folder}/kubelet.sock": "" for folder in ("device-plugins", "pod-resources")}


def cdi(kind="nvidia.com/gpu", names=("0", UUID), library="/lib/libcuda.so.620"):
    spec = {"kind": kind, "devices": [{"name": name} for name in names]}
    return {
        "/etc/cdi/broken.yaml": "- [",
        "/etc/cdi/nvidia.yaml": yaml.safe_dump(
            spec | {"containerEdits": {"mounts": [{"hostPath": library}]}}
        ),
        "/lib/libcuda.so.620": "",
        "/proc/driver/nvidia/gpus/0000:01:00.0/information": f"Model: A\nGPU UUID: \t {UUID}\n",
    }


def examine(root, files, **settings):
    for name, text in files.items():
        (path := root / name[1:]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    config = AgentConfig.model_validate({"version": 1} | settings)
    host = Host(root, config, Path("/var/lib/fairslice"), config.kubelet_root)
    return {finding.name: finding for finding in (*folders.check(host), *runtime.check(host))}


@pytest.mark.parametrize(
    ("injection", "files", "fix"),
    [
        ("envvar", {TOOLKIT: ""}, None),
        ("envvar", {}, "Install NVIDIA's container toolkit"),
        ("envvar", {TOOLKIT: GUARDED + f"{runtime.BY_MOUNTS} = true"}, "injection to auto"),
        ("envvar", {TOOLKIT: "= ["}, "Correct it"),
        ("volume-mounts", {TOOLKIT: f"\ufeff{runtime.BY_MOUNTS} = true\r\n"}, None),
        ("volume-mounts", {TOOLKIT: f"#{runtime.BY_MOUNTS} = true"}, f"Set {runtime.BY_MOUNTS} = true"),
        ("cdi", cdi(), None),
        ("cdi", cdi(kind="k8s.device-plugin.nvidia.com/gpu"), "cdiKind to k8s.device-plugin.nvidia.com/gpu"),
        ("cdi", cdi(names=["0", "all"]), "--device-name-strategy=uuid"),
        ("cdi", cdi(names=["GPU-of-the-card-that-was-replaced"]), "--device-name-strategy=uuid"),
        ("cdi", cdi(library="/lib/libcuda.so.610"), "After a driver upgrade"),
        ("cdi", cdi() | {"/etc/containerd/config.toml": "[cri]\n  enable_cdi = false"}, "enable_cdi = true"),
        ("host-paths", {"/driver/lib/libcuda.so.1": "", "/driver/lib/libnvidia-ml.so.1": ""}, None),
        ("host-paths", {}, "Correct agent.config.driverRoot"),
    ],
)
def test_an_injection_that_the_runtime_would_not_honour_fails_with_its_fix(tmp_path, injection, files, fix):
    finding = examine(tmp_path, files, injection=injection, driverRoot="/driver")["injection"]
    assert finding.verdict == ("fail" if fix else "pass")
    assert not fix or fix in finding.fix


def test_a_runtime_that_gives_gpus_to_any_image_that_names_them_is_flagged(tmp_path):
    open_to_all = examine(tmp_path, {TOOLKIT: ""})["visible-devices"]
    assert open_to_all.verdict == "warn" and f"{runtime.BY_VARIABLE} = false" in open_to_all.fix
    assert examine(tmp_path, {TOOLKIT: GUARDED})["visible-devices"].verdict == "pass"


@pytest.mark.parametrize(("toolkit", "name"), [("", "visible-devices"), (GUARDED, "injection")])
def test_the_advice_to_ignore_the_variable_leaves_the_agent_its_gpus(tmp_path, toolkit, name):
    assert " auto." in examine(tmp_path, {TOOLKIT: toolkit}, injection="envvar")[name].fix


@pytest.mark.parametrize(
    ("files", "mode", "verdict"),
    [({}, "legacy", "pass"), (SYSTEMD, "legacy", "warn"), (SYSTEMD, "cdi", "pass")],
)
def test_the_legacy_hook_is_flagged_where_systemd_has_the_cgroups(tmp_path, files, mode, verdict):
    toolkit = {TOOLKIT: f'[nvidia-container-runtime]\nmode = "{mode}"'}
    assert examine(tmp_path, files | toolkit, injection="envvar")["systemd-reload"].verdict == verdict


def test_a_device_that_systemd_cannot_name_is_flagged(tmp_path):
    (tmp_path / "dev/char").mkdir(parents=True)
    try:
        os.mknod(tmp_path / "dev/nvidia0", stat.S_IFCHR, os.makedev(1, 3))  # the null device
    except PermissionError:
        pytest.skip("making a device file takes root")
    assert "create-dev-char-symlinks" in examine(tmp_path, SYSTEMD, injection="cdi")["systemd-reload"].fix
    (tmp_path / "dev/char/1:3").symlink_to("../nvidia0")
    assert examine(tmp_path, SYSTEMD, injection="cdi")["systemd-reload"].verdict == "pass"


def test_a_kubelet_in_another_folder_is_found_by_its_pods_volumes(tmp_path):
    mount = f"9 1 0:9 / /var/lib/k0s/kubelet/pods/{UUID[4:]}/volumes/kubernetes.io~projected/a rw - tmpfs"
    files = {"/proc/1/mountinfo": mount, "/var/lib/k0s/kubelet/pod-resources/kubelet.sock": ""}
    assert examine(tmp_path, files)["kubelet"].fix == "Set agent.kubeletRoot to /var/lib/k0s/kubelet."


def test_links_are_followed_as_on_the_node(tmp_path):
    (tmp_path / "var").symlink_to("/../data/var")
    moved = {f"/data{name}": text for name, text in SOCKETS.items()}
    assert examine(tmp_path, moved)["kubelet"].verdict == "pass"


@pytest.fixture
def doctor():
    """Runs the command on a node whose first card is whole and whose second has MIG on."""
    with tempfile.TemporaryDirectory() as folder, closing(Background()) as background:
        root = Path(folder)
        machine = Machine.create(root / "driver", [Card(16 * GIB), Card(16 * GIB, mig=True)])
        kubelet = Kubelet(root / "var/lib/kubelet")
        background.run(kubelet.start())

        def run(passes=False, **settings):
            config = {"version": 1, "injection": "host-paths", "driverRoot": "/driver"}
            (root / "config").write_text(json.dumps(config | settings))
            flags = ["--host", f"--root={root}", f"--config={root}/config", "-o", "json"]
            result = subprocess.run([*FAIRSLICE, "doctor", *flags], capture_output=True, text=True)
            findings = json.loads(result.stdout)["findings"]
            assert result.returncode == any(each["verdict"] == "fail" for each in findings)
            return {each["name"]: each for each in findings if passes or each["verdict"] != "pass"}

        yield run, machine, kubelet
        background.run(kubelet.stop())


@pytest.mark.slow
def test_mig_a_rival_plugin_and_an_old_or_missing_driver_are_each_named_with_a_fix(doctor):
    run, machine, kubelet = doctor
    troubles = run()
    assert list(troubles) == ["mig"] and "nvidia-smi -i 1 -mig 0" in troubles["mig"]["fix"]

    kubelet.rivals = {"nvidia.com/gpu": [machine.uuids[0]]}
    assert machine.unload_driver()
    machine.load_driver("470.10")
    troubles = run()
    assert troubles["rivals"]["summary"] == "GPU 0: another plugin offers it as nvidia.com/gpu."
    assert troubles["driver"]["fix"] == "Upgrade it to 510 or later."

    assert machine.unload_driver()
    assert run()["driver"]["fix"].startswith("Install the driver")


@pytest.mark.slow
def test_it_offers_what_an_agent_with_mig_and_the_hybrid_would(doctor):
    run, _, _ = doctor
    found = run(passes=True, mig=True, hybrid="all")
    assert found["gpus"]["summary"] == "61 slices can be offered, of 1 x Simulated GPU (hybrid)."
    assert "GPU 1 is not used: MIG is on, and it has no GPU instance" in found["mig"]["summary"]


@pytest.mark.slow
@pytest.mark.parametrize("key", ["mps", "hybrid"])
def test_a_driver_that_will_do_for_turns_can_be_too_old_for_mps(doctor, key):
    run, machine, _ = doctor
    assert machine.unload_driver()
    machine.load_driver("535.216.03")
    assert "driver" not in run()
    assert run(**{key: "all"})["driver"]["fix"].startswith("Upgrade it to 545 or later")


@pytest.mark.slow
def test_a_driver_whose_mps_daemon_serves_one_user_is_a_warning(doctor):
    run, machine, _ = doctor
    assert machine.unload_driver()
    machine.load_driver("550.163.01")
    assert "driver" not in run()
    finding = run(mps="all")["driver"]
    assert finding["verdict"] == "warn" and "only root" in finding["summary"]


def test_a_container_that_reaches_a_gpu_without_asking_is_flagged(tmp_path):
    machine = Machine.create(tmp_path, [Card(16 * GIB)])
    code = "from fairslice.doctor.cluster.inside import bystander; print(next(bystander()).verdict)"
    assert subprocess.check_output([sys.executable, "-c", code], env=machine.environment()) == b"warn\n"
