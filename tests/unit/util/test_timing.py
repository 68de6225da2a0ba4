"""One scale raises every wait."""

import runpy

import pytest

from harness._util import timing


def test_the_scale_lengthens_waits_but_not_polls(monkeypatch):
    monkeypatch.setenv(timing.SCALE_VARIABLE, str(3 * timing.SCALE))
    slow = runpy.run_path(timing.__file__)
    assert slow["STEADY"] == pytest.approx(3 * timing.STEADY)
    assert slow["POLL"] == timing.POLL


@pytest.mark.parametrize("text", ["0.5", "fast", "nan", "inf"])
def test_a_wrong_scale_is_refused(monkeypatch, text):
    monkeypatch.setenv(timing.SCALE_VARIABLE, text)
    with pytest.raises(ValueError, match=timing.SCALE_VARIABLE):
        runpy.run_path(timing.__file__)
