"""Writes the two files that follow from the chart: `python -m hack.generate.chart`.

The values' schema takes in those of the programs' configuration files, so that a misspelt key stops
`helm install` and not a rollout. The plain manifest is the chart with its default values.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairslice.controller.config import ControllerConfig
from fairslice.files.config_files import Section
from fairslice.node.config import AgentConfig
from hack.cluster import helm

Schema = dict[str, Any]

MANIFEST_HEAD = f"""\
# fairslice with the chart's default values, for use without Helm: see docs/how-to/install.md.
# Written by `python -m hack.generate.chart`.
apiVersion: v1
kind: Namespace
metadata:
  name: {helm.NAMESPACE}
  labels:
    # The agent's hostPID and hostPath volumes need this level.
    pod-security.kubernetes.io/enforce: privileged
"""

TEXT: Schema = {"type": "string"}
FLAG: Schema = {"type": "boolean"}
COUNT: Schema = {"type": "integer", "minimum": 1}
FOLDER: Schema = {"type": "string", "pattern": "^/.*[^/]$"}
LABELS: Schema = {"type": "object", "additionalProperties": TEXT}
IMAGE = {"repository": {**TEXT, "minLength": 1}, "tag": TEXT}
PLACEMENT = {
    "nodeSelector": LABELS,
    "tolerations": {"type": "array", "items": {"type": "object"}},
    "priorityClassName": TEXT,
}


def section(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def resources(*limited: str) -> Schema:
    quantities = {name: {"type": ["string", "number"]} for name in ("cpu", "memory", "ephemeral-storage")}
    return section(
        requests=section(**quantities), limits=section(**{name: quantities[name] for name in limited})
    )


def configuration(kind: type[Section], *set_by_the_chart: str) -> Schema:
    whole = kind.model_json_schema()

    def strict(part: Any) -> Any:
        """With references resolved and unknown keys refused, and without what only describes."""
        if isinstance(part, list):
            return list(map(strict, part))
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            return strict(whole["$defs"][part["$ref"].rpartition("/")[2]])
        if "properties" in part:
            return section(**{key: strict(value) for key, value in part["properties"].items()})
        # A null never arrives, as helm takes it to mean "leave this key out".
        if len(choices := [each for each in part.get("anyOf", []) if each != {"type": "null"}]) == 1:
            return strict(choices[0])
        return {
            key: strict(value) for key, value in part.items() if key not in ("title", "default", "format")
        }

    properties = strict(whole)["properties"]
    return section(
        **{key: properties[key] for key in properties if key not in ("version", "mode", *set_by_the_chart)}
    )


def values_schema() -> str:
    agent_config = configuration(AgentConfig, "kubeletRoot", "hostRoot", "cdiDir")
    keys = agent_config["properties"]
    keys["enforcement"] = {"enum": [*keys["enforcement"]["enum"], False]}  # YAML reads a bare `off` as false
    keys["driverRoot"] = keys["cgroupRoot"] = keys["configDrive"] = FOLDER
    any_resources = resources("cpu", "memory", "ephemeral-storage")
    agent = dict(
        simulate=TEXT,
        config=agent_config,
        stateDir=FOLDER,
        kubeletRoot=FOLDER,
        runtimeClassName=TEXT,
        privileged=FLAG,
        affinity={"type": "object"},
        maxUnavailable={"anyOf": [COUNT, {**TEXT, "pattern": "^[1-9][0-9]*%$"}]},
        resources=resources("memory", "ephemeral-storage"),
        **PLACEMENT,
    )
    schema = section(
        mode={"enum": ["controller", "node", "kai"]},
        image=section(
            **IMAGE,
            pullPolicy={"enum": ["Always", "IfNotPresent", "Never"]},
            pullSecrets={"type": "array", "items": TEXT},
        ),
        agent=section(
            **agent, groupLabel=TEXT, groups={"type": "object", "additionalProperties": section(**agent)}
        ),
        controller=section(
            config=configuration(ControllerConfig, "dra"),
            openstackSecret={**TEXT, "minLength": 1},
            replicas=COUNT,
            resources=any_resources,
            **PLACEMENT,
        ),
        scheduler=section(image=section(**IMAGE), resources=any_resources),
        monitoring=section(podMonitor=FLAG, rules=FLAG, dashboard=FLAG, labels=LABELS, kaiNamespace=TEXT),
        networkPolicy=section(
            enabled=FLAG,
            metricsNamespaces={"type": "array", "items": TEXT},
            metricsFrom={"type": "array", "items": {"type": "object"}},
        ),
        alwaysRenderUninstallHook=FLAG,
        criticalPodQuota=FLAG,
        openshift=FLAG,
        **{"global": {"type": "object"}},  # which a parent chart passes down
    )
    return json.dumps({"$schema": "http://json-schema.org/draft-07/schema#", **schema}, indent=2) + "\n"


def manifest() -> str:
    return MANIFEST_HEAD + helm.render_text({})


GENERATED: dict[Path, Callable[[], str]] = {
    helm.CHART / "values.schema.json": values_schema,
    helm.CHART.parent / "fairslice.yaml": manifest,
}

if __name__ == "__main__":
    for path, make in GENERATED.items():
        path.write_text(make())
