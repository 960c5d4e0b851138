"""Other device plugins that hand out the same cards."""

import re
from collections.abc import Collection, Mapping

from fairslice.core.devices.gpus import Gpu

# NVIDIA's plugin and those made from it put the UUID in each ID; GKE's names the device file.
_CARD_NAME = re.compile(r"(?:GPU|MIG)-[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|^nvidia[0-9]+(?=/|$)")


def find(
    cards: Collection[Gpu], offered: Mapping[str, Collection[str]], held: Mapping[str, Collection[str]]
) -> dict[str, str]:
    """By GPU, who else has it. The maps give the IDs of other resources."""
    rivals: dict[str, str] = {}
    for ids_by_resource, text in (
        (held, "a pod still holds it as {}"),
        (offered, "another plugin offers it as {}"),
    ):
        for resource, ids in sorted(ids_by_resource.items()):
            names = {match[0] for each in ids if (match := _CARD_NAME.search(each))}
            taken = (card for card in cards if names & {card.uuid, card.whole_uuid, f"nvidia{card.minor}"})
            rivals |= {card.uuid: text.format(resource) for card in taken}
    return rivals
