"""The harness's presence on a rank: it sets the watch up, runs the body and answers probes."""

import functools
import os
import pickle
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from harness import clock, compat
from harness.launch import pickling
from harness.launch.messages import Died, Done, Failed, FlightRecord, Probe
from harness.launch.options import Options
from harness.watch import tap
from harness.watch.delays import Delays
from harness.watch.gate import Gate
from harness.watch.lazy import LazyGroups
from harness.watch.recorder import Recorder
from harness.watch.threads import Examiner

current: "Agent | None" = None


class Agent:
    def __init__(
        self,
        rank: int,
        options: Options,
        backend: str,
        send: Callable[[object], None],
        gate: Gate | None = None,
    ) -> None:
        global current
        current = self
        self.rank, self.options, self._backend, self._send = rank, options, backend, send
        self._pid = os.getpid()
        self._ended: str | None = None
        self._failed: str | None = None
        self._finished = False
        self.last_failure = ""
        self._world: weakref.ref[dist.ProcessGroup] | None = None
        recorder = (
            Recorder(rank, options.world_size, send, gate, bool(options.trace)) if options.watch else None
        )
        self._examiner = Examiner(rank, recorder)
        listeners = [
            Delays(options.schedule, rank) if options.schedule is not None else None,
            LazyGroups(recorder, options.device_id) if options.lazy_groups else None,
        ]
        tap.listeners[:], tap.keeper = filter(None, listeners), recorder
        compat.give_cpu_streams_events()
        if recorder or tap.listeners or not compat.gloo_can_average():
            tap.install()

    def make_world(self, store: dist.Store) -> None:
        backend, device_id = "gloo", None
        if self._backend == "nccl":
            backend, device = "cuda:nccl,cpu:gloo", torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
            device_id = device if self.options.device_id else None
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.options.world_size, device_id=device_id
        )
        self._world = weakref.ref(dist.distributed_c10d._get_default_group())
        _yield_to_the_programs_own_world()

    def owns_world(self) -> bool:
        return self._world is not None and dist.is_initialized() and dist.group.WORLD is self._world()

    def answer(self, probe: Probe) -> None:
        if probe.flight_recorder and self._backend == "nccl" and (dump := compat.flight_recorder_dump()):
            self._send(FlightRecord(dump))
        self._send(self._examiner.state(self._ended, self._finished))

    def fail(self, failure: Failed) -> None:
        self._failed = failure.excused or "failed"
        self.last_failure = failure.summary
        self._send(failure)

    def run(self, body: Callable[[], Any], wind_down: Callable[[], None] = lambda: None) -> bytes | None:
        """Call the body, report any failure, and give its pickled value."""
        try:
            try:
                value = body()
            finally:
                if os.getpid() != self._pid:  # the body forked, and the child must not speak for the rank
                    os._exit(0)
            self._ended = self._failed or "returned"
            wind_down()
            if self._backend == "nccl" and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # NCCL calls return before they finish
            return self._pickled(value)
        except (SystemExit, KeyboardInterrupt) as error:  # raising these again would end the caller
            frames = pickling.failure_of(error).text.splitlines()
            self._send(Died(clock.now(), f"raised {error!r} before it finished", frames))
        except BaseException as error:
            self.fail(pickling.failure_of(error))
            self._ended = self._failed
            self.post_mortem(error)
        return None

    def post_mortem(self, error: BaseException) -> None:
        if self.rank == self.options.debug_rank:
            import pdb

            pdb.post_mortem(error.__traceback__)

    def finish(self, value: bytes | None) -> None:
        self._ended, self._finished = self._ended or "failed", True
        self._send(Done(value))

    def _pickled(self, value: object) -> bytes:
        try:
            return pickling.dumps(value)
        except Exception as error:
            raise pickle.PicklingError(
                f"the result of rank {self.rank}, a {type(value).__name__}, cannot be pickled: {error}"
            ) from None


@functools.cache
def _yield_to_the_programs_own_world() -> None:
    """A fixture or function that calls init_process_group gets its wish, in place of our group."""
    real = dist.init_process_group

    @functools.wraps(real)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if current and current.owns_world():
            dist.destroy_process_group()
        real(*args, **kwargs)

    dist.init_process_group = init_process_group
