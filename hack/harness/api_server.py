"""A stand-in for the API server, on loopback, that can be made to fail.

It keeps any object under any path, with no schema. Whatever depends on validation, admission or RBAC is
tested on the real one.
"""

import asyncio
import contextlib
import json
import re
import secrets
import uuid
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

from aiohttp import web

from hack.harness.background import Background

Object = dict[str, Any]

HISTORY = 1000
BOOKMARK_S = 60

_PATH = re.compile(r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(?:/([^/]+))?")


class _Change(NamedTuple):
    version: int
    resource: str
    kind: str
    item: Object


class ApiServer:
    """A context manager. Resources are named as in paths: `pods`, `nodes`, `events`, `gpunodes`."""

    def __init__(self, folder: Path) -> None:
        self._listings: dict[str, tuple[int, list[Object]]] = {}  # what is left of each, by its token
        self.kubeconfig, self.token_path = folder / "kubeconfig", folder / "token"
        self.requests = Counter[tuple[str, str]]()  # by verb and resource, refused ones too
        self.status: int | None = None  # if set, the answer to every request
        self.silent = False  # requests hang and watches say nothing, until it is unset
        self._objects: dict[str, dict[tuple[str, str], Object]] = defaultdict(dict)
        self._history: deque[_Change] = deque(maxlen=HISTORY)
        self._version = self._port = 0
        self._watches: set[asyncio.Queue[_Change | None]] = set()
        self._background = Background()
        self._runner: web.ServerRunner | None = None

    def __enter__(self) -> Self:
        self.rotate_token()
        self.up()
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{self._port}"}}],
            "users": [{"name": "it", "user": {"tokenFile": str(self.token_path)}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        return self

    def __exit__(self, *_: object) -> None:
        self.down()
        self._background.close()

    def put(self, resource: str, item: Object) -> Object:
        """Creates the object, or merges this into the one of its name."""
        return self._background.call(self._put, resource, item)

    def remove(self, resource: str, name: str, namespace: str = "") -> None:
        self._background.call(self._remove, resource, (namespace, name))

    def objects(self, resource: str) -> list[Object]:
        return self._background.call(lambda: list(self._objects[resource].values()))

    # Faults

    def down(self) -> None:
        if self._runner:
            self.end_watches()
            self._background.run(self._runner.cleanup())
        self._runner = None

    def up(self) -> None:
        async def listen() -> None:
            server = web.Server(self._answer, handler_cancellation=True, access_log=None)
            self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self._port).start()
            self._port = self._runner.addresses[0][1]

        if not self._runner:
            self._background.run(listen())

    def end_watches(self) -> None:
        self._background.call(self._tell_watches, None)

    def compact(self) -> None:
        """Watches end, and one that resumes is answered with 410."""

        def forget() -> None:
            self._version += 1
            self._history.clear()

        self._background.call(forget)
        self.end_watches()

    def rotate_token(self) -> None:
        """The old token is refused at once. Watches that are open go on."""
        self._token = secrets.token_hex()
        draft = self.token_path.with_suffix(".new")
        draft.write_text(self._token)
        draft.replace(self.token_path)

    # Objects. A stored one is never changed, so it can be handed out.

    def _put(self, resource: str, item: Object) -> Object:
        metadata = item["metadata"]
        name = metadata.get("name") or metadata["generateName"] + secrets.token_hex(4)
        key = metadata.get("namespace") or "", name
        old = self._objects[resource].get(key)
        new = _merged(old or {"metadata": {"name": name, "uid": str(uuid.uuid4())}}, item)
        self._objects[resource][key] = self._announce(resource, "MODIFIED" if old else "ADDED", new)
        return self._objects[resource][key]

    def _remove(self, resource: str, key: tuple[str, str]) -> None:
        if old := self._objects[resource].pop(key, None):
            self._announce(resource, "DELETED", old)

    def _announce(self, resource: str, kind: str, item: Object) -> Object:
        self._version += 1
        item = _merged(item, {"metadata": {"resourceVersion": str(self._version)}})
        self._history.append(change := _Change(self._version, resource, kind, item))
        self._tell_watches(change)
        return change.item

    def _tell_watches(self, change: _Change | None) -> None:
        for watch in self._watches:
            watch.put_nowait(change)

    # HTTP

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if not (match := _PATH.fullmatch(request.path)):
            return _refusal(404)
        namespace, resource, name, part = (each or "" for each in match.groups())
        verb = "WATCH" if "watch" in request.query else request.method
        self.requests[verb, resource] += 1
        await self._find_voice()
        if self.status or request.headers.get("Authorization") != f"Bearer {self._token}":
            return _refusal(self.status or 401)
        if verb == "WATCH":
            return await self._watch(request, resource)
        body = await request.json() if request.can_read_body else {}
        stored = self._objects[resource]
        if not name and verb == "GET":
            return web.json_response(self._page(stored.values(), request))
        if not name:
            taken = (namespace, body["metadata"].get("name")) in stored
            return _refusal(409) if taken else web.json_response(self._put(resource, body), status=201)
        if not (item := stored.get((namespace, name))):
            return _refusal(404)
        if verb == "DELETE" or part == "eviction":
            self._remove(resource, (namespace, name))
        elif verb in ("PATCH", "PUT"):
            names = {key: item["metadata"].get(key) for key in ("namespace", "name")}
            item = self._put(resource, body | {"metadata": body.get("metadata", {}) | names})
        return web.json_response(item)

    def _page(self, stored: Iterable[Object], request: web.BaseRequest) -> Object:
        if token := request.query.get("continue"):
            version, items = self._listings.pop(token)
        else:
            version, items = self._version, [item for item in stored if _is_selected(item, request)]
        limit, metadata = int(request.query.get("limit", len(items))), {"resourceVersion": str(version)}
        if items[limit:]:
            metadata["continue"] = token = secrets.token_hex(8)
            self._listings[token] = version, items[limit:]
        return {"items": items[:limit], "metadata": metadata}

    async def _watch(self, request: web.BaseRequest, resource: str) -> web.StreamResponse:
        response, since = web.StreamResponse(), int(request.query.get("resourceVersion") or self._version)
        changes: asyncio.Queue[_Change | None] = asyncio.Queue()
        expired = since < self._version - len(self._history)
        for missed in self._history:
            if missed.version > since:
                changes.put_nowait(missed)

        async def say(kind: str, item: Object) -> None:
            await self._find_voice()
            await response.write(json.dumps({"type": kind, "object": item}).encode() + b"\n")

        self._watches.add(changes)
        with contextlib.suppress(ConnectionError), contextlib.ExitStack() as stack:
            stack.callback(self._watches.remove, changes)
            await response.prepare(request)
            while not expired:
                try:
                    if not (change := await asyncio.wait_for(changes.get(), BOOKMARK_S)):
                        return response
                    if change.resource == resource and _is_selected(change.item, request):
                        await say(change.kind, change.item)
                    since = change.version
                except TimeoutError:
                    await say("BOOKMARK", {"metadata": {"resourceVersion": str(since)}})
            await say("ERROR", {"code": 410, "message": f"too old resource version: {since}"})
        return response

    async def _find_voice(self) -> None:
        while self.silent:
            await asyncio.sleep(0.02)


def _refusal(status: int) -> web.Response:
    headers = {"Retry-After": "1"} if status == 429 else {}
    return web.json_response({"code": status, "message": f"status {status}"}, status=status, headers=headers)


def _is_selected(item: Object, request: web.BaseRequest) -> bool:
    """Takes one field selector, like `spec.nodeName=x`."""
    field, _, wanted = request.query.get("fieldSelector", "").partition("=")
    section, _, key = field.partition(".")
    return not field or item.get(section, {}).get(key) == wanted


def _merged(old: Any, patch: Any) -> Any:
    """A JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    base = old if isinstance(old, dict) else {}
    changed = {key: _merged(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in (base | changed).items() if value is not None}
