import pytest

from harness._util import places


@pytest.mark.parametrize("place", ["ddp.py", "strategies/ddp.py:7", "/lib/strategies/ddp.py", "./ddp.py"])
def test_any_tail_of_the_path_matches(place):
    assert places.matches([place], "/lib/strategies/ddp.py", 7)


@pytest.mark.parametrize("place", ["dp.py", "ddp.py:8", "other/ddp.py", "/strategies/ddp.py", "strategies"])
def test_another_file_or_line_does_not(place):
    assert not places.matches([place], "/lib/strategies/ddp.py", 7)


@pytest.mark.parametrize("place", ["", ":3", "a.py:", "a.py:0", "a.py:three"])
def test_what_is_no_place_is_refused(place):
    with pytest.raises(ValueError, match="FILE or FILE:LINE"):
        places.parse(place)
