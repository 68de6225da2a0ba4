"""Two recorded runs part at the first step and thing that differ, with the likely cause."""

import functools
import json
import shutil

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from expecttest import assert_expected_inline
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import harness
from harness.cli import main
from tests.support.loops import ROWS, adam, network
from tests.support.programs import cold_mesh


def program(
    wrap=DistributedDataParallel, dropout=0.0, scale=1, first=0, lost=None, save=None, load=None, tp=1
):
    rank, size = dist.get_rank() // tp, dist.get_world_size() // tp
    optimizer = adam(model := wrap(network(nn.Tanh(), nn.Dropout(dropout))))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}
    if load:
        saved = torch.load(load / f"{rank}.pt")
        for name in parts.keys() - {lost}:
            parts[name].load_state_dict(saved[name])
        if lost != "generator":
            torch.set_rng_state(saved["generator"])
    for step, rows in [*enumerate(ROWS.chunk(8)[:6], 1)][first:]:
        (model(rows.chunk(size)[rank].to(harness.device())).square().mean() * scale).backward()
        optimizer.step(), schedule.step(), optimizer.zero_grad()
        if save and step == 3:
            state = {name: part.state_dict() for name, part in parts.items()}
            torch.save(state | {"generator": torch.get_rng_state()}, save / f"{rank}.pt")


def record(folder, size=2, options=None, **changes):
    settings = {"world_size": size, "record": folder, "backend": "gloo"} | (options or {})
    harness.run(functools.partial(program, **changes), **settings)
    return folder


def diff(*arguments):
    return CliRunner().invoke(main, ["diff", *map(str, arguments)])


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    return record(tmp_path_factory.mktemp("records") / "one", size=1)


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return record(folder / "straight", dropout=0.5, save=folder)


def hsdp(model):
    return fully_shard(model, mesh=cold_mesh(replicate=2, shard=2))


def fsdp1_over_tp(model):
    harness.warm_up(mesh := cold_mesh(shard=2, tensor=2))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "3": RowwiseParallel()})
    return FullyShardedDataParallel(model, device_mesh=mesh["shard"], use_orig_params=True)


@pytest.mark.parametrize(
    ("wrap", "options", "tp"),
    [
        (DistributedDataParallel, {}, 1),
        (hsdp, {}, 1),
        (FullyShardedDataParallel, {"backend": "emulated"}, 1),
        (fsdp1_over_tp, {"backend": "emulated", "audit": True}, 2),
    ],
)
def test_no_wrapper_or_sharding_changes_a_record(one, tmp_path, wrap, options, tp):
    result = diff(one, record(tmp_path, 4, options, wrap=wrap, tp=tp))
    assert (result.exit_code, "in steps 1 to 6, within rounding" in result.output) == (0, True), result.output
    assert ("emulated" in result.output) == bool(options)


def test_a_loss_divided_twice(one, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(one, "one")
    result = diff("one", record("four", 4, scale=1 / 4))
    assert result.exit_code == 1
    assert_expected_inline(
        "\n".join(line for line in result.output.splitlines() if "norm" not in line),
        """\
four differs from one: at step 1 the gradients are a quarter as large.


The number of ranks is 1 in one and 4 in four. Look for a loss or a gradient that is divided by it once too often.""",
    )
    answer = json.loads(diff("one", "four", "--json").output)
    assert (answer["status"], answer["difference"]["step"]) == ("different", 1)


def test_a_factor_near_one_is_a_difference(one, tmp_path):
    with pytest.raises(AssertionError, match=r"at step 1 the gradients are 1\.001 times as large"):
        harness.assert_same_training(one, record(tmp_path, scale=1.001))


def test_an_exact_resume(straight, tmp_path):
    result = diff(straight, record(tmp_path, dropout=0.5, first=3, load=straight.parent), "--from-step=4")
    assert (result.exit_code, "steps 4 to 6, bit for bit" in result.output) == (0, True), result.output


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lost": "model"}, "at step 4 the weights differ"),
        ({"lost": "optimizer"}, "at step 4 the optimizer's state differs"),
        ({"lost": "schedule"}, "at step 5 the learning rate differs"),
        ({"lost": "generator"}, "at step 4 the RNG state was not restored"),
        ({"first": 0}, "at step 4 the inputs differ"),
    ],
)
def test_a_faulty_resume(straight, tmp_path, changes, words):
    record(tmp_path, **{"dropout": 0.5, "first": 3, "load": straight.parent} | changes)
    with pytest.raises(AssertionError, match=words):
        harness.assert_same_training(straight, tmp_path, from_step=4)


def test_records_with_no_step_in_common_are_never_the_same(one):
    with pytest.raises(ValueError, match="no step in common"):
        harness.assert_same_training(one, one, from_step=7)


def flip_a_bit(file):
    data = file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def rewrite(old, new):
    return lambda file: (listing := file.with_name("record.json")).write_text(
        listing.read_text().replace(old, new)
    )


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda file: file.unlink(), "step-0006.optimizer-1.rank-0.safetensors is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:99]), "has 99 bytes"),
        (flip_a_bit, "does not match its checksum"),
        (lambda file: file.with_name("record.json").write_text("{"), "cannot be read"),
        (rewrite('"version": 2', '"version": 3'), "format version 3"),
        (rewrite("step-0006", "../step-0006"), "record.json does not match"),
    ],
)
def test_a_damaged_record_is_refused_by_name(one, tmp_path, damage, words):
    damage(max(shutil.copytree(one, tmp_path / "copy").glob("step-*")))
    result = diff(one, tmp_path / "copy")
    assert (result.exit_code, words in result.output, "copy" in result.output) == (2, True, True), (
        result.output
    )


def test_a_run_that_fails_leaves_a_record_that_is_cut_short(one, tmp_path):
    with pytest.raises(ZeroDivisionError):
        harness.run(lambda: (program(), 1 / 0), world_size=1, record=tmp_path)
    with pytest.raises(ValueError, match="is cut short"):
        harness.assert_same_training(one, tmp_path)


def test_only_a_record_is_replaced(one, tmp_path):
    record(shutil.copytree(one, tmp_path / "old"), options={"record_steps": 2})
    assert len([*(tmp_path / "old").glob("step-*")]) == 4
    (tmp_path / "old" / "notes.txt").write_text("mine")
    with pytest.raises(ValueError, match=r"not a record, as it holds 'notes\.txt'"):
        record(tmp_path / "old")
    assert len([*(tmp_path / "old").iterdir()]) == 6


def test_a_record_at_its_limit_gives_no_full_answer(one, tmp_path):
    record(tmp_path, 1, {"record_size": "20kB"})
    assert 0 < sum(file.stat().st_size for file in tmp_path.glob("step-*")) <= 20_000
    result = diff(one, tmp_path)
    assert (result.exit_code, "at its limit of 20,000 bytes" in result.output) == (3, True), result.output
