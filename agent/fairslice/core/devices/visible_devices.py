"""Which GPUs `CUDA_VISIBLE_DEVICES` names.

CUDA passes over an entry that it cannot read, and all that follow it. Here that is an error, since the
command would run on fewer GPUs than were asked for.
"""

import re
from collections.abc import Collection, Sequence

from fairslice.core.devices.gpus import Gpu, Skipped
from fairslice.core.errors import InputError, quoted

VARIABLE = "CUDA_VISIBLE_DEVICES"

_INDEX = re.compile(r"[0-9]{1,4}")
_UUID = re.compile(r"(GPU|MIG)-[0-9a-fA-F][0-9a-fA-F-]{0,35}")
# Drivers before 470 named an instance by its GPU and its two IDs, and later ones still accept that.
_INSTANCE_PATH = re.compile(r"MIG-(GPU-[0-9a-fA-F-]{1,36})/([0-9]{1,4})/([0-9]{1,4})")
_OTHERWISE = "or unset it, or give --gpu"


def parse(text: str) -> list[str]:
    entries = [entry.strip() for entry in text.strip().removesuffix(",").split(",")]
    if entries in ([""], ["-1"]):
        raise InputError(f"{VARIABLE} is {quoted(text)}, which hides every GPU: name one in it, {_OTHERWISE}")
    for entry in entries:
        if not any(form.fullmatch(entry) for form in (_INDEX, _UUID, _INSTANCE_PATH)):
            raise InputError(
                f"{VARIABLE} has the entry {quoted(entry)}: write indexes or UUIDs as `nvidia-smi -L` shows "
                f"them, like 0,1 or GPU-8932f937, {_OTHERWISE}"
            )
    return entries


def resolve(
    entries: Sequence[str], cards: Collection[Gpu], skipped: Collection[Skipped], in_bus_order: bool
) -> list[list[Gpu]]:
    """For each entry, the devices that it may mean: one, or the MIG instances of one GPU.

    `in_bus_order` says that CUDA numbers the GPUs as NVML does. Otherwise it puts the fastest first.
    """
    models = {card.model for card in cards if not card.instance}
    models |= {card.model.partition(" MIG ")[0] for card in cards if card.instance}
    models |= {each.model for each in skipped if each.model}
    if len(models) > 1 and not in_bus_order and any(map(_INDEX.fullmatch, entries)):
        raise InputError(
            f"{VARIABLE} has an index, but this machine's GPUs are of several models, which CUDA and "
            "nvidia-smi may number differently: write UUIDs, set CUDA_DEVICE_ORDER=PCI_BUS_ID, or give --gpu"
        )
    choices = [_named(entry, cards, skipped) for entry in entries]
    for number, (entry, choice) in enumerate(zip(entries, choices, strict=True)):
        if choice in choices[:number]:
            raise InputError(f"{VARIABLE} names {choice[0]} twice: remove {quoted(entry)} from it")
    return choices


def _named(entry: str, cards: Collection[Gpu], skipped: Collection[Skipped]) -> list[Gpu]:
    found = [card for card in cards if _names_gpu(entry, card.index, card.whole_uuid)]
    instances = [card for card in cards if _names_instance(entry, card)]
    unused = [each for each in skipped if _names_gpu(entry, each.index, each.uuid or "")]
    what = f"{quoted(entry)} in {VARIABLE}"
    if len({card.whole_uuid for card in found}) + len(instances) + len(unused) > 1:
        raise InputError(f"{what} begins more than one UUID: write more of it")
    if unused:
        raise InputError(f"{what} is GPU {unused[0].index}, which this agent skips: {unused[0].reason}")
    if not (named := found or instances):
        known = ", ".join(map(str, cards)) or "none"
        raise InputError(f"{what} names no GPU of this agent, which has {known}: correct it, {_OTHERWISE}")
    if not (healthy := [card for card in named if not card.fault]):
        raise InputError(f"{what} is {named[0]}, which is out of service: {named[0].fault}")
    return healthy


def _names_gpu(entry: str, index: int, uuid: str) -> bool:
    return int(entry) == index if _INDEX.fullmatch(entry) else _begins(entry, uuid)


def _names_instance(entry: str, card: Gpu) -> bool:
    if not card.instance:
        return False
    if path := _INSTANCE_PATH.fullmatch(entry):
        ids = card.instance.gpu_instance, card.instance.compute_instance
        return _begins(path[1], card.whole_uuid) and (int(path[2]), int(path[3])) == ids
    return _begins(entry, card.uuid)


def _begins(entry: str, uuid: str) -> bool:
    return uuid.lower().startswith(entry.lower())
