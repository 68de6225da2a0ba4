"""One declaration gives an option its keyword, its flags, its ini setting and its place in `Again:`."""

import pytest

import harness
from harness.cli.run import command
from harness.plugin import settings
from harness.runtime.options import FLAGGED, SWITCH, Options

SAMPLES = {"backend": "gloo", "start_method": "spawn", "timeout": "7.5", "stream_races": "warn"}
SAMPLES |= {"gpu_model": "L4", "file_races": "warn", "audit_skip": "same-rows"}


def sample(option):
    """A value other than the default, and how it is typed."""
    if option.kind is SWITCH:
        return not option.default, "true"
    text = SAMPLES.get(option.name, "7")
    return (text,) if option.kind.adds_up else option.kind.parse(text), text


@pytest.mark.parametrize("option", FLAGGED, ids=lambda option: option.name)
def test_every_way_to_give_an_option_gives_the_same_run(pytester, option):
    value, text = sample(option)
    expected, ending = Options().but(**{option.name: value}), "" if option.kind is SWITCH else f"={text}"
    assert getattr(expected, option.name) == value != option.default
    assert f"{option.name}: {option.help}" in harness.run.__doc__

    flag = f"--ranks-{option.flag}{ending}"
    assert settings.options(pytester.parseconfig(flag)) == expected
    assert (
        settings.options(pytester.parseconfig(f"-oranks_{option.flag.replace('-', '_')}={text}")) == expected
    )
    assert settings.flags_for(expected) == [flag] * option.replayed

    given = command.make_context("run", ["-n", "2", f"--{option.flag}{ending}", "train.py"]).params
    assert Options().but(**{each.name: given[each.name] for each in FLAGGED}) == expected


def test_again_carries_the_backend_the_start_method_and_the_timeout():
    flags = settings.flags_for(Options(backend="gloo", start_method="spawn", timeout=5))
    assert flags == ["--ranks-timeout=5", "--ranks-backend=gloo", "--ranks-start-method=spawn"]
