"""Where the commands that look at a cluster or an agent get their figures."""

import asyncio
import contextlib
import functools
import logging
import urllib.request
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from pydantic import ValidationError

from fairslice.cli.daemons import parse_address
from fairslice.cli.terminal import printable
from fairslice.core.errors import InputError
from fairslice.core.reports.pod_reports import AgentReport

if TYPE_CHECKING:
    from fairslice.kube.kubeconfig import Target

AGENT_TIMEOUT_S = 10
MAX_REPORT_BYTES = 64 << 20

kubeconfig_option = click.option(
    "--kubeconfig",
    type=click.Path(dir_okay=False, path_type=Path),
    help="[default: $KUBECONFIG, else ~/.kube/config]",
)
context_option = click.option("--context", help="[default: the kubeconfig's current context]")
agent_option = click.option(
    "--agent", metavar="HOST:PORT", help="Ask the agent at this --metrics-address, and no cluster."
)


@dataclass(frozen=True)
class ClusterFlags:
    kubeconfig: Path | None
    context: str | None
    namespace: str | None

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator["Target"]:
        # The Kubernetes client takes half a second to load.
        from fairslice.kube.api import ApiError
        from fairslice.kube.kubeconfig import locate

        target = locate(self.kubeconfig, self.context, self.namespace)
        logging.disable(logging.WARNING)  # an informer's retries would tear the screen
        try:
            async with target.api:
                yield target
        except* ApiError as errors:
            error: Any = errors.exceptions[0]
            cure = {
                401: "log in again",
                403: "choose a namespace with -n in which you have the rights, or ask for them",
            }.get(error.status, "check that `kubectl get pods` works")
            failure = InputError(f"the API server: {printable(str(error))}; {cure}")
        else:
            return
        finally:
            logging.disable(logging.NOTSET)
        raise failure


def cluster_options(command: Callable[..., None]) -> Callable[..., None]:
    """kubectl's flags, passed on as `cluster`."""

    @kubeconfig_option
    @context_option
    @click.option("-n", "--namespace", help="[default: the context's]")
    @functools.wraps(command)
    def with_flags(kubeconfig: Path | None, context: str | None, namespace: str | None, **rest: Any) -> None:
        # kubectl also takes -n=NAME.
        command(cluster=ClusterFlags(kubeconfig, context, namespace and namespace.removeprefix("=")), **rest)

    return with_flags


async def ask_agent(address: str) -> AgentReport:
    host, port = parse_address("--agent", address, "127.0.0.1:9410")
    url = f"http://{f'[{host}]' if ':' in host else host or '127.0.0.1'}:{port}/report"

    def fetch() -> bytes:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url, timeout=AGENT_TIMEOUT_S) as response:
            return bytes(response.read(MAX_REPORT_BYTES))

    try:
        return AgentReport.model_validate_json(await asyncio.to_thread(fetch))
    except ValidationError:
        cause = "the answer is not an agent's"
    except (OSError, HTTPException, ValueError) as error:
        cause = str(getattr(error, "reason", error))
    raise InputError(printable(f"no agent answers at {address} ({cause}): give its --metrics-address"))
