"""plan_mesh infers degrees as Composer's own function does."""

from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings

from harness import PlanError, plan_mesh
from harness.plan import strategies

pytestmark = pytest.mark.composer


def composers_answer(world_size, replicate, shard, tensor):
    """Only the world size and the last step, making the groups, are stood in for."""
    from composer.core import state
    from composer.devices import DeviceCPU
    from composer.utils import FSDPConfig, TPConfig

    fsdp = FSDPConfig(data_parallel_replicate_degree=replicate, data_parallel_shard_degree=shard)
    tp = None if tensor is None else TPConfig(tensor_parallel_degree=tensor)
    with (
        mock.patch.object(state.dist, "get_world_size", return_value=world_size),
        mock.patch.object(state, "init_device_mesh", SimpleNamespace),
    ):
        mesh = state._create_device_mesh(DeviceCPU(), fsdp, tp)
    return mesh.mesh_dim_names, mesh.mesh_shape


@settings(max_examples=500)
@given(strategies.valid_degrees())
def test_valid_degrees_give_the_same_axes(degrees):
    plan = plan_mesh(**degrees)
    assert composers_answer(**degrees) == (plan.names, plan.shape)


@settings(max_examples=500)
@given(strategies.invalid_degrees())
def test_what_we_refuse_composer_refuses_or_turns_into_no_real_shape(degrees):
    with pytest.raises(PlanError):
        plan_mesh(**degrees)
    try:
        _, shape = composers_answer(**degrees)
    except (ValueError, TypeError, ZeroDivisionError):
        return
    assert any(type(size) is not int or size < 1 for size in shape)
