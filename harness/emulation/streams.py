"""`torch.cuda.Stream` and `Event`, on torch's own device-neutral ones."""

from typing import Any

import torch

from harness._torch import cuda
from harness.emulation.runtime import native

CUDA = 1  # as a number of c10::DeviceType


def index_of(device: Any = None) -> int:
    if isinstance(device, torch.cuda.device):
        device = device.idx
    found = device if device is None or isinstance(device, int) else torch.device(device).index
    return int(native.current_device() if found is None or found < 0 else found)


class Stream(torch.Stream):
    def __new__(cls, device: Any = None, priority: int = 0, **known: Any) -> "Stream":
        cuda.start()
        return super().__new__(cls, **known or {"device": torch.device("cuda", index_of(device))})

    def __init__(self, device: Any = None, priority: int = 0, **known: Any) -> None:
        self.priority = min(max(priority, -3), 0)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: Any) -> None:
        event.wait(self)

    def wait_stream(self, stream: Any) -> None:
        self.wait_event(stream.record_event())


class ExternalStream(Stream):
    """A stream's handle is its id."""

    def __new__(cls, stream_ptr: int, device: Any = None) -> "ExternalStream":
        cuda.start()
        return torch.Stream.__new__(cls, stream_ptr, index_of(device), CUDA)

    def __init__(self, stream_ptr: int, device: Any = None) -> None:
        super().__init__()


class Event(torch.Event):
    device: Any = None  # until it is recorded

    def __new__(cls, enable_timing: bool = False, *args: Any, **kwargs: Any) -> "Event":
        return super().__new__(cls, device="cuda")

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        # torch times only events of exactly its own class.
        self._timer = torch.Event("cuda", enable_timing=True) if enable_timing else None

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {f'{id(self):#x}' if self.device else 'uninitialized'}>"

    def record(self, stream: Any = None) -> None:
        super().record(stream := stream or torch.cuda.current_stream())
        self.device = stream.device
        if self._timer:
            self._timer.record(stream)

    def elapsed_time(self, other: Any) -> float:
        if not (self._timer and other._timer):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self.device and other.device):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self.device != other.device:
            raise RuntimeError("CUDA error: invalid resource handle: the events are of two GPUs.")
        return self._timer.elapsed_time(other._timer)

    def wait(self, stream: Any = None) -> None:
        super().wait(stream or torch.cuda.current_stream())
