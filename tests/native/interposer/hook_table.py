"""The interposer's hook table, read from its source."""

import re
from pathlib import Path
from typing import NamedTuple

SOURCE = Path(__file__).resolve().parents[3] / "agent/native/interposer/base/hooks.def"


class Hook(NamedTuple):
    symbol: str  # as exported: cuMemsetD8_v2_ptds
    abi: str  # as NVIDIA's typedefs name it: cuMemsetD8_v7000_ptds


HOOKS = [
    Hook(f"{name}{suffix}{twin}", f"{name}_v{version}{twin}")
    for name, suffix, version, twin in re.findall(
        r"^(?:HOOK|PER_THREAD)\((\w+), (\w*), (\d+)(?:, (\w+))?\)$", SOURCE.read_text(), re.MULTILINE
    )
]
