"""Stands in for prometheus-adapter: `metrics_adapter.py PORT CERTIFICATE KEY FILE`.

FILE has JSON with the name of one metric, and its value for each pod.
"""

import json
import ssl
import sys
from datetime import UTC, datetime
from pathlib import Path

from aiohttp import web

VERSION = "custom.metrics.k8s.io/v1beta2"


async def answer(request):
    name, values = json.loads(Path(sys.argv[4]).read_text())
    if request.path == f"/apis/{VERSION}":
        resource = {"name": f"pods/{name}", "namespaced": True, "kind": "MetricValueList", "verbs": ["get"]}
        return web.json_response(
            {"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": VERSION, "resources": [resource]}
        )
    if not request.path.endswith(f"/pods/*/{name}"):
        raise web.HTTPNotFound
    items = [
        {
            "describedObject": {"kind": "Pod", "namespace": "default", "name": pod, "apiVersion": "/v1"},
            "metric": {"name": name},
            "timestamp": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
            "value": f"{round(1000 * value)}m",
        }
        for pod, value in values.items()
    ]
    return web.json_response(
        {"kind": "MetricValueList", "apiVersion": VERSION, "metadata": {}, "items": items}
    )


if __name__ == "__main__":
    context, app = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), web.Application()
    context.load_cert_chain(*sys.argv[2:4])
    app.add_routes([web.get("/{path:.*}", answer)])
    web.run_app(app, port=int(sys.argv[1]), ssl_context=context, print=None)
