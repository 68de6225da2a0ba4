"""Lets CPU tensors through a world that is plain NCCL, over a gloo twin of each group, and says so once."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness._util.errors import Finding, GpuWarning
from harness._util.frames import show_site
from harness.intercept import chain

_twins: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = weakref.WeakKeyDictionary()


class CpuTensors(chain.Interceptor):
    """A gloo backend in the group itself would draw barriers and objects away from NCCL too."""

    order = chain.Order.REWRITE

    def __init__(self, tell: Callable[[Finding], None]) -> None:
        self._tell: Callable[[Finding], None] | None = tell
        _show_twins_backends()

    def create(self, creation: chain.Creation) -> chain.After:
        return lambda made: None if made is chain.FAILED else _make_twin(made)

    def call(self, use: chain.Use, arguments: dict[str, Any]) -> None:
        twin = _twins.get(dist.ProcessGroup.unbox(arguments["process_group"]))
        if twin is None or use.signature.device != "cpu":
            return
        arguments["process_group"] = twin.boxed()
        if tell := self._tell:
            self._tell = None
            what = f"{use.signature.op} was given a CPU tensor, which a plain NCCL job would refuse."
            lines = [
                *(f"  {line}" for line in show_site(use.site)),
                "",
                "Here it goes over gloo. Use harness.device().",
            ]
            tell(Finding(GpuWarning, "A note", what, "\n".join(lines)))


def _make_twin(made: Any) -> None:
    group = made[0] if isinstance(made, tuple) else made
    if not isinstance(group, dist.ProcessGroup) or torch.device("cpu") in group._device_types:
        return
    store = dist.PrefixStore("twin", dist.distributed_c10d._get_process_group_store(group))
    gloo = dist.ProcessGroup.BackendType.GLOO
    twin: Any = dist.ProcessGroup(store, group.rank(), group.size())
    timeout = group._get_backend(torch.device("cuda")).options._timeout
    try:
        backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
    except RuntimeError as error:  # a member never came
        raise chain.Refusal(error) from None
    twin._set_default_backend(gloo)
    twin._register_backend(torch.device("cpu"), gloo, backend)
    _twins[group] = twin


@functools.cache
def _show_twins_backends() -> None:
    """batch_isend_irecv asks the group before it makes any call."""
    real = dist.ProcessGroup._get_backend

    def _get_backend(group: dist.ProcessGroup, device: torch.device) -> Any:
        return real(_twins.get(group, group) if device.type == "cpu" else group, device)

    dist.ProcessGroup._get_backend = _get_backend  # type: ignore[method-assign,assignment]
