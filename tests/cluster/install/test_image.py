"""The image by itself, with no Kubernetes: a standalone agent in a container."""

import json

import pytest
from testcontainers.core.config import testcontainers_config
from testcontainers.core.container import DockerContainer

from hack.cluster import images
from hack.cluster.podman import sandboxed_podman
from hack.cluster.waiting import wait_until
from tests.cluster.pods import PROGRAM_SOURCE, filled

pytestmark = pytest.mark.cluster

ASK_IF_READY = "import urllib.request; urllib.request.urlopen('http://127.0.0.1:9410/readyz', timeout=5)"


@pytest.fixture(scope="module")
def standalone(image_archive):
    with sandboxed_podman(host_network=False) as podman, pytest.MonkeyPatch.context() as patch:
        podman("load", f"--input={image_archive}")  # its store may hold those of another checkout
        patch.setenv("DOCKER_HOST", podman.serve())
        # The reaper would have to come from a registry, and the sandbox does its job.
        patch.setattr(testcontainers_config, "ryuk_disabled", True)
        command = "agent --standalone --simulate 1x16Gi --metrics-address 127.0.0.1:9410"
        # This host is the sandbox, which has only a loopback.
        with DockerContainer(images.AGENT, command=command, network_mode="host") as container:
            wait_until(
                "the agent is ready", lambda: container.exec(["python3", "-c", ASK_IF_READY]).exit_code == 0
            )
            yield container


def test_a_command_run_in_the_image_is_held_to_its_quota(standalone):
    result = standalone.exec(
        ["fairslice", "run", "--memory", "2Gi", "--", "python3", "-c", PROGRAM_SOURCE, "fill"]
    )

    assert result.exit_code == 0, result.output
    assert json.loads(result.output) == filled(8)


def test_the_image_holds_no_compiler_and_none_of_nvidias_headers(standalone):
    names = ["cc", "gcc", "clang", "zig", "ziglang", "grpc_tools", "cuda.h", "nvml.h", "libfairslice.so"]
    any_of_them = [word for name in names for word in ("-o", "-name", name)][1:]

    found = standalone.exec(
        ["find", "/opt", "/usr/bin", "/usr/local", "(", *any_of_them, ")", "-printf", "%f "]
    )

    assert found.output.split() == [b"libfairslice.so"]
