"""Carries functions, values and exceptions between processes."""

import contextlib
import io
import marshal
import pickle
import re
import runpy
import sys
import traceback
from importlib import import_module
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from tblib import Traceback, pickling_support

from harness import emulation
from harness._torch.knock_on import is_knock_on
from harness._torch.without_import import on_host, untyped
from harness._util import clock
from harness._util.frames import Role, mark, roles_of
from harness.runtime.messages import EarlyEnd, Failed

mark(__file__, Role.OBSERVER)

_EARLY_ENDS = {"Skipped": EarlyEnd.SKIPPED, "SkipTest": EarlyEnd.SKIPPED, "XFailed": EarlyEnd.XFAILED}
_MOST_FRAMES = 100  # of a RecursionError's thousand
_NO_GPU = re.compile(
    r"not compiled with CUDA|no NVIDIA driver|No CUDA GPUs|CUDA driver version|NCCL built in"
    r"|supported with GPUs|attribute '_cuda_|non-CPU accelerator|accelerator device|No available accelerator"
    r"|DeviceGPU cannot be created|cuda.is_available\(\) is False|not linked with support for cuda"
    r"|dummy base class"
)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle may drop the file name, and reports need it
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            # cloudpickle knows only plain modules, and torch.ops and torch.backends.cudnn are not.
            if type(value) is not ModuleType and sys.modules.get(value.__name__) is value:
                return import_module, (value.__name__,)
        elif _is_on_emulated_gpu(value):  # which the other side may lack
            return on_host(value).__reduce__()
        elif isinstance(value, FunctionType | type):
            self.modules.add(value.__module__)
            # pytest's outcomes claim to be builtins, so they would come back as look-alike classes.
            name = value.__name__
            if getattr(sys.modules.get("_pytest.outcomes"), name, None) is value:
                return _pytest_outcome, (name,)
        return super().reducer_override(value)


def _is_on_emulated_gpu(value: Any) -> bool:
    is_storage = type(value).__name__ in ("TypedStorage", "UntypedStorage")
    return is_storage and emulation.is_installed() and "cuda" in str(untyped(value).device)


def _pytest_outcome(name: str) -> Any:
    from _pytest import outcomes

    return getattr(outcomes, name)


def dumps(value: object) -> bytes:
    return _dumps(value)[0]


def dumps_body(body: object) -> tuple[bytes, set[str]]:
    """A function with its arguments bound, and the names of the modules that its pickle mentions."""
    try:
        return _dumps(body)
    except Exception as error:
        culprit = _unpicklable(getattr(body, "given", getattr(body, "args", ())))
        raise TypeError(f"{culprit} cannot be pickled to send to the ranks: {error}") from error


def _unpicklable(args: tuple[object, ...]) -> str:
    for position, argument in enumerate(args, 1):
        try:
            dumps(argument)
        except Exception:
            return f"argument {position}, a {type(argument).__name__},"
    return "the function, or something that it refers to,"


def _dumps(value: object) -> tuple[bytes, set[str]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    return file.getvalue(), pickler.modules


def summarise(error: BaseException) -> str:
    lines = [
        line for line in "".join(traceback.format_exception_only(error)).splitlines() if line[:1].strip()
    ]
    return lines[0][:300]


def wants_gpu(error: BaseException) -> bool:
    return bool(_NO_GPU.search("".join(traceback.format_exception_only(error))))


def failure_of(error: BaseException) -> Failed:
    """A rank's exception, as a message."""
    now = clock.now()
    frames = error.__traceback__
    while frames and frames.tb_next and _is_runner(frames.tb_frame):
        frames = frames.tb_next
    BaseException.with_traceback(error, frames)  # assignment would fail on a frozen dataclass
    kinds = {kind.__name__ for kind in type(error).__mro__}
    early_end = next((_EARLY_ENDS[kind] for kind in kinds & _EARLY_ENDS.keys()), None)
    if type(error).__name__ == "Exit" and getattr(error, "returncode", None) == 0:
        early_end = EarlyEnd.EXITED
    text = "".join(traceback.format_exception(error))
    return Failed(
        now, summarise(error), text, _pickled(error), early_end, is_knock_on(error), wants_gpu(error)
    )


def _is_runner(frame: FrameType) -> bool:
    return Role.RUNNER in roles_of(frame.f_code.co_filename) or frame.f_globals is vars(runpy)


def _pickled(error: BaseException) -> bytes | None:
    """The fullest form that comes back with the same words."""
    with contextlib.suppress(Exception):
        plain = dumps(error)  # before tblib changes how its class is pickled
        if _words(pickle.loads(plain)) == _words(error) and not (error.__cause__ or error.__context__):
            return dumps(_StandIn(error, plain))
    with contextlib.suppress(Exception):
        pickling_support.install(error)
        if _words(pickle.loads(whole := dumps(error))) == _words(error):
            return whole
    with contextlib.suppress(Exception):  # it holds something unpicklable: keep its type and its words
        if str(pickle.loads(bare := dumps(_StandIn(error, None)))):
            return bare
    return None


def _words(error: BaseException) -> str:
    return re.sub(r"0x[0-9a-f]+", "", str(error))


class _StandIn:
    def __init__(self, error: BaseException, plain: bytes | None) -> None:
        frames = error.__traceback__
        for _ in range(sum(1 for _ in traceback.walk_tb(frames)) - _MOST_FRAMES):
            frames = frames and frames.tb_next
        self._parts = plain, type(error), str(error), Traceback(frames).as_dict()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, self._parts


def _rebuild(
    plain: bytes | None, kind: type[BaseException], message: str, frames: dict[str, Any]
) -> BaseException:
    error: BaseException = pickle.loads(plain) if plain else kind.__new__(kind)
    if not plain:
        object.__setattr__(error, "args", (message,))
    return error.with_traceback(Traceback.from_dict(frames).as_traceback())
