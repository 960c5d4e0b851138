"""`fairslice convert`"""

import asyncio
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from fairslice.cli.sources import ClusterFlags, context_option, kubeconfig_option
from fairslice.cli.terminal import printable
from fairslice.controller.config import DEFAULTS
from fairslice.core.ecosystem import hkube, kai_queues, osmo
from fairslice.core.ecosystem.pool_drafts import PoolDraft, finish
from fairslice.core.ecosystem.translation import SETTING
from fairslice.core.errors import InputError
from fairslice.core.pool_specs.policy import read_policy
from fairslice.core.pool_specs.spec import namespace_name
from fairslice.core.requests.fields import Field
from fairslice.files import manifests, yaml_edits
from fairslice.kube import move_preview, pod_templates

_KINDS = "a workload, an HKube algorithm, a KAI Queue (scheduling.run.ai/v2) or OSMO's pools"


@click.command("convert")
@click.argument("paths", metavar="[FILE]...", type=click.Path(path_type=Path), nargs=-1)
@click.option(
    "--cluster", is_flag=True, help="Say what would become of the cluster's pods, and change nothing."
)
@click.option(
    "-n",
    "--namespace",
    "namespaces",
    multiple=True,
    help="Let it use the Pools; or, with --cluster, look only there. May be repeated.",
)
@click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True)
@kubeconfig_option
@context_option
def command(
    paths: tuple[Path, ...],
    cluster: bool,
    namespaces: tuple[str, ...],
    output: str,
    kubeconfig: Path | None,
    context: str | None,
) -> None:
    """Rewrite workloads with fairslice's keys, HKube algorithms as requests, or KAI Queues and OSMO pools as
    Pools.

    The files are YAML or JSON, and `-` is standard input. What cannot be carried over is said on stderr.
    """
    names = [namespace_name(each) for each in namespaces]
    if cluster == bool(paths):
        raise click.UsageError("Give either FILE or --cluster.")
    if cluster:
        _show(asyncio.run(_preview(ClusterFlags(kubeconfig, context, None), names)), output)
    else:
        _convert_files(paths, names, output)


def _convert_files(paths: tuple[Path, ...], namespaces: list[str], output: str) -> None:
    files = [manifests.read_with_text(path) for path in paths]
    copies = {each.node: replace(each, value=yaml_edits.copy(each.value)) for _, old in files for each in old}
    sources = [(each, Field(each.value)) for document in copies.values() for each in document.items()]
    roots = [root for _, root in sources]
    templates = [each for root in roots for each in pod_templates.find(root)]
    made = _convert_in_place(roots, templates, namespaces) if templates else _convert(roots, namespaces)

    errors = [each.diagnostic(*mistake) for each, root in sources for mistake in root.mistakes]
    warnings = [each.diagnostic(*warning) for each, root in sources for warning in root.warnings]
    warnings += [
        each.diagnostic((), "this document has aliases, so it is written anew, without its comments")
        for _, documents in files
        for each in documents
        if output == "yaml" and each.value != copies[each.node].value and yaml_edits.has_aliases(each.node)
    ]
    for diagnostic in manifests.in_order(errors or warnings):
        click.echo(f"{'Error' if errors else 'Warning'}: {diagnostic}", err=True)
    if errors:
        raise SystemExit(2)
    if not made:
        raise InputError(f"there is nothing to convert: give {_KINDS}")
    if output == "json":
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": made}, indent=2, default=str))
    elif templates:
        texts = [
            yaml_edits.rewrite(text, [(each.node, each.value, copies[each.node].value) for each in documents])
            for text, documents in files
        ]
        click.echo("---\n".join(texts).encode(), nl=False)
    else:
        click.echo(yaml_edits.dump(*made), nl=False)


def _convert_in_place(roots: list[Field], templates: list[Any], namespaces: list[str]) -> list[Any]:
    """Queues become Pools where they stand. All other objects stay."""
    pod_groups = [root for root in roots if root["kind"].value == "PodGroup"]
    for template, owners in templates:
        pod_templates.convert(template, owners, pod_groups)
    queues = list(filter(kai_queues.is_queue, roots))
    for queue, pool in zip(queues, _convert(queues, namespaces), strict=True):
        assert isinstance(queue.value, dict)
        queue.value.clear()
        queue.value.update(pool)
    for root in roots:
        pod_templates.warn_of_what_is_left(root)
        if not root["kind"].given:
            root.warn("this is left as it is: convert HKube's and OSMO's files by themselves")
    return [root.value for root in roots]


def _convert(roots: list[Field], namespaces: list[str]) -> list[dict[str, Any]]:
    requests, drafts = [], list[PoolDraft]()
    for root in roots:
        if hkube.is_algorithm(root):
            requests.append(hkube.convert(root))
        elif kai_queues.is_queue(root):
            drafts.append(kai_queues.draft(root))
        elif found := list(osmo.drafts(root)):
            drafts += found
        else:
            root.warn(f"this is skipped: it is not {_KINDS}")
    if requests and (drafts or namespaces):
        raise InputError("algorithms do not become Pools: convert them by themselves, with no --namespace")
    pools = finish(drafts, namespaces)
    if not any(root.mistakes for root in roots):
        for mistake in read_policy(pools)[1]:
            drafts[mistake.place].source.refuse(f"as a Pool, {mistake}")
    return pools or [each for each in requests if each]


async def _preview(cluster: ClusterFlags, namespaces: list[str]) -> list[move_preview.Outcome]:
    async with cluster.connect() as (api, _):
        return await move_preview.preview(api, namespaces, DEFAULTS.take_over_schedulers)


def _show(outcomes: list[move_preview.Outcome], output: str) -> None:
    if output == "json":
        click.echo(json.dumps([each.model_dump() for each in outcomes], indent=2))
        return
    pods = Counter[str]()
    headings = {"unchanged": "Will run unchanged", "changed": "Will change", "refused": "Will be refused"}
    for verdict, heading in headings.items():
        for each in (each for each in outcomes if each.verdict == verdict):
            if not pods[verdict]:
                click.echo(click.style(heading, bold=True))
            pods[verdict] += each.pods
            size = "1 pod" if each.pods == 1 else f"{each.pods} pods"
            click.echo(printable(f"  {each.namespace}/{each.workload} ({each.system}, {size})"))
            for reason in each.reasons:
                click.echo(printable(f"    {reason}"))
    if not outcomes:
        click.echo("No pod is written for another GPU system.")
        return
    click.echo("\nPods: " + ", ".join(f"{pods[verdict]} {verdict}" for verdict in headings) + ".")
    click.echo(f"This assumes {SETTING}: [{', '.join(sorted({each.system for each in outcomes}))}].")
