"""A type checker sees the keywords of `harness.run` and `ranks.run`."""

import pytest

from harness._util.frames import HARNESS

PROGRAM = """
import harness
from harness.plugin.fixtures import Ranks

harness.run(print, 1, world_size=4, gpu_memory="1GB", audit_skip=["same-rows"])
harness.run(print, wordl_size=4)
Ranks().run(print, timeout="long")
"""


def test_a_misspelt_keyword_and_a_wrong_type_are_caught(tmp_path, monkeypatch):
    mypy = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(HARNESS.parent))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports=silent\n[mypy-torch.*]\nfollow_imports=skip\n")
    errors = [line for line in mypy.run(["-c", PROGRAM])[0].splitlines() if ": error:" in line]
    assert len(errors) == 2, errors
    assert 'Unexpected keyword argument "wordl_size"' in errors[0]
    assert 'Argument "timeout"' in errors[1]
