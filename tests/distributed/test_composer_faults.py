"""The faults behind the reported one: each shows on stock Composer, and one part of the patch fixes it."""

import contextlib
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import harness
from harness import plan_mesh
from harness.composer.check.mesh import check_mesh
from harness.composer.subjects import toy
from harness.composer.subjects.trainer import Composer
from harness.mesh.plan import REPLICATE
from harness.training.checks.checkpoints import check_resumes, saved_run
from harness.training.checks.damage import check_damaged_file
from harness.training.checks.drive import DrivenRun, build, launch
from harness.training.checks.training import check_training, check_warm_groups
from tests.support.known_faults import FAULTS
from tests.support.subjects import configured

FLAT, HSDP, TP, HSDP_TP = plan_mesh(2), plan_mesh(4, 2), plan_mesh(4, tensor=2), plan_mesh(4, 2, 1, 2)
RANK0 = {"state_dict_type": "full", "load_monolith_rank0_only": True}


class ReplicatingBySubclass(Composer):
    """Gets HSDP out of stock Composer, so that the faults behind the ignored degrees can show."""

    def parallelism_config(self, plan, model):
        from composer.utils import FSDP2Config

        class Config(FSDP2Config):
            data_parallel_replicate_degree = plan.degree(REPLICATE)

        return super().parallelism_config(plan, model) | {"fsdp": Config(**self.settings.fsdp)}


class ApplyingTpItself(ReplicatingBySubclass):
    """Also gets past the stale optimizer."""

    def trainer(self, plan, model, callbacks, **arguments):
        from composer import Callback
        from composer.distributed.fsdp2_utils import sync_optimizer_and_model_params

        layer_plan, model.layer_plan = model.layer_plan(), dict

        class Split(Callback):
            def init(self, state, logger):
                with sync_optimizer_and_model_params(state.optimizers[0], model):
                    parallelize_module(model, state.tp_config.device_mesh, layer_plan)

        return super().trainer(plan, model, callbacks=[*callbacks, Split()], **arguments)


class LoadingFromAStore(Composer):
    """Takes Composer's path for remote checkpoints, with a folder as the store."""

    def trainer(self, plan, model, **arguments):
        from composer.utils import ObjectStore

        class Folder(ObjectStore):
            def download_object(self, object_name, filename, **_):
                Path(filename).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(object_name, filename)

            get_uri = upload_object = get_object_size = list_objects = None

        return super().trainer(plan, model, load_object_store=Folder(), **arguments)


def past_earlier_faults(subject, kind=ReplicatingBySubclass):
    return subject if subject.patched else kind(subject.settings)


def round_trip(subject, plan, **changes):
    with saved_run(subject, plan, toy.workload(plan, steps=2, **changes)) as saved:
        check_resumes(saved, plan)


def train(subject, plan, **changes):
    check_training(subject, plan, toy.workload(plan, steps=2, **changes))


def load_a_truncated_file(subject):
    with saved_run(configured(subject, **RANK0), FLAT, toy.workload(FLAT, steps=2)) as saved:
        assert "Rank 0 cannot read the checkpoint" in check_damaged_file(saved, "truncated")


def save_to_a_new_folder(subject):
    def save(folder):
        from composer.checkpoint.save import save_state_dict_to_disk

        subject.prepare()
        state = {"weight": distribute_tensor(torch.ones(2), harness.build_mesh(FLAT), [Shard(0)])}
        save_state_dict_to_disk(state, f"{folder}/new")

    for schedule in 4, 5:  # under which rank 0 leaves the barrier late
        with tempfile.TemporaryDirectory() as folder:
            harness.run(save, folder, schedule=schedule, preload=subject.preload)


