"""Hundreds of processes that start together. Run with -s to see how much later their first kernels end."""

import os
import statistics

import grpc
import pytest

from fairslice._proto import agent_pb2 as pb
from fairslice._proto.agent_pb2_grpc import AgentStub
from fairslice.core.units import GIB
from fairslice.service.sockets import AGENT_SOCKET, short_path
from fairslice.sim.machine import Card

TENANTS, PROCESSES_EACH = 50, 6
QUOTA_BYTES = 4 * GIB


def admit(node):
    """Each tenant's environment, asked for as `fairslice run` does, which spares fifty starts of Python."""
    with short_path(node.state_dir / AGENT_SOCKET) as path, grpc.insecure_channel(f"unix:{path}") as channel:
        for number in range(TENANTS):
            request = pb.AdmitRequest(name=f"tenant-{number}", memory_bytes=QUOTA_BYTES, pid=os.getpid())
            response = AgentStub(channel).Admit(request)
            yield {**response.environment, **response.search_paths}


def ask_all(programs, command):
    for program in programs:
        program.tell(command)
    return [program.hear() for program in programs]


def p99_s(answers):
    return statistics.quantiles([answer["seconds"] for answer in answers], n=100)[-1]


@pytest.mark.slow
def test_none_of_300_processes_in_50_tenants_runs_unenforced(make_node, client):
    node = make_node(Card(256 * GIB))
    bare = [node.bare(client) for _ in range(TENANTS * PROCESSES_EACH)]
    ask_all(bare, "loader")
    bare_s = p99_s(ask_all(bare, "open"))
    node.end_programs()

    node.start_agent()
    tenants = [[node.bare(client, **each) for _ in range(PROCESSES_EACH)] for each in admit(node)]
    everyone = [process for tenant in tenants for process in tenant]
    ask_all(everyone, "loader")
    opened = ask_all(everyone, "open")
    print(f"\np99 to the end of the first kernel: {p99_s(opened):.3f} s; on the bare driver {bare_s:.3f} s")

    assert {answer["total_bytes"] for answer in opened} == {QUOTA_BYTES}
    ask_all(everyone, "fill")
    card = node.machine.snapshot()
    for tenant in tenants:
        held_bytes = sum(card.process(process.pid).memory_bytes for process in tenant)
        assert QUOTA_BYTES / 2 < held_bytes <= QUOTA_BYTES
