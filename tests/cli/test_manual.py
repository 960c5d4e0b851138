"""The manual's links, and its commands and files that need no cluster."""

import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import click
import pytest

from fairslice.cli import main
from fairslice.controller import config as controller
from fairslice.core.errors import InputError
from fairslice.files import config_files
from fairslice.node import config as agent
from fairslice.sim.gpu import scenario as gpu
from fairslice.sim.pools import scenario as pools
from tests import manual

OUR_FOLDERS = ("agent", "daemonset", "docs", "hack", "tests")
SOURCE_SUFFIXES = {".c", ".def", ".h", ".json", ".py", ".sh", ".toml", ".tpl", ".txt", ".yaml"}
DOCS_PATH = re.compile(r"(?<![\w./-])(docs/[\w./-]*\w)(?:#([\w-]+))?")


def resolve(words):
    """The context of the innermost command, and the values of its parameters as they were typed."""
    context, arguments = click.Context(main), words[1:]
    while isinstance(context.command, click.Group) and not arguments[0].startswith("-"):
        command = context.command.get_command(context, arguments[0])
        assert command, f"there is no command {arguments[0]}"
        context, arguments = click.Context(command, context), arguments[1:]
    values, extra, _ = context.command.make_parser(context).parse_args(arguments)
    assert not extra
    return context, values


def stands_alone(words):
    """Whether it needs no agent, GPU or cluster, and reads no file that the reader must supply."""
    inputs = [word for word in words if re.search(r"\.(ya?ml|csv|json)$", word)]
    is_offline = words[1] in ("convert", "policy", "simulate")
    return is_offline and bool(inputs) and all((manual.CHECKOUT / name).exists() for name in inputs)


def leads_somewhere(path, anchor):
    return path.exists() and (not anchor or anchor in manual.anchors(path))


@pytest.mark.parametrize("page", manual.PAGES, ids=manual.name_of)
def test_every_relative_link_and_anchor_leads_somewhere(page):
    assert [link for link in manual.links(page) if not leads_somewhere(*link)] == []


def test_the_index_lists_every_page():
    index = manual.CHECKOUT / "docs/README.md"
    listed = {index, *(path for path, _ in manual.links(index))}

    assert {page for page in manual.PAGES if index.parent in page.parents} <= listed


def test_every_docs_path_that_the_code_names_is_there():
    files = (path for folder in OUR_FOLDERS for path in (manual.CHECKOUT / folder).rglob("*"))
    named = [
        (manual.name_of(source), path, anchor)
        for source in files
        if source.suffix in SOURCE_SUFFIXES
        for path, anchor in DOCS_PATH.findall(source.read_text(errors="replace"))
    ]

    assert named
    assert [each for each in named if not leads_somewhere(manual.CHECKOUT / each[1], each[2])] == []


@pytest.mark.parametrize("words", manual.commands("fairslice"), ids=shlex.join)
def test_fairslice_knows_the_command_and_its_options(words):
    context, values = resolve(words)

    for parameter in context.command.params:
        value = values.get(parameter.name)
        assert isinstance(value, str | tuple | list) or not parameter.required, f"{parameter.name} is missing"
        if isinstance(parameter.type, click.Choice) and isinstance(value, str):
            parameter.type.convert(value, parameter, context)


@pytest.mark.slow
@pytest.mark.parametrize("words", list(filter(stands_alone, manual.commands("fairslice"))), ids=shlex.join)
def test_a_command_whose_files_we_ship_succeeds(words, tmp_path):
    for name in OUR_FOLDERS:
        (tmp_path / name).symlink_to(manual.CHECKOUT / name)

    result = subprocess.run([sys.executable, "-m", *words], cwd=tmp_path, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    assert result.stdout


def test_every_file_module_and_make_target_that_a_command_names_is_there():
    targets = re.findall(r"^([a-z-]+):", (manual.CHECKOUT / "Makefile").read_text(), re.M)
    for words in manual.commands():
        for word in words:
            path = word.rpartition("=")[2]
            if "/" in path and Path(path).parts[0] in OUR_FOLDERS:
                assert list(manual.CHECKOUT.glob(path)), words
        if words[:2] == ["python", "-m"]:
            assert find_spec(words[2]), words
        if words[0] == "make":
            assert words[1] in targets, words


@pytest.mark.parametrize("block", manual.yaml_for("program"), ids=str)
def test_a_program_accepts_the_file(block, tmp_path):
    path, complaints = tmp_path / "block.yaml", []
    path.write_text(block.text if "version" in block.documents()[0] else f"version: 1\n{block.text}")
    for kind in (agent.AgentConfig, controller.ControllerConfig, gpu.Scenario, pools.Scenario):
        try:
            config_files.load(path, kind)
            return
        except InputError as error:
            complaints.append(f"as {kind.__module__}: {error}")
    pytest.fail("\n".join(complaints))
