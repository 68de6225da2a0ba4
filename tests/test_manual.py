"""The manual's examples run as they are written, and its links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_example_tests_pass(pytester):
    for page in "README.md", "docs/writing-tests.md", "docs/hangs.md":
        pytester.makepyfile(
            **{f"test_{Path(page).stem.replace('-', '_')}": "\n".join(blocks(page, "python"))}
        )
    pytester.runpytest_subprocess().assert_outcomes(passed=7)


def test_the_readmes_hang_report_is_real():
    command, shown = blocks("README.md", "console")[0].split("\n", 1)
    arguments = shlex.split(command.removeprefix("$ mesh-harness"))
    result = subprocess.run(
        [sys.executable, "-m", "harness", *arguments], cwd=ROOT, capture_output=True, text=True
    )
    report = "".join(line for line in result.stdout.splitlines(keepends=True) if not line.startswith("[rank"))
    assert (result.returncode, report) == (1, shown)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
