"""A stand-in for Nova and Ironic, after their API references: the few calls that list and show machines.

It asks the real Keystone about each token, and applies the services' default policies.
"""

import hashlib
import socket
from typing import Any
from urllib.parse import urlencode

import aiohttp
from aiohttp import web

from hack.harness.background import Background

Json = dict[str, Any]

PAGE_SIZE = 2  # Nova's and Ironic's `max_limit`
_IRONIC_SUMMARY = "uuid,instance_uuid,name,maintenance,power_state,provision_state"


class Compute:
    """`servers` and `nodes` are by ID, and may be changed at any time."""

    def __init__(self, listener: socket.socket, keystone_url: str) -> None:
        self.servers: dict[str, Json] = {}
        self.nodes: dict[str, Json] = {}
        self.status: int | None = None  # if set, the answer to every call but those for versions
        self._keystone_url, self._background = keystone_url, Background()
        application = web.Application()
        application.add_routes(
            [
                web.get("/compute/v2.1{slash:/?}", self._version),
                web.get("/compute/v2.1/servers/detail", self._list_servers),
                web.get("/compute/v2.1/servers/{id}", self._show_server),
                web.get("/baremetal/v1{slash:/?}", self._version),
                web.get("/baremetal/v1/nodes", self._list_nodes),
            ]
        )
        self._runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.1)

        async def start() -> None:
            await self._runner.setup()
            await web.SockSite(self._runner, listener).start()

        self._background.run(start())

    def close(self) -> None:
        self._background.run(self._runner.cleanup())
        self._background.close()

    def add_server(self, uuid: str, project: str, host: str, flavor: str, extra_specs: Json) -> None:
        self.servers[uuid] = {
            "id": uuid,
            "status": "ACTIVE",
            "tenant_id": project,
            "hostId": hashlib.sha224((project + host).encode()).hexdigest(),
            "flavor": {"original_name": flavor, "vcpus": 8, "ram": 65536, "extra_specs": extra_specs},
            "OS-EXT-AZ:availability_zone": "zone-a",
            "OS-EXT-SRV-ATTR:host": host,
            "OS-EXT-SRV-ATTR:hypervisor_hostname": host,
        }

    def add_node(self, uuid: str, instance: str | None, resource_class: str, properties: Json) -> None:
        fields = {"instance_uuid": instance, "resource_class": resource_class, "properties": properties}
        self.nodes[uuid] = {"uuid": uuid, "provision_state": "active", **fields}

    async def _version(self, request: web.Request) -> web.Response:
        name, least, most = ("v2.1", "2.1", "2.96") if "compute" in request.path else ("v1", "1.1", "1.90")
        links = [{"rel": "self", "href": str(request.url)}]
        version = {"id": name, "status": "CURRENT", "min_version": least, "version": most, "links": links}
        return web.json_response({"version": version})

    async def _token(self, request: web.Request) -> Json:
        secret = request.headers.get("X-Auth-Token", "")
        headers = {"X-Auth-Token": secret, "X-Subject-Token": secret}
        async with aiohttp.request("GET", f"{self._keystone_url}/auth/tokens", headers=headers) as answer:
            if not answer.ok:
                raise web.HTTPUnauthorized
            token: Json = (await answer.json())["token"]
        token["roles"] = [role["name"] for role in token["roles"]]
        if "reader" not in token["roles"] or ("compute" in request.path and "project" not in token):
            raise web.HTTPForbidden
        return token

    def _answer(self, body: Json, status: int = 200) -> web.Response:
        return web.json_response({} if self.status else body, status=self.status or status)

    async def _list_servers(self, request: web.Request) -> web.Response:
        token = await self._token(request)
        own = [each for each in self.servers.values() if each["tenant_id"] == token["project"]["id"]]
        page, link = _page(request, own, "id")
        links = {"servers_links": [{"rel": "next", "href": link}]} if link else {}
        return self._answer({"servers": [_shown(each, request, token) for each in page], **links})

    async def _show_server(self, request: web.Request) -> web.Response:
        token, server = await self._token(request), self.servers.get(request.match_info["id"])
        if not server or not ("admin" in token["roles"] or server["tenant_id"] == token["project"]["id"]):
            return self._answer({"itemNotFound": {"code": 404, "message": "no such instance"}}, 404)
        return self._answer({"server": _shown(server, request, token)})

    async def _list_nodes(self, request: web.Request) -> web.Response:
        token, fields = await self._token(request), request.query.get("fields", _IRONIC_SUMMARY).split(",")
        if "resource_class" in fields and _minor(request, "X-OpenStack-Ironic-API-Version") < 21:
            raise web.HTTPNotAcceptable
        # A project sees only the nodes that it owns or leases, and these have neither owner nor lessee.
        page, link = _page(request, list(self.nodes.values()) if "system" in token else [], "uuid")
        nodes = [{key: node.get(key) for key in fields} for node in page]
        return self._answer({"nodes": nodes} | ({"next": link} if link else {}))


def _page(request: web.Request, items: list[Json], key: str) -> tuple[list[Json], str | None]:
    """A full page has a link, even if it is the last."""
    rest = [
        each for each in sorted(items, key=lambda i: i[key]) if each[key] > request.query.get("marker", "")
    ]
    if len(page := rest[:PAGE_SIZE]) < PAGE_SIZE:
        return page, None
    return page, f"{request.url.with_query(None)}?{urlencode({**request.query, 'marker': page[-1][key]})}"


def _minor(request: web.Request, header: str) -> int:
    return int(request.headers.get(header, ".1").rpartition(".")[2])


def _shown(server: Json, request: web.Request, token: Json) -> Json:
    shown = {k: v for k, v in server.items() if "admin" in token["roles"] or "OS-EXT-SRV-ATTR" not in k}
    is_recent = _minor(request, "X-OpenStack-Nova-API-Version") >= 47
    return shown if is_recent else {**shown, "flavor": {"id": "1", "links": []}}
