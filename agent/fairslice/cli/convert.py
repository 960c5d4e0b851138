"""`fairslice convert`"""

import json
import re
from pathlib import Path
from typing import Any

import click
import yaml

from fairslice.core.ecosystem import hkube, kai_queues, osmo
from fairslice.core.ecosystem.pool_drafts import PoolDraft, finish
from fairslice.core.errors import InputError
from fairslice.core.pools.policy import read_policy
from fairslice.core.pools.spec import namespace_name
from fairslice.core.requests.fields import Field
from fairslice.files import manifests

_KINDS = "an HKube algorithm, a KAI Queue (scheduling.run.ai/v2) or OSMO's pools"


@click.command("convert")
@click.argument("paths", metavar="FILE...", type=click.Path(path_type=Path), nargs=-1, required=True)
@click.option("-n", "--namespace", "namespaces", multiple=True, help="Let it use the Pools. May be repeated.")
@click.option("-o", "--output", type=click.Choice(["yaml", "json"]), default="yaml", show_default=True)
def command(paths: tuple[Path, ...], namespaces: tuple[str, ...], output: str) -> None:
    """Translate HKube algorithms into requests, or KAI Queues and OSMO pools into Pools.

    The files are YAML or JSON, and `-` is standard input. What cannot be carried over is said on stderr.
    """
    sources = [(each, Field(each.value)) for path in paths for each in manifests.read(path)]
    made = _convert([root for _, root in sources], [namespace_name(each) for each in namespaces])
    errors = [each.diagnostic(*mistake) for each, root in sources for mistake in root.mistakes]
    warnings = [each.diagnostic(*warning) for each, root in sources for warning in root.warnings]
    for diagnostic in manifests.in_order(errors or warnings):
        click.echo(f"{'Error' if errors else 'Warning'}: {diagnostic}", err=True)
    if errors:
        raise SystemExit(2)
    if not made:
        raise InputError(f"there is nothing to convert: give {_KINDS}")
    if output == "json":
        click.echo(json.dumps({"apiVersion": "v1", "kind": "List", "items": made}, indent=2))
    else:
        click.echo(yaml.dump_all(made, Dumper=_Dumper, sort_keys=False), nl=False)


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


class _Dumper(yaml.SafeDumper):
    """Also quotes the texts that kubectl, unlike PyYAML, would read as a boolean or a number."""


_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"([yYnN]|[0-9.]+([eE][-+]?[0-9]+)?|0o[0-7]+)$"), None
)
