"""Measure filter plus prioritize over HTTP: python -m hack.bench.extender

The real controller follows a stand-in API server, whose cluster is about three quarters full. The baseline is
a server that only reads the same requests and sends the names back.
"""

import gc
import http.client
import json
import random
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import click
import numpy as np

from fairslice.core.allocation.plans import PLAN, Place, PodPlan
from fairslice.core.requests.request import RESOURCE, SCHEDULER
from fairslice.core.units import MIB
from hack.bench.placement import table
from hack.cluster.waiting import wait_until
from hack.harness.api_server import ApiServer, Object

MOST_P99_MS = 20
USUAL_NODES = 1213
GPU_COUNTS = (2, 2, 2, 4, 8, 8, 8, 8, 8, 1)  # 5.1 a node, as in Alibaba's trace
CARDS = {"T4": 59, "A10": 89, "V100": 127, "A100": 317}
SIZES = (4, 8, 16, 16, 29, 40, 59)
WAITING = 600

ECHO = """
import sys
from aiohttp import web
async def echo(request):
    return web.json_response({"NodeNames": (await request.json())["NodeNames"]})
app = web.Application(client_max_size=1 << 24)
app.add_routes([web.post("/{verb}", echo)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), print=None, access_log=None)
"""


def pod(name: str, slices: int, annotations: dict[str, str], **spec: str) -> Object:
    amounts = {RESOURCE: str(slices), "cpu": "2", "memory": "8Gi"}
    container = {"name": "main", "resources": {"limits": amounts, "requests": amounts}}
    metadata = {"namespace": "default", "name": name, "uid": name, "annotations": annotations}
    return {"metadata": metadata, "spec": {"schedulerName": SCHEDULER, "containers": [container], **spec}}


def populate(api: ApiServer, names: list[str], rng: random.Random) -> list[Object]:
    """Returns the pods that wait."""
    for name in names:
        (model, size), count = rng.choice(list(CARDS.items())), rng.choice(GPU_COUNTS)
        room = {"cpu": str(16 * count), "memory": f"{64 * count}Gi", RESOURCE: str(count * size)}
        gpus = [
            {"uuid": f"{name}-{n}", "model": model, "slices": size, "busy": rng.random()}
            for n in range(count)
        ]
        report = {"reportedAt": datetime.now(UTC).isoformat(), "gpus": gpus}
        api.put("nodes", {"metadata": {"name": name}, "status": {"allocatable": room}})
        api.put("gpunodes", {"metadata": {"name": name}, "status": report})
        for gpu in (f"{name}-{n}" for n in range(count) if rng.random() < 0.9):
            slices = round(size * rng.choice((0.5, 0.7, 1, 1, 1)))
            plan = PodPlan(places=(Place(containers=("main",), gpus=(gpu,), slices=slices),))
            api.put("pods", pod(gpu, slices, {PLAN: plan.text()}, nodeName=name))
    shapes = [(rng.choice(SIZES), rng.choice((1,) * 8 + (2, 4))) for _ in range(WAITING)]
    return [
        api.put("pods", pod(f"waiting-{n}", size * gpus, {"fairslice.io/gpus": str(gpus)}))
        for n, (size, gpus) in enumerate(shapes)
    ]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def running(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def holding_the_lease(api: ApiServer) -> Iterator[None]:
    done = threading.Event()

    def renew() -> None:
        while not done.wait(2):
            spec = {"holderIdentity": f"{socket.gethostname()}_bench", "renewTime": str(time.time())}
            api.put("leases", {"metadata": {"namespace": "fairslice", "name": SCHEDULER}, "spec": spec})

    (thread := threading.Thread(target=renew)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def schedule(connection: http.client.HTTPConnection, waiting: Object, names: list[str]) -> float | None:
    """The milliseconds of a pod's two calls, with their JSON; None if the server is not ready."""
    began_s = time.perf_counter()
    for verb in ("filter", "prioritize"):
        connection.request("POST", f"/{verb}", json.dumps({"Pod": waiting, "NodeNames": names}).encode())
        answer = json.loads(connection.getresponse().read())
        if "Error" in answer:
            return None
        if verb == "filter":
            names = answer["NodeNames"]
    return 1000 * (time.perf_counter() - began_s)


def timed(port: int, waiting: list[Object], names: list[str]) -> list[float]:
    """The median and the 99th percentile."""
    connection = http.client.HTTPConnection("127.0.0.1", port)

    def answers() -> float | None:
        connection.close()
        with suppress(OSError):
            return schedule(connection, waiting[0], names)
        return None

    wait_until("the server answers", answers, timeout_s=300)
    times_ms = [schedule(connection, each, names) or np.inf for each in waiting]
    return list(np.percentile(times_ms, [50, 99]))


def measure(node_count: int) -> list[float]:
    names, port, echo_port = [f"gpu-node-{n:05}.example" for n in range(node_count)], free_port(), free_port()
    with ExitStack() as stack:
        api = stack.enter_context(ApiServer(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        waiting = populate(api, names, random.Random(42))
        gc.freeze()  # or the stand-in's objects would make our own pauses the tail
        addresses = [f"--{part}-address=127.0.0.1:0" for part in ("metrics", "webhook")]
        options = [f"--kubeconfig={api.kubeconfig}", f"--extender-address=127.0.0.1:{port}", *addresses]
        controller = stack.enter_context(running("-m", "fairslice", "controller", *options))
        stack.enter_context(running("-c", ECHO, str(echo_port)))
        stack.enter_context(holding_the_lease(api))
        times_ms = [*timed(port, waiting, names), *timed(echo_port, waiting, names)]
        pages = int(Path(f"/proc/{controller.pid}/statm").read_text().split()[1])
        return [*times_ms, pages * resource.getpagesize() / MIB]


@click.command(help=__doc__)
@click.option(
    "--nodes", "counts", type=click.IntRange(1), multiple=True, default=(USUAL_NODES, 10 * USUAL_NODES)
)
def main(counts: tuple[int, ...]) -> None:
    figures = {count: measure(count) for count in counts}
    headings = ["Nodes", "Median, ms", "p99, ms", "Baseline median", "Baseline p99", "Controller, MiB"]
    table(
        "Filter plus prioritize:",
        headings,
        ([f"{n:,}", *(f"{x:.1f}" for x in row)] for n, row in figures.items()),
    )
    if USUAL_NODES in figures and figures[USUAL_NODES][1] > MOST_P99_MS:
        sys.exit(f"MISSED: p99 is above {MOST_P99_MS} ms")


if __name__ == "__main__":
    main()
