"""Stand-ins for what popular stacks load by default: DeepSpeed's fused Adam, and NVML for loggers."""

import os
from types import SimpleNamespace
from typing import Any

import torch

from harness._torch.patches.cuda import provide
from harness.emulation import devices
from harness.emulation.imports import after_import
from harness.emulation.runtime import native
from harness.emulation.unsupported import say_once

_READINGS = "Temperature", "PowerUsage", "ClockInfo", "FanSpeed", "TotalEnergyConsumption"


def _adam(chunk: int, overflow: Any, lists: Any, lr: float, *settings: Any) -> None:
    """After multi_tensor_adam.cu. Like that, it takes no memory of its own."""
    beta1, beta2, eps, step, is_decoupled, corrects_bias, decay = settings
    gradients, weights, means, squares = ([tensor.data for tensor in each] for each in lists)
    update = getattr(torch.ops.aten, "_fused_adamw_" if is_decoupled else "_fused_adam_")
    steps = torch.full((), step if corrects_bias else 1e9, dtype=torch.float32, device=weights[0].device)
    options = {"lr": lr, "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
    update(
        weights,
        gradients,
        means,
        squares,
        [],
        [steps] * len(weights),
        **options,
        amsgrad=False,
        maximize=False,
    )


def _stand_in_for_adam(module: Any) -> None:
    def load(builder: Any, verbose: bool = False) -> SimpleNamespace:
        say_once("DeepSpeed's FusedAdam is a CUDA kernel, so torch's fused Adam stands in for it here.")
        return SimpleNamespace(multi_tensor_adam=_adam)

    module.FusedAdamBuilder.load = load


def _zero(*args: Any) -> int:
    say_once("Emulated GPUs give 0 for utilization, temperature, power and clocks.")
    return 0


def _used(gpu: int) -> int:
    """By every process of the node, as far as this one has joined them."""
    if gpu not in (seen := devices.visible()):
        return 0
    used = native.hold(seen.index(gpu), 0) + native.held_by_others(seen.index(gpu))
    return max(int(used) - devices.capacity() + devices.total_memory, 0)


def _stand_in_for_nvml(nvml: Any) -> None:
    def handle(gpu: int) -> SimpleNamespace:
        if not 0 <= gpu < devices.count:
            raise nvml.NVMLError(nvml.NVML_ERROR_INVALID_ARGUMENT)
        return SimpleNamespace(gpu=gpu)

    def memory(handle: Any, version: Any = None) -> SimpleNamespace:
        total, used = devices.total_memory, _used(handle.gpu)
        return SimpleNamespace(total=total, used=used, free=total - used, reserved=0)

    def unsupported(name: str) -> None:
        raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)

    of_devices = {
        **dict.fromkeys(_READINGS, _zero),
        "Count": lambda: devices.count,
        "HandleByIndex": handle,
        "Index": lambda handle: handle.gpu,
        "Name": lambda handle: devices.model.name,
        "UUID": lambda handle: f"GPU-{devices.uuid_of(handle.gpu)}",
        "CudaComputeCapability": lambda handle: devices.model.capability,
        "MemoryInfo": memory,
        "UtilizationRates": lambda handle: SimpleNamespace(gpu=_zero(), memory=0),
        "ComputeRunningProcesses": lambda handle: [
            SimpleNamespace(pid=os.getpid(), usedGpuMemory=_used(handle.gpu))
        ],
    }
    vars(nvml).update({f"nvmlDeviceGet{name}": function for name, function in of_devices.items()})
    vars(nvml).update(dict.fromkeys(("nvmlInit", "nvmlInitWithFlags", "nvmlShutdown"), lambda *args: None))
    vars(nvml).update(nvmlSystemGetDriverVersion=lambda: "0.0", _nvmlGetFunctionPointer=unsupported)


def _used_on(device: Any = None) -> int:
    return _used(devices.visible()[devices.checked(device)])


def install() -> None:
    after_import("deepspeed.ops.op_builder.fused_adam", _stand_in_for_adam)
    after_import("pynvml", _stand_in_for_nvml)
    readings = "utilization", "memory_usage", "temperature", "power_draw", "clock_rate"
    provide(
        **{name: lambda device=None: _zero() for name in readings},
        device_memory_used=_used_on,
        list_gpu_processes=lambda device=None: (
            f"GPU:{devices.checked(device)}\nprocess {os.getpid():>10d} uses "
            f"{_used_on(device) / 2**20:>12.3f} MB GPU memory"
        ),
    )
