"""Building a machine."""

import re

import pytest

from fairslice.core.errors import InputError
from fairslice.core.units import GIB
from fairslice.sim.machine import Card, Machine, parse_cards
from tests.native.simgpu.client import CONTEXT_BYTES, open_context


def test_cards_are_read_from_counts_and_sizes():
    assert parse_cards("2x16Gi, 1x24Gi") == [Card(16 * GIB), Card(16 * GIB), Card(24 * GIB)]
    assert parse_cards("16Gi") == [Card(16 * GIB)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not describe cards"),
        ("2x", "does not describe cards"),
        ("0x16Gi", "no cards"),
        ("2xbig", "not a size"),
        ("100Mi", "driver's reserve"),
        ("9x1Gi,8x1Gi", "1 to 16 cards"),
    ],
)
def test_a_bad_description_names_its_fault(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_cards(text)


def test_a_machine_is_laid_out_like_a_driver_root_that_anyone_may_use(machine):
    files = [path for path in machine.root.rglob("*") if path.is_file()]
    assert {str(path.relative_to(machine.root)): path.stat().st_mode & 0o777 for path in files} == {
        "bin/nvidia-cuda-mps-control": 0o755,
        "lib/libcuda.so.1": 0o755,
        "lib/libnvidia-ml.so.1": 0o755,
        "dev/nvidiactl": 0o666,
        "dev/nvidia0": 0o666,
        "dev/nvidia5": 0o666,
    }
    assert (machine.root / "dev/nvidiactl").stat().st_blocks * 512 < 10**7
    assert len(set(machine.uuids)) == 2
    assert all(re.fullmatch(r"GPU-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", each) for each in machine.uuids)


def test_creating_again_disturbs_processes_only_if_the_cards_differ(tmp_path, start):
    first = Machine.create(tmp_path / "again", parse_cards("2x16Gi"))
    start(on=first).call(open_context)
    assert Machine.create(first.root, parse_cards("2x16Gi")).snapshot().used_bytes == CONTEXT_BYTES

    other = Machine.create(first.root, parse_cards("24Gi"))
    assert (other.snapshot().used_bytes, other.uuids) == (0, first.uuids[:1])
    assert not (other.root / "dev/nvidia1").exists()


def test_a_damaged_ledger_cannot_be_opened_but_can_be_rebuilt(tmp_path):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/nvidiactl").write_text("nonsense")
    with pytest.raises(InputError, match="not a ledger"):
        Machine(tmp_path)
    assert Machine.create(tmp_path, parse_cards("16Gi")).snapshot().processes == []


def test_a_fault_for_a_missing_card_or_an_unknown_call_is_refused(machine):
    with pytest.raises(InputError, match="no simulated GPU 2"):
        machine.raise_xid(2, 79)
    with pytest.raises(InputError, match="neither an NVML function"):
        machine.fail_nvml(0, "memroy", 3)
