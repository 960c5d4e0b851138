"""Tells the controller which OpenStack instance this node is, where its Node has no providerID to say so."""

import asyncio
import json
import logging
import uuid
from pathlib import Path

from fairslice.core.scheduling.objects import INSTANCE
from fairslice.kube.api import ApiError
from fairslice.kube.informer import backoff_s
from fairslice.kube.own_node import OwnNode

log = logging.getLogger(__name__)

MAX_BYTES = 1 << 20
LOOK_AGAIN_S = 2.0


def read_instance(drive: Path) -> str | None:
    """The file can hold passwords, so no message quotes it."""
    path = drive / "openstack/latest/meta_data.json"
    try:
        with path.open("rb") as file:
            return str(uuid.UUID(json.loads(file.read(MAX_BYTES))["uuid"]))
    except OSError as error:
        log.warning("cannot read %s: %s. Mount the config drive, and restart the agent", path, error.strerror)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        log.warning("%s is not JSON of up to 1 MiB with an instance's uuid: check configDrive", path)
    return None


async def announce(drive: Path, node: OwnNode) -> None:
    """Again whenever the annotation goes, as it does when the Node is deleted and registers anew."""
    instance, failures = await asyncio.to_thread(read_instance, drive), 0
    while instance:
        try:
            if node.facts and node.facts.annotations.get(INSTANCE) != instance:
                await node.annotate(INSTANCE, instance)
            failures = 0
        except ApiError as error:
            if not failures:
                log.warning("cannot name the instance on this Node, and will try again: %s", error)
            failures += 1
            await asyncio.sleep(backoff_s(failures, error))
        await asyncio.sleep(LOOK_AGAIN_S)
