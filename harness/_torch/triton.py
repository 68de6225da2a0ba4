"""The internals of Triton, which comes with torch and has its versions."""

from typing import Any

from harness._util.errors import InternalError


def _replace(owner: type, name: str, method: Any) -> None:
    if not hasattr(owner, name):
        raise InternalError(f"This Triton has no {owner.__name__}.{name}, so its kernels cannot be emulated.")
    setattr(owner, name, method)


def leave_arguments_in_place(interpreter: Any) -> None:
    """It would copy each to the host and back, which writes even those that the kernel only reads."""
    executor = interpreter.GridExecutor
    _replace(executor, "_init_args_hst", lambda self, args, kwargs: (list(args), kwargs))
    _replace(executor, "_restore_args_dev", lambda self, *arguments: None)


def skip_tuning(autotuner: Any) -> None:
    _replace(autotuner.Autotuner, "_bench", lambda self, *args, **kwargs: [0.0, 0.0, 0.0])
