import os
import signal
import subprocess
import sys

import pytest

from hack.cluster.waiting import wait_until
from hack.harness.standalone import FAIRSLICE, WORKLOAD

pytestmark = pytest.mark.slow


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=60, **options)


def test_input_output_and_exit_status_are_the_commands_own(node):
    done = run(
        node.run_command("--memory 1Gi", "sh", "-c", "cat; echo err >&2; yes | head -0; exit 7"), input="in"
    )
    assert (done.returncode, done.stdout, done.stderr) == (7, "in", "err\n")


def test_signals_reach_the_command(node):
    program = node.tenant(
        "--memory 1Gi", "sh", "-c", "trap 'exit 9' TERM; echo 0; while :; do sleep 0.05; done"
    )
    program.hear()
    program.send_signal(signal.SIGTERM)
    assert program.wait(30) == 9


def test_a_share_above_the_part_of_memory_is_granted_while_it_fits(node):
    for share in (0.1, 0.2, 0.7):
        node.tenant(
            f"--memory 1Gi --gpu 0 --time-share {share} --name s{share}", "sh", "-c", "echo 0; exec cat"
        ).hear()
    assert node.metric("container_time_share_ratio", container="s0.7") == 0.7
    refused = run(node.run_command("--memory 1Gi --gpu 0 --time-share 0.1", "true"))
    assert (refused.returncode, "a time share of 0.1 does not fit" in refused.stderr) == (2, True)


def test_a_tenant_lasts_until_its_last_process_ends_and_its_totals_a_while_longer(node):
    script = "import subprocess, sys; subprocess.Popen(sys.argv[1:])"  # it passes on no descriptor
    late = "sh", "-c", 'sleep 2; exec "$@" --fill-mib=64 --seconds=60', "sh", *WORKLOAD
    parent = node.tenant("--memory 20Gi --name orphan", sys.executable, "-c", script, *late)
    parent.wait()
    said = parent.hear()
    assert said["total_bytes"] == 20 << 30
    assert run(node.run_command("--memory 20Gi", "true")).returncode == 2
    os.kill(said["pid"], signal.SIGKILL)
    wait_until(
        "it is released", lambda: not node.samples("container_memory_limit_bytes", container="orphan"), 20
    )
    assert node.metric("container_memory_refusals_total", container="orphan") == 1
    assert run(node.run_command("--memory 20Gi", "true")).returncode == 0


def test_a_name_stays_text_in_the_metrics(node):
    name = 'a"}\\é'
    command = node.run_command("--memory 1Gi", "true")
    assert run([*command[:-2], "--name", name, *command[-2:]]).returncode == 0
    assert node.samples("container_gpu_seconds_total", container=name)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--memory 16", "less than 1Mi"),
        ("--memory 100Gi", "the largest free piece is 23.75Gi"),
        ("--memory 1Gi --time-share 2", "--time-share is '2'"),
        ("--memory 1Gi --time-limit nan", "--time-limit is 'nan'"),
        ("--memory 1Gi --time-share 0.6 --time-limit 0.5", "is above --time-limit"),
        ("--memory 1Gi --gpu 5", "GPU 5 is not managed"),
        ("--memory 1Gi --gpu first", "--gpu is 'first'"),
        ("--memory 1Gi --state-dir /nonexistent", "no agent answers"),
    ],
)
def test_a_mistake_is_named_and_the_command_does_not_run(node, flags, cause):
    done = run(node.run_command(flags, "echo", "ran"))
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


def agent(tmp_path, *flags, **environment):
    command = [
        *FAIRSLICE,
        "agent",
        f"--state-dir={tmp_path / 'state'}",
        "--metrics-address=127.0.0.1:0",
        *flags,
    ]
    return run(command, env={"PATH": os.environ["PATH"], **environment})


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--standalone --simulate 0x16Gi", "asks for no cards"),
        ("--standalone --simulate 1x16Gi --metrics-address 9410", "write HOST:PORT"),
        ("--standalone --config /nonexistent.yaml", "cannot read /nonexistent.yaml"),
        ("--simulate 1x16Gi", "NODE_NAME is not set"),
    ],
)
def test_the_agent_names_a_mistake_in_one_line(tmp_path, flags, cause):
    done = agent(tmp_path, *flags.split())
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


def test_the_agent_says_so_when_there_is_no_driver(tmp_path):
    (tmp_path / "libnvidia-ml.so.1").touch()  # hides a real one
    done = agent(tmp_path, "--standalone", LD_LIBRARY_PATH=str(tmp_path))
    assert (done.returncode, "no NVIDIA driver" in done.stderr) == (2, True)


def test_a_second_agent_in_one_folder_is_refused(node):
    done = agent(node.state_dir.parent, "--standalone", "--simulate=1x16Gi")
    assert (done.returncode, "another agent is using" in done.stderr) == (2, True)


def test_neither_a_standalone_agent_nor_run_imports_the_kubernetes_client():
    code = "import sys, fairslice.cli.agent, fairslice.cli.run; print('kubernetes' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"


def test_the_agent_does_not_load_numpy():
    code = "import sys, fairslice.cli.agent, fairslice.node.agent; print('numpy' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "False\n"
