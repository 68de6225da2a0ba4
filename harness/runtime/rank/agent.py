"""The harness's presence on a rank: it sets the watch up, runs the body and says how it stands."""

import contextlib
import functools
import inspect
import os
import pickle
import select
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from harness._torch import c10d, training_ddp
from harness._torch.knock_on import is_knock_on
from harness._torch.patches.distributed import fix_pipeline_greeting, wrap_init_process_group
from harness._util import clock, timing
from harness._util.calls import OWN_THREAD
from harness.files import shim
from harness.files.rank import Ordering
from harness.hangs.rank.gate import Gate
from harness.hangs.rank.recorder import Recorder
from harness.hangs.rank.threads import Examiner
from harness.intercept import chain, tap
from harness.intercept.average import fix_old_gloo
from harness.intercept.delays import Delays
from harness.intercept.lazy import LazyGroups
from harness.runtime import backends, pickling
from harness.runtime.local.wire import Channel, Outbox
from harness.runtime.messages import Broke, Died, Done, Failed, FlightRecord, StateRequest, Stepped, Unhandled
from harness.runtime.options import Options
from harness.runtime.rank import exiting
from harness.training.snapshot import Unused, Wrapped

current: "Agent | None" = None


class Agent:
    def __init__(
        self,
        rank: int,
        options: Options,
        backend: str,
        send: Callable[[object], None],
        gate: Gate | None,
        job: str = "",
    ) -> None:
        """Without a gate it has no peers, and spares itself the tap."""
        global current
        current = self
        self.rank, self.options, self.backend, self._send = rank, options, backends.named(backend), send
        self.pid = os.getpid()
        self._ended: str | None = None
        self._failed: str | None = None
        self._finished = False
        self.last_failure = ""
        self._world: weakref.ref[dist.ProcessGroup] | None = None
        recorder = (
            Recorder((rank, options.world_size), send, gate, bool(options.trace))
            if options.watch and gate
            else None
        )
        self._examiner = Examiner(rank, recorder)
        self._observer = None
        if options.audit or options.record:
            # It brings FSDP and sympy, for which a launcher should not wait.
            from harness.training.rank.observer import Observer

            self._observer = Observer(rank, options.audit, options.recording, send, self._report_bug)
        self._interceptors: list[chain.Interceptor | None] = [
            recorder,
            Ordering(job, rank) if gate and shim.is_logging() else None,
            self._observer,
            Delays(options.schedule, rank) if options.schedule is not None and gate else None,
            LazyGroups(options.device_id) if options.lazy_groups and gate else None,
        ]
        self.made_a_group = False
        self._hooks = threading.excepthook, sys.unraisablehook
        threading.excepthook, sys.unraisablehook = self._thread_failed, self._finaliser_failed
        _yield_to_the_programs_own_world()
        chain.on_broken[:] = [self._report_bug]
        if gate:
            fix_old_gloo()
            fix_pipeline_greeting()
            training_ddp.listen(lambda *told: send(Wrapped(*told)), lambda *told: send(Unused(*told)))
        for interceptor in filter(None, self._interceptors):
            tap.add(interceptor)
        if self._observer:
            self._observer.on_step = self._stepped if shim.is_keeping() else None
            self._observer.start()

    def _stepped(self) -> None:
        """A crash test places each change of a file between two steps."""
        assert self._observer
        if not any(isinstance(each, Ordering) for each in self._interceptors):
            # A lone process may still save on a thread. Until now it could have been only a launcher.
            self._interceptors.append(ordering := Ordering(f"process {self.pid}", self.rank))
            tap.add(ordering)
        shim.note("step", steps := self._observer.steps_taken)
        self._send(Stepped(steps, _installed_modules() if (steps, self.rank) == (1, 0) else ()))

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        threading.__excepthook__(failure)
        if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
            self._unhandled(
                f"Exception in thread {getattr(failure.thread, 'name', '')}", failure.exc_value, True
            )

    def _finaliser_failed(self, failure: "sys.UnraisableHookArgs") -> None:
        sys.__unraisablehook__(failure)
        if failure.exc_value:
            self._unhandled(failure.err_msg or "Exception ignored", failure.exc_value, False)

    def _unhandled(self, headline: str, error: BaseException, in_thread: bool) -> None:
        if os.getpid() == self.pid and not self._finished and not is_knock_on(error):
            trace = "".join(traceback.format_exception(error))
            self._send(Unhandled(in_thread, f"{headline} on rank {self.rank}\n\n{trace}"))

    def withdraw(self) -> None:
        threading.excepthook, sys.unraisablehook = self._hooks
        training_ddp.listen(None, None)
        if self._observer:
            self._observer.stop()
        for interceptor in filter(None, self._interceptors):
            chain.remove(interceptor)

    def _report_bug(self, part: object, error: Exception) -> None:
        headline = (
            f"The harness's {type(part).__name__} failed on rank {self.rank}, so this run proves nothing."
        )
        self._send(Broke(f"{headline}\n\n{''.join(traceback.format_exception(error))}"))

    def make_world(self, store: dist.Store) -> None:
        self.backend.make_world(store, self.rank, self.options.world_size, self.options.device_id)
        self._world = weakref.ref(c10d.default_group())

    def owns_world(self) -> bool:
        return self._world is not None and dist.is_initialized() and dist.group.WORLD is self._world()

    def answer_requests(self, channel: Channel, outbox: Outbox) -> threading.Thread:
        """On a thread that lasts as long as the channel."""

        def serve() -> None:
            requests = select.poll()
            requests.register(channel.socket, select.POLLIN)
            with contextlib.suppress(EOFError, OSError):
                while True:
                    if requests.poll(timing.FLUSH_EVERY * 1000):
                        self.answer(channel.receive())
                    # A trace should have the last moments before a crash.
                    outbox.flush() if self.options.trace else outbox.flush_if_due()

        (thread := threading.Thread(target=serve, name=OWN_THREAD, daemon=True)).start()
        return thread

    def answer(self, request: StateRequest) -> None:
        if request.flight_recorder and (dump := self.backend.flight_record()):
            self._send(FlightRecord(dump))
        with self.backend.pause_allocator():
            state = self._examiner.state(self._ended, self._finished)
        self._send(state)

    def fail(self, failure: Failed) -> None:
        self._failed = failure.early_end.value if failure.early_end else "failed"
        self.last_failure = failure.summary
        self._send(failure)

    def run(self, body: Callable[[], Any], wind_down: Callable[[], None] = lambda: None) -> bytes | None:
        """Call the body, report any failure, and give its pickled value."""
        try:
            try:
                value = body()
            except BaseException as error:
                self._end_if_forked(error)
                raise
            self._end_if_forked(None)
            self._ended = self._failed or "returned"
            wind_down()
            self.backend.drain()
            return self._pickled(value)
        except exiting.FailedToExit as error:
            self._send(Died(clock.now(), str(error), []))
        except (SystemExit, KeyboardInterrupt) as error:  # raising these again would end the caller
            frames = pickling.failure_of(error).text.splitlines()
            self._send(Died(clock.now(), f"raised {error!r} before it finished", frames))
        except BaseException as error:
            self.fail(pickling.failure_of(error))
            self._ended = self._failed
            self.post_mortem(error)
        return None

    def _end_if_forked(self, error: BaseException | None) -> None:
        if os.getpid() != self.pid:
            exiting.end_forked_child(error)

    def post_mortem(self, error: BaseException) -> None:
        if self.rank == self.options.debug_rank:
            import pdb

            pdb.post_mortem(error.__traceback__)

    def finish(self, value: bytes | None) -> None:
        self._ended, self._finished = self._ended or "failed", True
        if shim.is_logging():
            shim.note("join")  # its last read is judged only at its next event
        self._send(Done(value, self.backend.peak_memory(), self.made_a_group))

    def _pickled(self, value: object) -> bytes:
        try:
            return pickling.dumps(value)
        except Exception as error:
            raise pickle.PicklingError(
                f"the result of rank {self.rank}, a {type(value).__name__}, cannot be pickled: {error}"
            ) from None


def _installed_modules() -> tuple[str, ...]:
    specs = {
        name: inspect.getattr_static(module, "__spec__", None) for name, module in sys.modules.copy().items()
    }
    return tuple(
        name
        for name, spec in specs.items()
        if spec and spec.name == name and "-packages/" in str(spec.origin)
    )


@functools.cache
def _yield_to_the_programs_own_world() -> None:
    """A fixture or function that calls init_process_group gets its wish, in place of our group."""

    def yielding(real: Any) -> Any:
        @functools.wraps(real)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            if current and current.owns_world():
                dist.destroy_process_group()
            real(*args, **kwargs)
            if current:
                current.made_a_group = True

        return init_process_group

    wrap_init_process_group(yielding)
