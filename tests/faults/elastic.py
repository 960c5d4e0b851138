"""Borrowers on a card of 16 GiB whose checkpoints are quick."""

import json
import signal

from fairslice.core.units import GIB, MS
from hack.cluster.waiting import wait_until
from hack.harness.notebook import NOTEBOOK
from tests.arbiter.rig import ask

ELASTIC = {"gpus": "all", "hostMemory": "64Gi", "idleSeconds": 1000, "recallSeconds": 20, "wakeSeconds": 60}
OUT_OF_MEMORY, UNAVAILABLE, NOT_SUPPORTED = "error 2", "error 46", "error 801"


def start_lending(rig, evict_after=None, **settings):
    rig.configure(elastic=ELASTIC | settings, evictAfter=evict_after or {}, scrapeIntervalSeconds=1)
    rig.machine.set_checkpoint_costs(
        latency_ns=5 * MS, out_bytes_per_us=10**5, in_bytes_per_us=10**5, nvml_lag_ns=50 * MS
    )
    rig.start_agent()
    return rig


def notebook(rig, name):
    program = rig.start(name, *NOTEBOOK)
    ask(program, "0")
    return program


def consenting(rig, name, slices=12, **settings):
    folder = rig.pod(name, slices, **{"gpu_memory_limit": "12Gi"} | settings)
    wait_until("its consent is stored", lambda: "elastic" in (folder / "ld.so.preload").read_text())


def borrower(rig, name="borrower", size_gib=10, **settings):
    """It has a guarantee of 3Gi."""
    consenting(rig, name, **settings)
    program = notebook(rig, name)
    assert ask(program, f"gpu.take({size_gib * 1024})") is True
    return program


def is_asleep(rig, program):
    process = rig.machine.snapshot().process(program.pid)
    return bool(process.host_bytes) and not process.memory_bytes


def displace(rig, name="owner"):
    """A new container takes 8Gi, which a borrower of 10Gi must give back."""
    rig.pod(name, 36)
    program = notebook(rig, name)
    assert ask(program, "gpu.take(8192)") is True
    assert rig.machine.snapshot().process(program.pid).memory_bytes > 8 * GIB
    return program


def end_pod(rig, name, program):
    program.end()
    rig.delete_pod(name)


def stop(program):
    program.send_signal(signal.SIGSTOP)


def memory_of(rig, name):
    """What the agent reports of a pod's elastic memory."""
    pods = json.loads(rig.get("/report") or '{"pods": []}')["pods"]
    return next((pod["containers"][0].get("memory", {}) for pod in reversed(pods) if pod["name"] == name), {})
