"""The patch's effect on Composer's classes, which needs no ranks."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import pytest

import harness.composer
from harness import PlanError
from harness.composer import patch, unpatch

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2 Config")


@pytest.fixture
def config():
    from composer.utils import FSDP2Config

    yield FSDP2Config
    unpatch()


def everything_that_it_edits():
    from harness.composer.fixes import PARTS

    places = [edit.locate() for part in PARTS.values() for edit in part]
    return [vars(owner)[name] for owner, name in places]


def parse(blocks):
    from composer import Trainer

    return Trainer._parse_parallelism_config(None, blocks)


@pytest.mark.composer
class TestWithComposer:
    def test_each_instance_has_its_own_degrees(self, config):
        patch()
        given, assigned = config(data_parallel_replicate_degree=2), config()
        assigned.data_parallel_shard_degree = 4
        degrees = [
            (each.data_parallel_replicate_degree, each.data_parallel_shard_degree)
            for each in (given, assigned, config())
        ]
        assert degrees == [(2, -1), (None, 4), (None, -1)]

    def test_the_degrees_are_fields_like_any_other(self, config):
        patch()
        made = config(data_parallel_replicate_degree=2)
        assert made == dataclasses.replace(made) == copy.deepcopy(made) == pickle.loads(pickle.dumps(made))
        assert made != config()
        assert dataclasses.asdict(made)["data_parallel_replicate_degree"] == 2
        assert repr(made).endswith("data_parallel_replicate_degree=2)")

    @pytest.mark.parametrize(("block", "version"), [("fsdp", "2"), ("fsdp2", "1")])
    def test_the_degrees_come_through_a_dict(self, config, monkeypatch, block, version):
        monkeypatch.setenv("FSDP_VERSION", version)
        patch()
        assert parse({block: {"data_parallel_replicate_degree": 2}}).fsdp2.data_parallel_replicate_degree == 2

    def test_two_blocks_are_a_contradiction(self, config):
        patch()
        with pytest.raises(PlanError, match="both an fsdp block and an fsdp2 block"):
            parse({"fsdp": {}, "fsdp2": {}})

    def test_one_unpatch_undoes_two_patches(self, config):
        before = everything_that_it_edits()
        patch()
        patch()
        assert all(old is not new for old, new in zip(before, everything_that_it_edits(), strict=True))
        unpatch()
        assert all(old is new for old, new in zip(before, everything_that_it_edits(), strict=True))
        with pytest.raises(TypeError):
            config(data_parallel_replicate_degree=2)

    @pytest.mark.parametrize("stranger", [lambda device, fsdp_config, tp_config, ep_config: None, None])
    def test_it_refuses_internals_that_it_does_not_know_and_changes_nothing(
        self, config, monkeypatch, stranger
    ):
        monkeypatch.setattr("composer.core.state._create_device_mesh", stranger)
        before = everything_that_it_edits()
        with pytest.raises(RuntimeError, match=r"does not recognise[\s\S]*state:_create_device_mesh$"):
            patch()
        assert all(old is new for old, new in zip(before, everything_that_it_edits(), strict=True))

    def test_it_refuses_a_composer_whose_degrees_are_settable_already(self, config, monkeypatch):
        monkeypatch.setattr(config, "data_parallel_shard_degree", -1)
        with pytest.raises(RuntimeError, match=r"FSDP2Config\.data_parallel_shard_degree"):
            patch()


def test_an_unknown_part_is_refused():
    with pytest.raises(ValueError, match=r"no part 'warmup'. Its parts are .*warm_up"):
        patch(without=["warmup"])


def test_without_composer_it_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "composer", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[composer\]"'):
        patch()


def test_it_imports_nothing_that_a_production_job_lacks():
    code = f"import sys, {harness.composer.__name__}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"pytest", "hypothesis", "harness.runtime", "composer"} & set(loaded.split())
