"""The manual's `sh` and `python` examples run, after the README's have made their files.

An example whose first line is `# name.py` is saved as that file.
"""

import re
import shlex
import subprocess
import sys
from contextlib import chdir

import pytest

from dlrm.cli import main
from tests.runs import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))


def examples(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_examples(page, folder):
    names = {}
    with chdir(folder):
        for language, code in examples(page):
            if module := re.match(r"# (\w+\.py)\n", code):
                (folder / module[1]).write_text(code)
                continue
            if language == "python":
                exec(code, names)
                continue
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line, comments=True)
                with pytest.raises(SystemExit) as ended:
                    main(arguments)
                assert (program, ended.value.code) == ("dlrm", 0), line


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    (folder / "configs").symlink_to(ROOT / "configs")
    run_examples(ROOT / "README.md", folder)
    return folder


def test_the_readme_scores_every_test_row(folder):
    assert len((folder / "scores.csv").read_text().splitlines()) == 2001


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, folder):
    run_examples(page, folder)


def test_the_configuration_page_is_current():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/describe_config.py"])
    assert printed == (ROOT / "docs/configuration.md").read_bytes()


def test_links_lead_somewhere():
    for page in ROOT / "README.md", *PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            headings = re.findall(r"^#+ (.*)", (page.parent / path).read_text(), re.MULTILINE)
            assert not anchor or anchor in [h.lower().replace(" ", "-") for h in headings], page
