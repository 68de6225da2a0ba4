"""The internals of Triton, which comes with torch and has its versions."""

from typing import Any


def leave_arguments_in_place(interpreter: Any) -> None:
    """It would copy each to the host and back, which writes even those that the kernel only reads."""
    executor = interpreter.GridExecutor
    executor._init_args_hst = lambda self, args, kwargs: (list(args), kwargs)
    executor._restore_args_dev = lambda self, *arguments: None


def skip_tuning(autotuner: Any) -> None:
    autotuner.Autotuner._bench = lambda self, *args, **kwargs: [0.0, 0.0, 0.0]
