"""Each page's code blocks run in order in one folder.

A block whose first line is a comment with a file name is saved as that file. Other Python blocks make up one script,
and `console` blocks run as shell commands. What needs other machines is fenced as `sh`, `yaml` or `dockerfile`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPO

PAGES = [REPO / "README.md", REPO / "CONTRIBUTING.md", *sorted((REPO / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|cpp|toml|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_snippets(page, tmp_path):
    env = {**os.environ, "PYTHONPATH": str(REPO), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script, commands = [], []
    for language, text in blocks(page):
        if named := re.match(r"(?:#|//) (\S+\.\w+)\n", text):
            (tmp_path / named[1]).parent.mkdir(exist_ok=True)
            (tmp_path / named[1]).write_text(text)
        elif language == "console":
            commands += re.findall(r"^\$ (.*)", text, re.MULTILINE)
        else:
            assert language == "python", f"this block has no file name:\n{text}"
            script.append(text)
    (tmp_path / "page.py").write_text("\n".join(script))
    for command in ["python page.py", *commands] if script else commands:
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_snippets_run(page, tmp_path):
    run_snippets(page, tmp_path)


def test_the_headers_page_names_all_that_is_public():
    page, names = (REPO / "docs/headers.md").read_text(), set()
    headers = REPO / "csrc/include/op_builder"
    for path in [*headers.glob("*.h"), headers / "detail/view.h", headers / "detail/owned.h"]:
        text = re.sub(
            r"(?s)namespace detail \{.*?\}  // namespace detail\n| private:.*?\n\};|//[^\n]*", "", path.read_text()
        )
        if path.name != "host.h":
            names |= set(re.findall(r"^(?:using|class|enum class) (\w+)", text, re.MULTILINE))
            names |= set(re.findall(r"^(?:  )?(?:inline |const )?[\w:<>]+[*&]? (\w+)\(.*\{", text, re.MULTILINE))
    assert (
        len(names) > 40
        and [name for name in sorted(names - {"Span", "Tensor"}) if not re.search(rf"\b{name}\b", page)] == []
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