SCENARIOS = {
    "ignored layout": ("mesh", lambda subject: check_mesh(subject, HSDP)),
    "cold groups": (
        "warm_up",
        lambda subject: check_warm_groups(past_earlier_faults(subject), HSDP, toy.workload(HSDP)),
    ),
    "rank-0 load": ("rank0_load", lambda subject: round_trip(configured(subject, **RANK0), FLAT)),
    "unequal replicas": (
        "equal_replicas",
        lambda subject: train(past_earlier_faults(subject), HSDP, seed=None),
    ),
    "root gradient": ("root_gradients", lambda subject: train(subject, FLAT, root_parameter=True)),
    "tp optimizer": ("tp_optimizer", lambda subject: train(subject, TP)),
    "tp save": (
        "sharded_save",
        lambda subject: round_trip(past_earlier_faults(subject, ApplyingTpItself), HSDP_TP),
    ),
    "mixed clipping": (
        "mixed_meshes",
        lambda subject: train(subject, plan_mesh(1), root_parameter=True, max_grad_norm=0.05),
    ),
    "new folder": ("new_folder", save_to_a_new_folder),
    "unreadable monolith": ("load_errors", load_a_truncated_file),
}


@pytest.mark.subjects("composer", "composer-patched")
@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=pytest.mark.known_fault(name)) for name in SCENARIOS]
)
def test_it_is_free_of(subject, fault):
    SCENARIOS[fault][1](subject)


@pytest.mark.subjects("composer-patched")
@pytest.mark.parametrize("fault", SCENARIOS)
def test_leaving_one_part_out_brings_back(subject, fault):
    part, scenario = SCENARIOS[fault]
    with pytest.raises(Exception) as caught:
        scenario(replace(subject, without=(part,)))
    assert FAULTS[fault].shown_by(caught.value), caught.value


@pytest.mark.subjects("composer", "composer-patched")
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"seed": None}, "replicas of the weight"),
        ({"root_parameter": True}, "replicas of the gradient of gain"),
    ],
)
def test_the_audit_alone_tells_stock_from_patched(subject, changes, words):
    def fit():
        model, rank = build(workload := toy.workload(HSDP, **changes)), dist.get_rank()
        trainer = past_earlier_faults(subject).trainer(
            HSDP, model, optimizers=toy.adamw(model), device_train_microbatch_size=2
        )
        batches = [batch.chunk(4)[rank] for batch in workload.batches]
        trainer.fit(train_dataloader=batches, duration="3ba")

    with contextlib.nullcontext() if subject.patched else pytest.raises(harness.TrainingFault, match=words):
        harness.run(fit, world_size=4, audit=True, preload=subject.preload)


def real_on_rank0_only(heads=3):
    with torch.device("cpu" if dist.get_rank() == 0 else "meta"):
        return toy.Toy(heads, root_parameter=True)


@pytest.mark.subjects("composer-patched")
class TestThePatch:
    def test_rank0_loading_is_right_when_the_other_ranks_are_on_meta(self, subject):
        round_trip(configured(subject, **RANK0), HSDP, model=real_on_rank0_only)

    def test_training_is_right_when_the_other_ranks_start_on_meta(self, subject):
        train(subject, HSDP, model=real_on_rank0_only)

    def test_tp_refuses_a_model_that_is_on_meta_on_some_ranks(self, subject):
        with pytest.raises(ValueError, match="on meta on every rank or on none"):
            train(subject, TP, model=lambda: real_on_rank0_only(heads=4))

    def test_a_strided_grid_loads_from_an_object_store(self, subject):
        plan = plan_mesh(4, grid=[[1, 3], [0, 2]])
        round_trip(LoadingFromAStore(subject.settings, patched=True), plan)

    def test_all_the_cures_work_together(self, subject):
        def foreach(model):  # the default on a GPU
            return torch.optim.AdamW(model.parameters(), foreach=True)

        awkward = {"seed": None, "root_parameter": True, "max_grad_norm": 0.05, "microbatches": 2}
        train(subject, HSDP_TP, optimizer=foreach, **awkward)

    def test_every_rank_starts_from_the_weights_of_rank0(self, subject):
        workload = toy.workload(HSDP, seed=None)

        def start():
            driven = DrivenRun(subject, HSDP, workload)
            return driven.built, driven.noted[0].pieces

        built, started = zip(*launch(subject, HSDP, start), strict=True)
        for pieces in started:
            for key, piece in pieces.items():
                assert piece.same_bits(piece.within(built[0][key].values)), key
