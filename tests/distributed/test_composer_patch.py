"""The patch as a user meets it: through Composer's own Trainer, configs and checkpoint folders."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from omegaconf import OmegaConf
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import DeviceMesh

import harness
import harness.composer
from harness import plan_mesh
from harness.composer.subjects import make_subject, toy
from harness.composer.subjects.protocol import Settings
from harness.composer.subjects.trainer import as_composer_model, composer_device
from harness.mesh.plan import REPLICATE, SHARD, TENSOR
from harness.training.checks.loop import part_of

pytestmark = pytest.mark.composer
EXAMPLE = Path(__file__).parents[2] / "examples" / "hsdp-2x4.yaml"


def run(function, *args, world_size):
    return harness.run(function, *args, world_size=world_size, preload=["composer"])


def trainer(model, **arguments):
    from composer import Trainer

    fixed = {"device": composer_device(), "precision": "fp32", "progress_bar": False, "run_name": "run"}
    return Trainer(model=as_composer_model(model), **fixed, **arguments)


def test_the_reported_config_trains_saves_and_resumes_like_one_process(tmp_path):
    batches = toy.workload(plan_mesh(8), steps=4).batches

    def job(steps, seed):
        os.environ["FSDP_VERSION"] = "2"
        harness.composer.patch()
        torch.manual_seed(seed + dist.get_rank())
        model = toy.Toy(heads=3, root_parameter=True)
        made = trainer(
            model,
            optimizers=toy.adamw(model),
            parallelism_config=OmegaConf.load(EXAMPLE).parallelism_config,
            train_dataloader=[part_of(batch, dist.get_rank(), 8) for batch in batches],
            device_train_microbatch_size=1,
            max_duration=f"{steps}ba",
            save_folder=str(tmp_path),
            save_interval="2ba",
            autoresume=True,
        )
        began = int(made.state.timestamp.batch)
        made.fit()
        weights = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        return (
            began,
            made.state.device_mesh.mesh.tolist(),
            {name: value.cpu() for name, value in weights.items()},
        )

    def one_process():
        torch.manual_seed(0)
        model = toy.Toy(heads=3, root_parameter=True)
        optimizer = toy.adamw(model)
        for batch in batches:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        return model.state_dict()

    run(job, 2, 0, world_size=8)
    (expected,) = run(one_process, world_size=1)
    for began, grid, weights in run(job, 4, 100, world_size=8):
        assert (began, grid) == (2, [[0, 1, 2, 3], [4, 5, 6, 7]])
        torch.testing.assert_close(weights, dict(expected), rtol=0, atol=1e-5)


def built_from(fsdp, tensor=None):
    """The grid that a Trainer builds, or the PlanError that it raises."""
    from composer.utils import FSDP2Config

    blocks = {"fsdp": FSDP2Config(**fsdp) if isinstance(fsdp, dict) else fsdp}
    blocks |= {"tp": {"tensor_parallel_degree": tensor, "layer_plan": {}}} if tensor else {}
    try:
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        made = trainer(model, optimizers=toy.sgd(model), parallelism_config=blocks)
    except harness.PlanError as error:
        return str(error)
    return made.state.device_mesh.mesh.tolist()


def mesh(grid, names=None):
    return DeviceMesh(harness.device().type, grid, mesh_dim_names=names)


def test_every_way_to_ask_for_a_layout():
    strided, square, cube = [[0, 2], [1, 3]], [[0, 1], [2, 3]], [[[0, 1]], [[2, 3]]]

    def ask():
        from composer.utils import FSDP2Config

        harness.composer.patch()
        for given in (
            strided,
            ((0, 2), (1, 3)),
            torch.tensor(strided),
            mesh(strided),
            mesh(strided, ("a", "b")),
        ):
            assert built_from({"device_mesh": given}) == strided
        assert built_from({"device_mesh": mesh(strided, (REPLICATE, SHARD))}) == strided
        assert built_from({"device_mesh": [2, 2]}) == square
        assert built_from({"device_mesh": square, "data_parallel_replicate_degree": "2"}) == square
        assert built_from({"device_mesh": mesh(square, ("dp", "tp"))}, tensor=2) == square
        whole = mesh(cube, (REPLICATE, SHARD, TENSOR))
        assert built_from({"device_mesh": whole}, tensor=2) == cube
        assert built_from({"device_mesh": whole[REPLICATE, SHARD]}, tensor=2) == cube
        assert built_from({}) == [0, 1, 2, 3]  # nothing leaked from the others

        reused = FSDP2Config(data_parallel_replicate_degree=2)
        assert built_from(reused, tensor=2) == built_from(reused, tensor=2) == cube
        reused.data_parallel_replicate_degree = 4
        assert built_from(reused) == [[0], [1], [2], [3]]
        return True

    assert all(run(ask, world_size=4))


def test_contradictions_are_plan_errors_on_every_rank():
    square = [[0, 1], [2, 3]]

    def ask():
        harness.composer.patch()
        return {
            "contradicts the grid": built_from({"device_mesh": square, "data_parallel_shard_degree": 4}),
            "not a multiple of replicate 3": built_from({"data_parallel_replicate_degree": 3}),
            "is 0, but must be": built_from({"data_parallel_replicate_degree": 0}),
            "it is the boolean true": built_from({"data_parallel_replicate_degree": True}),
            "not in ascending order": built_from({"device_mesh": [[0, 1], [3, 2]]}),
            "but the world size is 4": built_from({"device_mesh": [0, 1]}),
            "no TP config": built_from({"device_mesh": [[[0, 1]], [[2, 3]]]}),
            "The order is replicate, shard": built_from(
                {"device_mesh": mesh(square, ("shard", "replicate"))}
            ),
        }

    for errors in run(ask, world_size=4):
        assert [cause for cause, error in errors.items() if cause not in error] == []


def test_ddp_and_fsdp1_make_the_same_calls_with_and_without_it():
    from harness.intercept import chain, tap

    class Calls(chain.Interceptor, list):
        def call(self, use, arguments):
            self.append((use.signature.op, use.group.members))

    def job(name):
        tap.add(calls := Calls())
        make_subject(name, Settings(fsdp_version=1)).meshes(plan_mesh(2, replicate=2))
        torch.manual_seed(dist.get_rank())
        model = toy.Toy(heads=3, root_parameter=True)
        batches = toy.workload(plan_mesh(1)).batches
        options = {"device_train_microbatch_size": 1, "max_duration": "2ba", "seed": 0}
        trainer(model, optimizers=toy.sgd(model), train_dataloader=batches, **options).fit()
        return list(calls), model.gain.tolist()

    assert run(job, "composer-patched", world_size=2) == run(job, "composer", world_size=2)


OUTSIDE = """
import sys, torch, composer, harness.composer
from composer.models import ComposerClassifier
from composer.utils import FSDP2Config, dist

