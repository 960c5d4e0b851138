"""A kubelet that starts deletes every plugin's socket."""

import asyncio
import tempfile
from pathlib import Path
from types import SimpleNamespace

from grpc.aio._server import Server

from fairslice.core.requests.request import RESOURCE
from fairslice.kubelet.plugin import SOCKET_NAME, DevicePlugin
from fairslice.sim.kubelet import Kubelet

OFFER = {"GPU-a::0": True}


def test_the_socket_is_made_again_for_each_new_kubelet_even_if_it_was_deleted_at_once(monkeypatch):
    start, deletions = Server.start, []

    async def start_and_lose_the_socket(server):
        await start(server)
        if deletions:
            deletions.pop().unlink()

    async def restart(root):
        kubelet = Kubelet(root)
        plugin = DevicePlugin(
            SimpleNamespace(health=lambda: OFFER, numa_node=lambda _: None), RESOURCE, root, False
        )
        serving = asyncio.create_task(plugin.run(on_rival=lambda: None))
        for at_once in (False, False, True):
            await kubelet.start()
            if at_once:  # before the plugin has had a look at it
                deletions.append(root / "device-plugins" / SOCKET_NAME)
            while kubelet.offered != OFFER:
                await asyncio.sleep(0.01)
            await kubelet.stop()
        serving.cancel()
        await asyncio.wait([serving])

    monkeypatch.setattr(Server, "start", start_and_lose_the_socket)
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too deep for sockets
        asyncio.run(asyncio.wait_for(restart(Path(folder)), 60))
    assert not deletions
