"""What `diff` must not call the same, and what it must not call different."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import harness
from harness.training.diff import compare, compare_restart
from tests.support.loops import ROWS, adam, ddp


def program(scale=1.0, steps=4, first=0, dtype=None, decay=0.9, momentum=None, asks=False, clip=None):
    optimizer = adam(model := ddp(nn.ReLU(), nn.BatchNorm1d(6, momentum=momentum) if momentum else nn.Tanh()))
    average = copy.deepcopy(model.module)
    if asks:
        get_state_dict(model, optimizer)
        optimizer.state.clear()
    for samples in ROWS.chunk(4)[first:steps]:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            result = model(samples.chunk(dist.get_world_size())[dist.get_rank()])
        (result.float().square().mean() * scale).backward()
        for parameters in {"all": [model.parameters()], "each": model.parameters()}.get(clip, ()):
            nn.utils.clip_grad_norm_(parameters, 0.01)
        optimizer.step()
        optimizer.zero_grad()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 1 - decay)


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    @functools.cache
    def record(ranks=1, record_steps=None, **changes):
        options = {"world_size": ranks, "record": tmp_path_factory.mktemp("record"), "backend": "gloo"}
        harness.run(functools.partial(program, **changes), record_steps=record_steps, **options)
        return options["record"]

    return record


BF16 = {"dtype": torch.bfloat16}
VERDICTS = {
    "1% in float32": ({}, {"ranks": 2, "scale": 1.01}, "different", "1.01 times as large"),
    "5% in bf16": (BF16, BF16 | {"ranks": 2, "scale": 1.05}, "different", "times as large"),
    "rounding in bf16": (BF16, BF16 | {"ranks": 2}, "same", "within rounding"),
    "a buffer": ({"momentum": 0.1}, {"momentum": 0.2}, "different", "running_mean differs"),
    "an EMA": ({}, {"decay": 0.5}, "different", "that no optimizer holds differs"),
    "a clip norm of a part": ({"clip": "all"}, {"clip": "each"}, "different", "clipping by the norm of one"),
    "the step that get_state_dict takes": ({}, {"asks": True}, "identical", "steps 1 to 4"),
    "a run that ends early": ({}, {"steps": 2}, "incomplete", "ended there"),
    "a record that is limited on purpose": ({}, {"record_steps": 2}, "identical", "is not compared"),
    "two runs of NaN": ({"scale": torch.nan}, {"scale": torch.nan}, "incomplete", "NaN"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_on(name, record):
    first, second, status, words = VERDICTS[name]
    found = compare(record(**first), record(**second), from_step=1)
    assert (found.status, words in found.report) == (status, True), found.report


def test_a_restart_is_placed_by_its_weights_and_then_compared(record):
    assert compare_restart(record(), record(steps=2)) == (1, None)
    step, difference = compare_restart(record(), record(first=2))
    assert (step, difference.startswith("at step 1 the inputs differ")) == (1, True), difference
