"""Bad limits files and a senseless arbiter, under the address and undefined-behaviour sanitizers."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from random import Random

import pytest

from fairslice.core.requests.request import MAX_GPUS_PER_CONTAINER
from fairslice.core.units import GIB
from fairslice.service.sockets import short_path
from fairslice.sim.machine import Card
from hack.cluster.waiting import wait_until
from hack.harness import nonsense
from tests.native.tools import INTERPOSER_SOURCES, compile_program, gcc, program, sanitized_command


def limits_file(time_limit_ppm, gpus):
    lines = ["fairslice-limits 1", f"time-limit-ppm {time_limit_ppm}", *(f"gpu {g} {q}" for g, q in gpus)]
    return "\n".join([*lines, "end\n"]).encode()


def some_limits(chance):
    count = chance.choice([1, 1, 2, MAX_GPUS_PER_CONTAINER])
    gpus = [[f"GPU-{chance.randbytes(18).hex()}", chance.randrange(1 << 40)] for _ in range(count)]
    return {"time_limit_ppm": chance.randint(1, 1_000_000), "gpus": gpus}


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    cc = gcc("-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", f"-I{INTERPOSER_SOURCES}")
    reader = compile_program(
        cc, "read_limits", tmp_path_factory.mktemp("limits"), INTERPOSER_SOURCES / "process/limits.c"
    )

    def run(texts):
        command = [program("setarch"), "--addr-no-randomize", reader]
        output = subprocess.check_output(command, input=b"".join(text + b"\0" for text in texts))
        return list(zip(texts, map(json.loads, output.splitlines()), strict=True))

    return run


def test_a_limits_file_is_read_exactly_and_never_when_cut_short(parse):
    chance = Random(1)
    sound = [some_limits(chance) for _ in range(20)]
    texts = [limits_file(**limits) for limits in sound]
    assert [read for _, read in parse(texts)] == sound
    assert not any(read for _, read in parse([text[:end] for text in texts for end in range(len(text))]))


def test_a_damaged_limits_file_is_refused_or_gives_only_numbers_that_stand_in_it(parse):
    chance = Random(2)
    texts = [nonsense.mutated(chance, limits_file(**some_limits(chance))) for _ in range(10_000)]
    accepted = [(text, read) for text, read in parse([text.replace(b"\0", b"") for text in texts]) if read]
    assert 500 < len(accepted) < len(texts)
    for text, read in accepted:
        assert 0 < read["time_limit_ppm"] <= 1_000_000
        assert 0 < len(read["gpus"]) <= MAX_GPUS_PER_CONTAINER
        assert all(len(uuid) < 48 and b"%d" % quota_bytes in text for uuid, quota_bytes in read["gpus"]), text


def talk_nonsense(listener, chance, connections):
    """Floods each process that dials, until a malformed message or the count ends the connection."""
    kinds = [nonsense.ORDER] * 6 + [nonsense.OBSERVED, nonsense.OBSERVED, nonsense.ALIVE, nonsense.REPORT, 0]
    for _ in range(connections):
        with listener.accept()[0] as process, suppress(ConnectionError):
            process.settimeout(60)
            for serial in range(1000):
                process.send(nonsense.message(chance, kinds, serial, malformed_part=0.002))
                if chance.random() < 0.1:
                    time.sleep(0.001)  # so that launches happen under some of the orders


@pytest.mark.slow
def test_a_senseless_arbiter_neither_crashes_a_process_nor_lifts_its_quota(
    make_node, sanitized, tmp_path, capfd
):
    node = make_node(Card(16 * GIB))
    built, cc = sanitized("address,undefined")
    library = Path(shutil.copy(built, tmp_path))
    (tmp_path / "limits").write_bytes(limits_file(1_000_000, [(node.machine.uuids[0], 2 * GIB)]))
    (tmp_path / "locks").touch()
    client = compile_program([*cc, "-Ddlsym=sanitized_dlsym"], "client", tmp_path, library)
    busy, idle = (node.bare(*sanitized_command(library, client)) for _ in range(2))
    for process, command in ((busy, "open"), (idle, "open"), (busy, "saturate")):
        process.tell(command)
        process.hear()

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with short_path(tmp_path / "arbiter.sock") as path:
            listener.bind(os.fspath(path))
        listener.listen()
        listener.settimeout(60)
        talk_nonsense(listener, Random(3), connections=20)

    def kernels_done():
        return node.machine.snapshot().process(busy.pid).kernels_done

    before = kernels_done()
    wait_until("it launches again", lambda: busy.poll() is not None or kernels_done() > before + 300)
    idle.tell("fill")
    idle.hear()
    assert node.machine.snapshot().used_bytes <= 2 * GIB
    reports = capfd.readouterr().err
    assert busy.poll() is None and not reports, reports