harness.composer.patch(without=sys.argv[1:])
model = ComposerClassifier(torch.nn.Linear(2, 2), num_classes=2)
composer.Trainer(
    model=model, device="cpu", max_duration="1ba", device_train_microbatch_size=1, progress_bar=False,
    train_dataloader=[(torch.ones(1, 2), torch.tensor([0]))],
    parallelism_config={"fsdp": FSDP2Config(data_parallel_replicate_degree=2)},
).fit()
"""


@pytest.mark.parametrize(
    "without", [[], pytest.param(["gloo"], marks=pytest.mark.full_matrix)], ids=["whole", "without-gloo"]
)
def test_it_needs_no_harness_around_it(tmp_path, without):
    from harness._torch.compat import GLOO_AVERAGES

    (tmp_path / "train.py").write_text(OUTSIDE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback_name = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [*torchrun, *loopback, "train.py", *without],
        cwd=tmp_path,
        env=os.environ | {"NODE_RANK": "0", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": loopback_name},
        capture_output=True,
        text=True,
        timeout=200,
    )
    if without and not GLOO_AVERAGES:
        assert "Cannot use ReduceOp.AVG with Gloo" in done.stderr
    else:
        assert done.returncode == 0, done.stderr


def test_the_command_patches_an_unchanged_script(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys\nfrom composer.utils import FSDP2Config\n"
        "config = FSDP2Config(data_parallel_replicate_degree=2)\n"
        "print(__name__, sys.argv[1:], config.data_parallel_replicate_degree)"
    )

    def launch(*arguments):
        command = [sys.executable, "-m", "harness.composer", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200)

    assert launch("train.py", "-h", "x.yaml").stdout == "__main__ ['-h', 'x.yaml'] 2\n"
    missing = launch("trian.py")
    assert (missing.returncode, "There is no script 'trian.py'" in missing.stderr) == (2, True)
