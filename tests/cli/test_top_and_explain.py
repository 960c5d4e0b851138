"""`top` and `explain` as commands, against a stand-in for the API server. Rights are tried on a real one."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml

from fairslice.cli import top_view
from fairslice.core.reports.node_reports import GpuReport, NodeReport
from fairslice.core.reports.overview import overview
from fairslice.core.reports.pod_reports import Pace
from fairslice.core.reports.profiles import Profile
from fairslice.core.units import GIB
from fairslice.kube import kubeconfig
from fairslice.kube.api import Api
from hack.harness.standalone import FAIRSLICE
from tests.core.explain.builders import NOW, as_json, container, fairslice, holding, put_pod, report

HOSTILE = "[bold red]x[/]:bomb:\x1b]0;title\x07\x1b[2J\x9b1m\u202e\r\nforged"
SHOWN = r"[bold red]x[/]:bomb:\x1b]0;title\x07\x1b[2J\x9b1m\u202e\r\nforged"

DRAWN = """\
1 GPU on 1 node, 2 containers  1 idle, holding 4Gi

POOL                    GPUS held/guaranteed            GPUS busy/held                 WAITING
research                █████▓▓▓▓▓··········  0.5/0.25  █████░░░░░·········· 0.25/0.5   2 pods

GPU, CONTAINER          MEMORY used/reserved            TIME got/share                 WAITING
node GPU 0              █████░░░░░·········· 4.0/8.0Gi  ██████████▓▓▓▓▓·····   75/50%      0.0  Card
  default/trainer/main  ████░··············· 3.0/4.0Gi  █████▓▓▓▓▓▓▓▓▓▓·····   75/25%      10%  bursty
  team/notebook/main    █░░░░··············· 1.0/4.0Gi  ░░░░░···············    0/25%       0%  IDLE 3h

