"""Every example in the README and docs/ works.

`sh` and `python` blocks run in order, in a folder with a copy of examples/. A `text` or `json` block right after one
holds what it prints. `console` blocks need Kafka or a cluster, so their commands and flags are checked here, and the
Kafka tests run them. A `python` block that begins with a file's name is saved as that file.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest

from milena.workers.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def run_shell(script):
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), "."])),
    }
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(command, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, f"{script}\n{done.stderr}"
    return done.stdout


def install_entry_points(project):
    """What pip would leave behind for a package with this pyproject.toml."""
    folder = Path("example-0.dist-info")
    folder.mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 0\n")
    with (folder / "entry_points.txt").open("w") as file:
        for group, entries in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {target}" for name, target in entries.items()), sep="\n", file=file)


@each_page
def test_the_examples_run_and_print_what_the_page_says(page, tmp_path, monkeypatch, capsys):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    names, printed = {}, None
    for language, code in blocks(page):
        shown, printed = printed, None
        if language == "sh":
            printed = run_shell(code)
        elif language == "python" and (file := re.match(r"# (\w+\.py)\n", code)):
            Path(file[1]).write_text(code)
        elif language == "python" and not code.startswith("# Needs a broker."):
            exec(compile(code, page.name, "exec"), names)
            printed = capsys.readouterr().out
        elif language == "toml" and (project := tomllib.loads(code).get("project")):
            install_entry_points(project)
        elif language == "text" and shown is not None:
            assert [line for line in code.splitlines() if line.strip() not in shown] == []
        elif language == "json" and shown and page.name == "README.md":
            assert json.loads(code) in map(json.loads, shown.splitlines())


@each_page
def test_commands_that_need_a_cluster_have_these_flags(page):
    text = "\n".join(code for language, code in blocks(page) if language == "console").replace("\\\n", " ")
    for line in re.findall(r"(?:^\$|\||&&) milena ([^|#&\n]*)", text, re.MULTILINE):
        command, words = main, shlex.split(line)
        while isinstance(command, click.Group) and words and not words[0].startswith("-"):
            command = command.get_command(click.Context(command), words.pop(0))
            assert command, line
        flags = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
        assert {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)} <= flags | {"--help"}, line
    for target in re.findall(r"^\$ make (\w+)", text, re.MULTILINE):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], path


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in readme] == []


def test_the_fidelity_page_is_what_the_code_says():
    page = runpy.run_path(str(ROOT / "scripts/fidelity.py"))["page"]()
    assert (ROOT / "docs/fidelity.md").read_text() == page, "run `make docs`"
