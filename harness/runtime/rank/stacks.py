"""Has a rank write its stack when the supervisor signals for it."""

import contextlib
import faulthandler
import signal

from harness.runtime.messages import STACK_SIGNAL


def write_on_request(file: int) -> None:
    # Lightning saves and restores every signal through Python, which knows nothing of faulthandler's handler.
    # It then restores this one, where the default would kill the rank and leave no stack.
    faulthandler.unregister(STACK_SIGNAL)
    with contextlib.suppress(ValueError):  # not the main thread
        signal.signal(STACK_SIGNAL, lambda *_: faulthandler.dump_traceback(file))
    faulthandler.register(STACK_SIGNAL, file)
