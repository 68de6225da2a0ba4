import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from harness.bisect.probe import ConfigProbe
from harness.bisect.request import Request
from harness.cli.bisect import command


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--good 1 -- t.py", 2, "both --good and --bad"),
        ("--good 1 --bad 2", 2, "one probe"),
        ("--good 1 --bad 2 --config c.yaml -- t.py", 2, "one probe"),
        ("--good 1 --bad 2 --config absent.yaml", 2, "absent.yaml"),
        ("--good 1 --bad 2 --world-size 4 -- t.py", 2, "go with --config"),
        ("--good 1 --bad 2 --match ( -- t.py", 2, "not a regular expression"),
        ("--good 1 --bad 2 --repeat 0 -- t.py", 2, "--repeat"),
        ("--good 1 --bad 2 --timeout nan -- t.py", 2, "finite"),
        ("--good 1 --bad 2 --python absent -- t.py", 2, "no such interpreter"),
        ("--good 1 --bad 2 --package=-e. -- t.py", 2, "not the name of a package"),
        ("--good main --bad 2 -- t.py", 2, "add --repo"),
        ("--good 1 --bad 2 --repo . -- t.py", 2, "not a git repository"),
        ("--at 1 -- t.py", 2, "--step"),
        # git bisect run would take 2 for a bad commit
        ("--step --misspelt -- t.py", 128, "--misspelt"),
        ("--step --good 1 -- t.py", 128, "--at"),
    ],
)
def test_wrong_input(tmp_path, monkeypatch, arguments, status, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    Path("c.yaml").touch()
    result = CliRunner().invoke(command, arguments.split())
    assert result.exit_code == status
    assert words in result.output


def test_config_probe_passes_its_options_to_check_and_to_the_next_step():
    probe = ConfigProbe(Path("/my $runs/a.yaml"), world_size=4, fsdp_version="2")
    options = ["/my $runs/a.yaml", "--subject", "composer", "--world-size", "4", "--fsdp-version", "2"]
    assert probe.command(Path()) == ["-m", "harness", "check", *options, "--json"]
    again = shlex.split(Request(probe).again("0.32.1"))
    assert again[again.index("bisect") :] == ["bisect", "--step", "--at", "0.32.1", "--config", *options]


def test_command_imports_neither_torch_nor_pytest():
    code = "import sys, harness.cli.bisect; print({'torch', 'pytest'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
