"""Runs each page's Python and shell blocks, in order, in one empty folder with one server.

CONTRIBUTING.md lists the comments that change what happens to a block.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from hudi_flight_server.server import Server
from tests.support.command import run
from tests.support.docs import PAGES, ROOT, blocks
from tests.support.server import COMMAND, serve_process

URL = "grpc://127.0.0.1:8815"
SOURCES = ("engine", "flight_server", "clients/python", "clients/tools")
QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")


@pytest.mark.parametrize("page", PAGES)
def test_the_snippets_run(page, tmp_path, capsys, monkeypatch):
    text = PAGES[page].read_text()
    outside = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    assert not re.search(r"^    +hudi-flight ", outside, re.MULTILINE), "fence it, so that it runs"
    for suite in re.findall(r"<!-- (?:page )?tested by: (\S+) -->", text):
        assert page in (ROOT / suite).read_text()
    own = [one for one in blocks(page) if not one.notes.keys() & {"tested by", "not run"}]
    if "<!-- page tested by: " in text or not own:
        return
    monkeypatch.chdir(tmp_path)
    output, names = "", {}
    with Server(tmp_path / "served", export_roots={"exports": tmp_path / "exports"}) as server:
        monkeypatch.setenv("HUDI_FLIGHT_URL", server.url)
        for block in own:
            source = block.text.replace(URL, server.url)
            if "output" in block.notes:
                assert source in output
            elif "file" in block.notes:
                Path(block.notes["file"]).write_text(source)
            elif block.language == "python":
                exec(source, names)
            elif block.language in ("sh", "bash"):
                print(run_shell(source))
            output = capsys.readouterr().out
            assert block.notes.get("prints", "") in output


@pytest.mark.parametrize(
    "path", [*PAGES.values(), ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"], ids=lambda p: p.name
)
def test_the_links_lead_somewhere(path):
    broken = []
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        target = path.parent / file if file else path
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{file}#{anchor}")
    assert broken == []


def test_the_readme_links_every_page():
    readme = (ROOT / "README.md").read_text()
    pages = [path.relative_to(ROOT) for path in (ROOT / "docs").rglob("*.md")]
    assert [page for page in pages if f"({page})" not in readme] == []
    assert len(PAGES) == len(pages) + 1, "two pages have one name, so one is not tested"


def test_the_architecture_names_code_that_exists():
    files = [path for folder in SOURCES for path in (ROOT / folder).rglob("*.py")]
    source = "\n".join(path.read_text() for path in files)
    defined = set(re.findall(r"(?:def|class) (\w+)", source)) | {"changes"}  # a query's name
    missing = []
    for span in re.findall(r"`([\w./]+)`", PAGES["architecture.md"].read_text()):
        if span.endswith(".py"):
            found = any(path.match(span) for path in files)
        elif "/" in span or span in SOURCES:
            continue
        else:
            found = defined.issuperset(span.split("."))
        if not found:
            missing.append(span)
    assert missing == []


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}


def run_shell(source):
    """Lines that install or build are left to the packaging tests."""
    lines = [line for line in source.replace("\\\n", " ").splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith(("pip ", "make ", "#"))]
    if all(map(is_plain, lines)):
        return "".join(run_command(shlex.split(line, comments=True)[1:]) for line in lines)
    path = f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", "\n".join(lines)],
        env=os.environ | {"PATH": path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def is_plain(line):
    """Whether it needs no shell, and so no new process."""
    bare = QUOTED.sub("", line).partition(" #")[0]
    return bare.startswith("hudi-flight ") and not re.search(r"[|&;<>$`*?~]", bare)


def run_command(words):
    if words[0] == "serve":
        ports = {at + 1 for at, word in enumerate(words) if re.fullmatch(r"--.*port", word)}
        with serve_process(*["0" if at in ports else word for at, word in enumerate(words)][1:]):
            return ""
    result = run("", *words)
    assert result.exit_code == 0, f"{words}: {result.output}"
    return result.output
