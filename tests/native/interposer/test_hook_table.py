"""The hook table against NVIDIA's headers, so that a new call cannot slip by unnoticed."""

import re
import tomllib
from fnmatch import fnmatchcase
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.native.interposer.hook_table import HOOKS

WHEELS = ["nvidia-cuda-runtime-cu12", "nvidia-cuda-runtime"]
HOOKED = {hook.abi for hook in HOOKS}
UNHOOKED = tomllib.loads(Path(__file__).with_name("unhooked.toml").read_text())["unhooked"]
PATTERNS = [pattern for group in UNHOOKED for pattern in group["calls"]]

# A wide net: whatever sounds like memory or work, takes a stream, or gives an address.
SUSPECT_NAME = re.compile(
    "Alloc|Create|Load|Import|Export|Open|Map|Bind|Attach|Retain|Instantiate|Upload|Update|Clone|Restore|SetLimit|"
    "Pool|Add.*Node|Free|Destroy|Release|Reset|Trim|Detach|Launch|Memcpy|Memset|Cpy|Async|MemGetInfo|TotalMem"
)
SUSPECT_PARAMETER = re.compile(r"\bCUstream\b|\bCUdeviceptr\w*\s*\*")


def suspects(wheel):
    header = next(file for file in distribution(wheel).files if file.name == "cudaTypedefs.h").read_text()
    abis = re.findall(r"\*\s*PFN_(\w+)\)\s*\(([^;]*)\);", header)
    assert len(abis) > 500
    return {
        abi for abi, parameters in abis if SUSPECT_NAME.search(abi) or SUSPECT_PARAMETER.search(parameters)
    }


def name_of(abi):
    return re.sub(r"_v\d+(_pt..)?$", "", abi)


def covers(pattern, abi):
    """A call that is hooked in one ABI is excused in another only by a pattern that gives the version."""
    if "_v" in pattern:
        return fnmatchcase(abi, pattern)
    return fnmatchcase(name_of(abi), pattern) and name_of(abi) not in set(map(name_of, HOOKED))


@pytest.mark.parametrize("wheel", WHEELS)
def test_every_call_that_may_take_memory_or_start_work_is_hooked_or_has_a_reason_not_to_be(wheel):
    unhooked = suspects(wheel) - HOOKED
    assert sorted(abi for abi in unhooked if not any(covers(pattern, abi) for pattern in PATTERNS)) == []


def test_every_excuse_has_a_reason_and_is_still_needed():
    unhooked = set().union(*map(suspects, WHEELS)) - HOOKED
    assert all(group["reason"] for group in UNHOOKED)
    assert [pattern for pattern in PATTERNS if not any(covers(pattern, abi) for abi in unhooked)] == []
