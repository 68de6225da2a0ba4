"""`mesh-harness check` gives each config its verdict, on real ranks."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner
from expecttest import assert_expected_inline

from harness.cli import main
from harness.composer.check.stages import check_config
from harness.composer.config.reader import read_config
from harness.composer.subjects import SUBJECTS
from harness.composer.subjects.protocol import Limit
from harness.composer.subjects.reference import Reference

ROOT = Path(__file__).parents[2]
EXAMPLE = "examples/hsdp-2x4.yaml"


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.delenv("FSDP_VERSION", raising=False)
    monkeypatch.chdir(ROOT)

    def check(config, *arguments):
        if config != EXAMPLE:
            (tmp_path / "train.yaml").write_text(config)
            config = str(tmp_path / "train.yaml")
        return CliRunner().invoke(main, ["check", config, *arguments], catch_exceptions=False)

    return check


def verdicts(result):
    return {stage["name"]: stage["verdict"] for stage in json.loads(result.stdout)["stages"]}


@pytest.mark.full_matrix
@pytest.mark.subjects("reference", "composer-patched")
def test_the_reported_config_passes(check, subject, request):
    result = check(EXAMPLE, "--subject", request.node.callspec.params["subject"], "--json")
    assert verdicts(result) == dict.fromkeys(["mesh", "warm groups", "training", "checkpoint"], "passed")
    assert result.exit_code == 0
    assert "training ..." in result.stderr


@pytest.mark.composer
def test_the_reported_config_fails_on_the_installed_composer_as_the_manual_shows(check):
    result = check(EXAMPLE)
    assert result.exit_code == 1
    assert f"$ mesh-harness check {EXAMPLE}\n{result.stdout}```" in (ROOT / "docs" / "check.md").read_text()


@pytest.mark.composer
def test_a_fault_behind_a_right_layout_is_found_and_the_patch_is_seen_to_cure_it(check):
    config = "fsdp_config: {state_dict_type: full, load_monolith_rank0_only: true}"
    result = check(config, "--world-size=2", "--fsdp-version=2", "--json")
    assert (result.exit_code, list(verdicts(result).values())) == (1, ["passed"] * 3 + ["failed"])
    assert "composer -m harness.composer" in json.loads(result.stdout)["stages"][-1]["cure"]


@pytest.mark.composer
def test_the_patch_is_not_offered_for_what_it_does_not_cure(check):
    result = check("fsdp_config: {state_dict_type: local}", "--world-size=2", "--fsdp-version=2")
    assert result.exit_code == 1
    assert "local state dicts" in " ".join(result.stdout.split())
    assert "patch()" not in result.stdout


def test_fsdp1_on_gloo_is_scaled_and_simulated_but_never_passed(check):
    config = "fsdp_config: {sharding_strategy: HYBRID_SHARD, data_parallel_replicate_degree: 8}"
    result = check(config, "--world-size=512", "--subject=reference", "--backend=gloo")
    assert result.exit_code == 3, result.stdout
    assert_expected_inline(
        result.stdout.split("\n", 1)[1],
        """\
Mesh        data_parallel_replicate 8 x data_parallel_shard 64
World size  512 (given)
FSDP        version 1 (Composer's default)
Subject     reference (given)

Stage        Verdict    Detail
mesh         passed     data_parallel_replicate 2 x data_parallel_shard 3, and each axis joins the
                        right ranks.
warm groups  not tried  FSDP1 needs CUDA.
                        To go further: Use --backend emulated, which needs a C++ compiler, or a
                        machine with 6 GPUs. Or try the same layout under FSDP2 with --fsdp-version
                        2.
training     not tried  FSDP1 needs CUDA.
checkpoint   not tried  FSDP1 needs CUDA.
full size    passed     In plain torch: Simulated ranks 0, 319, 511 of 512 (data_parallel_replicate
                        8 x data_parallel_shard 64): the mesh, its groups and the shard shapes are
                        as planned. No collective ran, so no numbers were checked.

How this differs from your job:
  - A toy transformer, random tokens and AdamW stand in for your model, data and optimizer.
  - The world is scaled from 512 ranks to 6: data_parallel_replicate 2 x data_parallel_shard 3.
  - The Trainer's precision is fp32, so every named mixed_precision mode is fp32 too.
  - The reference is plain torch. It shows that the layout is sound, not what Composer does.

No full answer: nothing failed on reference, but not every stage could be tried.
""",
    )


FOUNDRY = """
model: {init_device: %s}
precision: amp_bf16
global_train_batch_size: 8
device_train_microbatch_size: auto
fsdp_config: {sharding_strategy: FULL_SHARD, mixed_precision: PURE, activation_cpu_offload: true}
"""


@pytest.mark.composer
@pytest.mark.parametrize(("init_device", "size", "batch"), [("meta", 2, "passed"), ("mixed", 3, "failed")])
def test_an_llm_foundry_config_gets_a_full_answer(check, init_device, size, batch):
    result = check(FOUNDRY % init_device, f"--world-size={size}", "--json")
    stages = dict.fromkeys(["mesh", "warm groups", "training", "checkpoint"], "passed")
    assert verdicts(result) == stages | {"batch size": batch}, result.stdout
    assert result.exit_code == (batch == "failed")
    assert json.loads(result.stdout)["backend"] in ("emulated", "nccl")


def test_a_setting_that_cannot_work_fails_its_stage(check):
    result = check(
        "fsdp_config: {state_dict_type: local}",
        "--world-size=2",
        "--fsdp-version=2",
        "--subject=reference",
        "--json",
    )
    assert (result.exit_code, verdicts(result)["checkpoint"]) == (1, "failed")


def test_without_composer_there_is_no_answer_about_it(check, monkeypatch):
    monkeypatch.setattr("harness.composer.subjects.trainer.composer_is_installed", lambda: False)
    result = check(EXAMPLE, "--subject=composer", "--json")
    assert (result.exit_code, set(verdicts(result).values())) == (3, {"not tried"})
    assert "pip install" in result.stdout


def test_too_few_ranks_for_the_axes_is_no_answer(check):
    result = check(EXAMPLE, "--subject=reference", "--max-ranks=3", "--json")
    assert (result.exit_code, verdicts(result)["mesh"]) == (3, "not tried")


def test_wrong_input_exits_2(check):
    result = check("fsdp_config: {data_parallel_replicate_degree: 3}", "--world-size=8")
    assert (result.exit_code, result.stdout) == (2, "")


@dataclass(frozen=True)
class MeshOnly(Reference):
    def notes(self):
        return ["It is a test's subject."]

    def training_limit(self, world_size):
        return Limit(f"It cannot train on {world_size}.")


def test_a_new_subject_needs_only_its_registration_and_states_its_own_limits(monkeypatch):
    monkeypatch.setitem(SUBJECTS, "mesh-only", f"{__name__}:MeshOnly")
    report = check_config(read_config(ROOT / EXAMPLE), "mesh-only", lambda _: nullcontext(), 4, 60)
    assert [(stage.verdict, stage.detail) for stage in report.stages[1:4]] == [
        ("not tried", "It cannot train on 4.")
    ] * 3
    assert (report.stages[0].verdict, report.notes[-1]) == ("passed", "It is a test's subject.")
