import pytest

from fairslice.core.devices.gpus import Gpu
from fairslice.core.errors import InputError
from fairslice.files.config_files import load
from fairslice.node.config import AgentConfig

TEXT = "version: 1\ninjection: cdi\ngpus:\n  exclude: [1]\n"


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(path, AgentConfig)

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        "version: 1\ninjection: cdi\ngpus: {exclude:[1]}",
        f"---\n# für alle\n{TEXT}...\n---\n",
        '{"version": "1", "injection": "cdi", "gpus": {"exclude": ["1"], "include": null}}',
    ],
)
def test_a_file_is_read_however_it_was_saved(read, content):
    assert read(content) == read(TEXT)
    assert read(content).gpus.exclude == (1,)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("mps: [1]", ["turns", "mps"]),
        ("mps: All", ["mps", "mps"]),
        ("mps: all\nhybrid: [0]", ["hybrid", "mps"]),
        ("mps: [0]\nhybrid: all", ["mps", "hybrid"]),
        ("mps: [GPU-1]\nhybrid: [0, 1]", ["hybrid", "mps"]),
        ("mps: all\nhybrid: [0]\nenforcement: off", ["turns", "turns"]),
    ],
)
def test_gpus_are_shared_as_they_are_named_while_limits_are_enforced(read, text, wanted):
    config = read(f"version: 1\n{text}")
    assert [config.sharing_of(Gpu(f"GPU-{n}", n, n, "T4", 0)) for n in range(2)] == wanted


def test_a_bare_off_is_the_mode_and_not_a_boolean(read):
    assert read("version: 1\nenforcement: off").enforcement == "off"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "version is missing"),
        ("version: 2", "version is '2'"),
        ("version: 1\ninjecton: cdi", "unknown key 'injecton'; did you mean 'injection'"),
        ("version: 1\ngpus: {exlude: [0]}", "gpus: unknown key 'exlude'"),
        ("version: 1\ngpus: {include: [first]}", "index or its UUID"),
        ("version: 1\ngpus: {include: 0}", "write a list"),
        ("version: 1\nmps: every", "mps.*list of GPUs, or the word all"),
        ("version: 1\nmps: [first]", "index or its UUID"),
        ("version: 1\nhybrid: true", "hybrid.*list of GPUs, or the word all"),
        ("version: 1\nmps: [0, 1]\nhybrid: ['1']", "name the same GPU"),
        ("version: 1\nmps: all\nhybrid: all", "name the same GPU"),
        ("version: 1\nmode: kai\nmig: true", "do not work in mode kai"),
        ("version: 1\nmode: kai\nmps: all", "do not work in mode kai"),
        ("version: 1\nmode: kai\nhybrid: [0]", "do not work in mode kai"),
        ("version: 1\ninjection: host-paths", "needs driverRoot"),
        ("version: 1\nkubeletRoot: kubelet", "absolute path"),
        ("version: 1\nenforcement: enforce\nenforcement: off", "line 3.*given twice"),
        ("version: 1\ngpus:\n\tinclude: [0]", "line 3"),
        ("version: 1\n---\nversion: 1", "2 YAML documents"),
        ("version: 1\nevictAfter: {kernelSeconds: yes}", "write a number"),
        ("- version: 1", "write a map"),
        (b"version: 1 # \xe9", "UTF-8"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_mistake_is_named(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)
