"""The patches of torch.distributed: where the tap stands, and what older versions lack."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness._torch.patches.patch import Patch

_C10D = "torch.distributed.distributed_c10d"

WORK_WAIT = Patch("torch.distributed:Work.wait", "A wait for a call does not pass through the dispatcher.")
FUTURE_WAIT = Patch("torch._C:Future.wait", "A call can be waited for through its future.")
STORE_READS = [
    Patch(f"torch.distributed:Store.{name}", "A rank can wait for another in the job's store.")
    for name in ("get", "wait")
]
STORE_WRITES, STORE_POLLS = (
    [Patch(f"torch.distributed:Store.{name}", "Ranks can order their files through it.") for name in names]
    for names in (("set", "multi_set", "append"), ("check", "multi_get"))
)
STORE_UPDATES = [
    Patch(f"torch.distributed:Store.{name}", "It both writes and reads.") for name in ("add", "compare_set")
]
WORK_POLL = Patch("torch.distributed:Work.is_completed", "A poll that succeeds is as good as a wait.")
DEVICE_POLLS = [Patch(f"torch.cuda:{name}.query", WORK_POLL.reason) for name in ("Event", "Stream")]
START_BATCH, END_BATCH = (
    Patch(f"torch.distributed:ProcessGroup._{edge}_coalescing", "The calls of a batch finish together.")
    for edge in ("start", "end")
)
NEW_GROUP = Patch(f"{_C10D}:_new_process_group_helper", "The world, new_group and every mesh axis come here.")
SPLIT_GROUP = Patch(f"{_C10D}:split_group", "A split waits for every member of its parent.")
NEW_MESH = Patch("torch.distributed.device_mesh:DeviceMesh.__init__", "Reports name groups by mesh axes.")
CAPTURE_BEGIN, CAPTURE_END = (
    Patch(f"torch.cuda:CUDAGraph.capture_{edge}", "Asking whether a call has finished would spoil a capture.")
    for edge in ("begin", "end")
)
_NEW_WORLD = Patch(f"{_C10D}:init_process_group", "A program's own world takes the place of ours.")
_CPU_EVENTS = Patch("torch.cpu:Stream.record_event", "HSDP waits on this event, and older ones give None.")
_GREETING = Patch(
    "torch.distributed.pipelining.stage:_PipelineStageBase._get_init_p2p_neighbors_ops",
    "Stages first send each other an int64 and receive a float32. Neither is ever read.",
    ">=2.9,<2.10",
)
REDUCTIONS = [
    Patch(
        f"torch.distributed:ProcessGroup.{name}", "A kernel cannot read its reduce op, so it is noted here."
    )
    for name in dir(dist.ProcessGroup)
    if "reduce" in name and not name.startswith("__")
]


def wrap_split_group(make: Callable[[Any], Any]) -> None:
    """Two other modules have imported it by name."""
    real = dist.distributed_c10d.split_group
    SPLIT_GROUP.wrap(make)
    for module in dist, dist.device_mesh:
        if getattr(module, "split_group", None) is real:
            vars(module)["split_group"] = dist.distributed_c10d.split_group


def wrap_init_process_group(make: Callable[[Any], Any]) -> None:
    """Inside torch's decorator, so that it holds for modules that have imported the function by name."""
    decorated: Any = inspect.unwrap(
        getattr(*_NEW_WORLD.locate()),
        stop=lambda function: not hasattr(vars(function)["__wrapped__"], "__wrapped__"),
    )
    cell = decorated.__closure__[decorated.__code__.co_freevars.index("func")]
    cell.cell_contents = make(cell.cell_contents)


def give_cpu_streams_events() -> None:
    stream: Any = torch.cpu.Stream()
    if stream.record_event() is None:
        _CPU_EVENTS.replace(lambda self, event=None: event or torch.cpu.Event())


@functools.cache
def fix_pipeline_greeting() -> None:
    def in_floats(greet: Any) -> Any:
        def greet_in_floats(stage: Any) -> Any:
            messages = greet(stage)
            for message in messages:
                message.tensor = message.tensor.float()
            return messages

        return greet_in_floats

    _GREETING.wrap(in_floats)