█ used  ▓ borrowed  ░ reserved but unused
"""


def node_report(reported_at, **fields):
    usual = {"reserved_slices": 32, "used_bytes": 4 * GIB, "reserved_time": 0.5, "busy": 0.75}
    gpu = GpuReport(**{"uuid": "GPU-0", "model": "Card", "slices": 64, **usual, **fields})
    return NodeReport(reported_at=reported_at, gpus=(gpu,))


@pytest.fixture
def cluster(api):
    """Two namespaces share a GPU. Returns the flag that leads there."""
    now = datetime.now(UTC)
    busy = container(recent=Pace(busy=0.75, waiting=0.1), profile=Profile(category="bursty", demand=0.8))
    idle = container(holding(used_bytes=GIB), recent=Pace(), idle_since=now - timedelta(hours=3))
    put_pod(api, report(busy, name="trainer", namespace="default"))
    put_pod(api, report(idle, name="notebook"))
    put_pod(api, report(container(ended=True), name="over"))
    api.put("gpunodes", {"metadata": {"name": "node"}, "status": node_report(now).model_dump(mode="json")})
    status = {"guarantee": 0.25, "inUse": 0.5, "borrowed": 0.25, "measured": 0.25, "waiting": 2}
    api.put("pools", {"metadata": {"name": "research"}, "status": status})
    return f"--kubeconfig={api.kubeconfig}"


def test_top_draws_reserved_against_used_for_pools_gpus_and_containers(cluster):
    assert fairslice("top", cluster, "-A").stdout == DRAWN


def pods_shown(*words, **environment):
    return [line["pod"] for line in as_json("top", *words, **environment)["containers"]]


def test_an_object_that_cannot_be_read_hides_no_other(api, cluster):
    api.put("gpupods", {"metadata": {"namespace": "team", "name": "odd"}, "status": {"containers": 7}})
    api.put("gpunodes", {"metadata": {"name": "new"}})
    assert pods_shown(cluster, "-A") == ["trainer", "notebook"]


def test_the_figures_of_a_silent_node_are_marked():
    found = overview({"node": node_report(NOW - timedelta(minutes=5))}, (), [report()], NOW)
    gpu, pod = top_view.render(found, None, True).plain.splitlines()[3:5]
    assert gpu.endswith("silent 5m, Card") and pod.endswith("old figures")


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 8), (200, 50)])
def test_top_fits_its_terminal_and_keeps_both_ends_of_a_long_name(width, height):
    pods = [report(name=f"{'long-' * 40}{number:03}") for number in range(100)]
    lines = top_view.render(overview({}, (), pods, NOW, "team"), width, False, height).plain.splitlines()
    assert len(lines) == height and max(map(len, lines)) <= width
    assert re.match(r"  long-.*….*000/main ", lines[4])
    assert lines[-3].startswith(f"{107 - height} more lines")


@pytest.mark.parametrize("words", [["top", "-n", "team"], ["explain", "pod", "-n", "team"]])
def test_what_others_wrote_stays_text(api, words):
    gpu, profile = holding(model=HOSTILE, problem=HOSTILE), Profile(category=HOSTILE, demand=1)
    put_pod(api, report(container(gpu, name=HOSTILE, profile=profile), pool=HOSTILE))
    api.put("pools", {"metadata": {"name": HOSTILE}})
    words = [*words, f"--kubeconfig={api.kubeconfig}"]
    text, as_data = fairslice(*words, COLUMNS="300").stdout, fairslice(*words, "-o", "json").stdout
    assert text.count(SHOWN) >= 2
    assert all(line.isprintable() for line in (text + as_data).split("\n"))
    assert json.dumps(HOSTILE) in as_data


@pytest.mark.slow
def test_on_a_terminal_top_follows_changes_until_it_is_interrupted(api, cluster):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "200", "LINES": "40"}
    seen = b""

    def read_until(text):
        nonlocal seen
        while text.encode() not in seen:
            seen += os.read(ours, 65536)

    with subprocess.Popen([*FAIRSLICE, "top", cluster], stdout=theirs, stderr=theirs, env=environment) as top:
        os.close(theirs)
        try:
            read_until("trainer/main")
            put_pod(api, report(name="newcomer", namespace="default"))
            read_until("newcomer/main")
            api.down()
            read_until("these figures are old")
        finally:
            top.send_signal(signal.SIGINT)
        read_until("\x1b[?1049l")  # it has given the screen back
    os.close(ours)
    assert top.returncode == 0 and b"Traceback" not in seen


def test_explain_gives_fairslices_latest_warning_of_each_kind(api, cluster):
    for second, component, message in (
        (1, "fairslice", "old"),
        (3, "kubelet", "other"),
        (2, "fairslice", "new"),
    ):
        event = {
            "metadata": {"namespace": "default", "name": message},
            "involvedObject": {"uid": "uid-trainer"},
            "lastTimestamp": f"2030-01-01T00:00:0{second}Z",
        }
        facts = {"type": "Warning", "reason": "InvalidGPUSettings", "source": {"component": component}}
        api.put("events", event | facts | {"message": message})
    assert fairslice("explain", "pod/trainer", cluster).stdout.endswith(
        "Warnings\n  InvalidGPUSettings: new\n"
    )


@pytest.fixture
def kubeconfigs(api, tmp_path):
    """Two files. The first's current context is in the namespace team, and the second's leads nowhere."""
    first = json.loads(api.kubeconfig.read_text())
    first["users"][0]["user"]["tokenFile"] = f"../{api.token_path.name}"
    first["contexts"][0]["context"]["namespace"] = "team"
    contexts = [
        {"name": "plain", "context": {"cluster": "it", "user": "it"}},
        {"name": "gone", "context": {}},
    ]
    (folder := tmp_path / ".kube").mkdir()
    (folder / "config").write_text(yaml.safe_dump(first))
    (folder / "second").write_text(
        yaml.safe_dump({"current-context": "gone", "contexts": contexts}), "utf-16"
    )
    (folder / "empty").touch()
    return os.pathsep.join(str(folder / name) for name in ("absent", "empty", "config", "second"))


def test_cluster_and_namespace_are_chosen_as_kubectl_chooses_them(cluster, kubeconfigs, tmp_path):
    assert pods_shown(KUBECONFIG="", HOME=str(tmp_path)) == ["notebook"]
    assert pods_shown(KUBECONFIG=kubeconfigs) == ["notebook"]
    assert pods_shown("--context=plain", KUBECONFIG=kubeconfigs) == ["trainer"]
    assert pods_shown("-n=default", KUBECONFIG=kubeconfigs) == ["trainer"]
    assert pods_shown(cluster, KUBECONFIG=kubeconfigs) == ["trainer"]


def test_uninstall_chooses_its_cluster_in_the_same_way(kubeconfigs):
    assert fairslice("uninstall", KUBECONFIG=kubeconfigs).stdout == "Nothing was left.\n"
    assert "names no cluster" in fairslice("uninstall", "--context=gone", KUBECONFIG=kubeconfigs).stderr


def test_in_a_pod_with_no_kubeconfig_uninstall_uses_the_service_account(api, tmp_path, monkeypatch):
    (tmp_path / "namespace").write_text("fairslice")
    monkeypatch.setattr(kubeconfig, "_OWN_NAMESPACE", tmp_path / "namespace")
    monkeypatch.setattr(kubeconfig, "Api", lambda: Api(api.kubeconfig))  # with no arguments, it is the pod's
    in_pod = {"KUBECONFIG": "", "HOME": str(tmp_path), "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    assert fairslice("uninstall", **in_pod).stdout == "Nothing was left.\n"


@pytest.mark.parametrize(
    ("words", "cure"),
    [
        ("explain absent", "namespace team has no pod absent: check the name, or give -n"),
        ("explain ../secrets/x", "is no pod's name"),
        ("top -n a/b", "is no namespace's name"),
        ("top --node other", "`kubectl get gpunodes` lists"),
        ("top --context plian", "did you mean 'plain'?"),
        ("top --context gone", "names no cluster with a server"),
        ("top --kubeconfig /nonexistent/file", "cannot read the kubeconfig"),
        ("top --agent nonsense", "write HOST:PORT"),
        ("doctor", "install fairslice, or run `fairslice doctor --host`"),
    ],
)
def test_a_mistake_names_its_cure(cluster, kubeconfigs, words, cure):
    result = fairslice(*words.split(), KUBECONFIG=kubeconfigs)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cure in result.stderr


@pytest.mark.parametrize("words", [["top"], ["explain", "trainer"]])
def test_an_api_server_that_refuses_or_is_down_is_named_with_the_cure(api, cluster, words):
    for api.status, cure in ((401, "log in again"), (403, "choose a namespace with -n")):
        assert cure in fairslice(*words, cluster).stderr
    api.down()
    assert "check that `kubectl get pods` works" in fairslice(*words, cluster).stderr


def test_the_plugin_takes_kubectls_flags_before_its_command(cluster):
    plugin = Path(sys.executable).with_name("kubectl-fairslice")
    found = subprocess.check_output([plugin, "-n", "team", cluster, "explain", "notebook", "-ojson"])
    assert [cause["name"] for cause in json.loads(found)["causes"]] == ["NotSubmitting"]


def test_help_loads_no_library_but_click():
    """That is what keeps it quick."""
    code = "from fairslice.cli import main; main(['--help'], standalone_mode=False)"
    code = (
        f"import sys; before = set(sys.modules); {code}; print(*set(sys.modules) - before, file=sys.stderr)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {
        "click",
        "fairslice",
    }
