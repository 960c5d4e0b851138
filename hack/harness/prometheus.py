"""A real Prometheus on loopback, with the chart's rules, for tests."""

import json
import socket
import subprocess
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from hack.cluster import helm, tools
from hack.cluster.waiting import wait_until

PROGRAMS = tools.CACHE / "tools/prometheus/usr/bin"
RULE_FILES = sorted((helm.CHART / "files/rules").glob("*.yaml"))
DASHBOARD = helm.CHART / "files/dashboard.json"
INTERVAL_S = 0.5


def rule_groups() -> list[dict[str, Any]]:
    return [group for path in RULE_FILES for group in yaml.safe_load(path.read_text())["groups"]]


def promtool(*arguments: object, text: str = "") -> str:
    """Returns its complaints: nothing if it is content."""
    command = [str(PROGRAMS / "promtool"), *map(str, arguments)]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    return f"{result.returncode}: {result.stdout}{result.stderr}" if result.returncode else ""


class Prometheus:
    """It labels and scrapes its targets as the chart's PodMonitor has it done, but more often."""

    def __init__(self, folder: Path, ports: Mapping[str, int], groups: Sequence[Mapping[str, Any]]) -> None:
        """`ports` is by the name of the target's node."""
        ours = {"namespace": helm.NAMESPACE, "pod": "fairslice", "container": "fairslice"}
        targets = [
            {"targets": [f"127.0.0.1:{port}"], "labels": {"node": node, **ours}}
            for node, port in ports.items()
        ]
        interval = f"{INTERVAL_S * 1000:.0f}ms"
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "fairslice", "honor_labels": True, "static_configs": targets}],
        }
        (folder / "rules.yaml").write_text(json.dumps({"groups": groups}))
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        options = [
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={self.address}",
        ]
        with (folder / "prometheus.log").open("w") as log:
            self._process = subprocess.Popen([PROGRAMS / "prometheus", *options], cwd=folder, stderr=log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """The labels and the value of each series."""
        results = self._ask(f"query?{urllib.parse.urlencode({'query': expression})}").get("result", [])
        return [(each["metric"], float(each["value"][1])) for each in results]

    def alerts(self) -> list[dict[str, Any]]:
        return list(self._ask("alerts").get("alerts", []))

    def wait_for(self, expression: str) -> list[tuple[dict[str, str], float]]:
        return wait_until(f"Prometheus has {expression}", lambda: self.query(expression))

    def _ask(self, path: str) -> dict[str, Any]:
        """The answer is empty until Prometheus has started."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(f"http://{self.address}/api/v1/{path}", timeout=30) as answer:
                return dict(json.load(answer)["data"])
        except urllib.error.HTTPError as error:
            if error.code != 503:
                raise ValueError(f"{urllib.parse.unquote_plus(path)}: {error.read().decode()}") from None
        except OSError:
            if self._process.poll() is not None:
                raise
        return {}
