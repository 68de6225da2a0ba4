"""What the emulated GPU needs to know of torch's CUDA, and to tell it."""

import os
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from harness._torch.patches.patch import torch_is

# From 2.8 a blocking call runs on the current stream and gives no Work, Works hold their tensors,
# eager groups serve lone sends, and PREMUL_SUM takes bfloat16.
MODERN_NCCL = torch_is(">=2.8")
RECORDS_FLIGHTS_BY_DEFAULT = torch_is(">=2.11")
BLAS_LIGHT_HAS_OWN_WORKSPACE = torch_is(">=2.8")


def hide_real_gpus() -> bool:
    """The driver reads the variable once, so the program cannot bring them back. False if it is too late."""
    if sys.platform != "linux" or not torch.backends.cuda.is_built():
        return True
    before, os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES"), ""
    try:
        return not torch._C._cuda_getDeviceCount()
    finally:
        if before is None:
            del os.environ["CUDA_VISIBLE_DEVICES"]
        else:
            os.environ["CUDA_VISIBLE_DEVICES"] = before


def is_the_accelerator() -> bool:
    return bool(torch._C._get_accelerator().type == "cuda")


def start() -> None:
    torch.cuda._lazy_init()


def mark_started() -> None:
    """What `_lazy_init` leaves behind."""
    torch.cuda._initialized = True
    if torch_is("<2.8"):
        os.environ.setdefault("CUDA_MODULE_LOADING", "LAZY")


def has_started() -> bool:
    return torch.cuda._initialized


def early_seedings() -> list[Callable[[], None]]:
    """What `manual_seed` has put off until CUDA starts."""
    return [call[0] for call in torch.cuda._lazy_seed_tracker.get_calls() if call]


def without_modes() -> Any:
    return torch._C._DisableTorchDispatch()


def local_part(tensor: Any) -> torch.Tensor:
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def timeout_of(options: Any) -> timedelta:
    timeout: timedelta = options._timeout
    return timeout


def set_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def set_gloos_timeout(gloo: Any, timeout: timedelta) -> None:
    """For the calls that follow. Before 2.9, torch ignores it."""
    gloo._set_default_timeout(timeout)


def give_nccl_backend(backend: Any, refusing: Callable[[str], object]) -> None:
    """`backend.group` does the work. This adds the private methods that c10d calls on its own class."""
    backend._is_initialized = lambda self: self.group.is_connected()
    backend._group_start = backend._group_end = lambda self: None
    backend._set_default_timeout = lambda self, timeout: self.group.set_timeout(timeout)
    backend._add_ephemeral_timeout = lambda self, timeout: self.group.extend_timeout(timeout)
    for name in "_comm_ptr", "_start_time_estimate", "register_mem_pool":
        setattr(backend, name, refusing(f"ProcessGroupNCCL.{name}"))
    for module in dist, dist.distributed_c10d, torch._C._distributed_c10d:
        vars(module)["ProcessGroupNCCL"] = backend


def name_of_group(group: Any) -> str:
    for handle, name in list(dist.distributed_c10d._world.pg_names.items()):
        for device in handle._device_types:
            backend = handle._get_backend(device)
            if getattr(getattr(backend, "wrapped_pg", backend), "group", None) is group:
                return str(name)
    return ""


def register_fake_backend() -> None:
    import torch.testing._internal.distributed.fake_pg  # noqa: F401


def untyped(storage: Any) -> torch.UntypedStorage:
    found: torch.UntypedStorage = getattr(storage, "_untyped_storage", storage)
    return found


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def may_be_loaded(name: str) -> bool:
    """Whether `weights_only` allows this class or function."""
    rules = torch._weights_only_unpickler
    return name in rules._get_allowed_globals() or name in rules._get_user_allowed_globals()
