"""The reference's FSDP1, set up from the words of a Composer config."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import CustomPolicy

from harness.mesh.build import device

_WITHOUT_REPLICAS = {"HYBRID_SHARD": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
_WITH_REPLICAS = {flat: hybrid for hybrid, flat in _WITHOUT_REPLICAS.items()}


def shard(model: Any, mesh: DeviceMesh, fsdp: Mapping[str, Any], dtypes: Mapping[str, torch.dtype]) -> None:
    strategy = str(fsdp.get("sharding_strategy", "FULL_SHARD")).upper()
    if strategy not in ShardingStrategy.__members__:
        raise ValueError(f"There is no sharding_strategy {strategy!r}.")
    strategy = (_WITHOUT_REPLICAS if mesh.ndim == 1 else _WITH_REPLICAS).get(strategy, strategy)
    model.net = FullyShardedDataParallel(
        model.net,
        device_mesh=mesh if mesh.ndim == 1 or strategy != "NO_SHARD" else None,
        sharding_strategy=ShardingStrategy[strategy],
        auto_wrap_policy=CustomPolicy(model.net.fsdp_wrap_fn),
        mixed_precision=MixedPrecision(dtypes.get("param_dtype"), dtypes.get("reduce_dtype")),
        device_id=device(),
        use_orig_params=fsdp.get("use_orig_params", True),
        forward_prefetch=bool(fsdp.get("forward_prefetch")),
        limit_all_gathers=bool(fsdp.get("limit_all_gathers", True)),
    )
