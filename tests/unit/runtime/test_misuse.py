"""Wrong calls are refused before any process starts."""

import pytest

import harness
from harness.runtime.local import server_pool
from harness.runtime.local.output import Labeller


@pytest.fixture(autouse=True)
def no_servers(monkeypatch):
    monkeypatch.setattr(server_pool, "by_rank", lambda *_: pytest.fail("a server was asked for"))


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"world_size": 0}, "world_size must be a whole number of at least 1, not 0"),
        ({"world_size": True}, "not True"),
        ({"world_size": "2"}, "not '2'"),
        ({"world_size": 100_000}, r"limit of \d+. Set MESH_HARNESS_MAX_RANKS=100000"),
        ({"timeout": float("nan")}, "timeout must be a number of seconds above 0"),
        ({"backend": "mpi"}, "backend must be one of auto, gloo, nccl"),
        ({"debug_rank": 2}, "no rank 2 to debug in a world of 2"),
        ({"trace": "out.json", "watch": False}, "needs watch=True"),
    ],
)
def test_a_wrong_setting_is_named(settings, words):
    with pytest.raises(ValueError, match=words):
        harness.run(int, **settings)


def test_the_limit_can_be_set(monkeypatch):
    monkeypatch.setenv("MESH_HARNESS_MAX_RANKS", "3")
    with pytest.raises(ValueError, match="limit of 3"):
        harness.run(int, world_size=4)


def test_a_function_whose_body_would_not_run_is_refused():
    async def never_awaited():
        raise AssertionError

    with pytest.raises(TypeError, match="would not run its body"):
        harness.run(never_awaited)


def test_output_is_labelled_however_it_is_cut(capsys):
    labeller = Labeller(3, "stdout")
    for byte in "é\r\n10%\r20%\rend".encode():
        labeller.write(bytes([byte]))
    labeller.flush()
    assert capsys.readouterr().out == "[rank 3] é\r\n[rank 3] 10%\r[rank 3] 20%\r[rank 3] end\n"
