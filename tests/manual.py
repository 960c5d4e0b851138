"""The fenced blocks and links of the README, the changelog and docs/, for the tests that try them.

Blocks marked `sh`, and the lines after `$ ` in those marked `console`, are commands. Those marked `yaml` are
input to a cluster, the chart or a program, unless they begin with a comment "# In ..." that names another
system. See cli/test_manual.py and cluster/test_manual.py.
"""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby, takewhile
from pathlib import Path

import yaml

CHECKOUT = Path(__file__).resolve().parents[1]
PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]

_HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]+)|^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.M | re.S
)
_LINK = re.compile(r"\]\(([^)\s]+)\)")
_HERE_DOCUMENT = re.compile(r"<<-? ?['\"]?(\w+)['\"]?\n.*?^\1$", re.M | re.S)


@dataclass(frozen=True)
class Block:
    page: str  # its path in the checkout
    line: int
    heading: str
    language: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    def documents(self):
        return list(filter(None, yaml.safe_load_all(self.text)))

    def commands(self):
        """Each simple command's words, without redirections and leading variables."""
        lines = _HERE_DOCUMENT.sub("", self.text).replace("\\\n", " ").splitlines()
        if self.language == "console":
            lines = [line.removeprefix("$ ") for line in lines if line.startswith("$ ")]
        for line in lines:
            lexer = shlex.shlex(line, posix=True, punctuation_chars="|&;<>")
            lexer.whitespace_split = True
            for is_separator, words in groupby(lexer, lambda word: word in ("|", "||", "&", "&&", ";")):
                words = list(takewhile(lambda word: not word.startswith(("<", ">")), words))
                while words and re.match(r"[A-Z_]+=", words[0]):
                    del words[0]
                if words and not is_separator:
                    yield [words[0].removeprefix(".venv/bin/"), *words[1:]]


def name_of(page):
    return str(page.relative_to(CHECKOUT))


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = filter(None, (match["heading"] for match in _HEADING_OR_BLOCK.finditer(page.read_text())))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor, which may be empty, of each relative link."""
    for target in _LINK.findall(page.read_text()):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def blocks(*languages):
    found = []
    for page in PAGES:
        text, heading = page.read_text(), ""
        for match in _HEADING_OR_BLOCK.finditer(text):
            heading = match["heading"] or heading
            if match["language"] in languages:
                line = text.count("\n", 0, match.start()) + 1
                found.append(Block(name_of(page), line, heading, match["language"], match["text"]))
    return found


def yaml_for(reader):
    """The YAML blocks that are meant for a `cluster`, the `chart` or a `program`, to judge by their keys."""
    values = yaml.safe_load((CHECKOUT / "daemonset/chart/values.yaml").read_text())

    def meant_for(block):
        keys = block.documents()[0].keys()
        if keys & {"kind", "metadata", "spec"}:
            return "cluster"
        if keys <= values.keys():
            return "chart"
        return "another system" if block.text.startswith("# In ") else "program"

    return [block for block in blocks("yaml") if meant_for(block) == reader]


def commands(*programs):
    """The commands of these programs, or of all, each once. `kubectl fairslice` counts as `fairslice`."""
    found = {}
    for block in blocks("sh", "console"):
        for words in block.commands():
            words = words[1:] if words[:2] == ["kubectl", "fairslice"] else words
            if not programs or words[0] in programs:
                found[shlex.join(words)] = words
    return list(found.values())


def script(page, heading):
    (block,) = (each for each in blocks("sh") if (each.page, each.heading) == (page, heading))
    return block.text
