"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from harness.training.rules import RULES
from tests.support import reference
from tests.support.commands import mesh_harness

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_example_tests_pass(pytester):
    for page in "README.md", "docs/writing-tests.md", "docs/hangs.md":
        pytester.makepyfile(
            **{f"test_{Path(page).stem.replace('-', '_')}": "\n".join(blocks(page, "python"))}
        )
    pytester.runpytest_subprocess().assert_outcomes(passed=7)


@pytest.mark.parametrize("example", blocks("README.md", "console")[0].split("$ mesh-harness ")[1:], ids=len)
def test_the_readmes_reports_are_real(example, monkeypatch):
    command, *shown = filter(None, example.splitlines())
    monkeypatch.chdir(ROOT)
    result = mesh_harness(*shlex.split(command))
    assert (result.returncode, [line for line in result.stdout.splitlines() if line in shown]) == (1, shown)


def test_the_manual_lists_the_audits_rules():
    page = (ROOT / "docs" / "audit.md").read_text()
    assert dict(re.findall(r"^\| `([a-z]+-[a-z]+)` \| (.*) \|$", page, re.MULTILINE)) == RULES


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_is_that_of_the_code():
    assert reference.PAGE.read_text() == reference.page(), "run: python -m tests.support.reference"
