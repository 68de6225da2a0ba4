import gc
import sys
import threading
import weakref

from harness._util.frames import caller_of_backward


def test_looking_for_backward_during_a_probe_keeps_none_of_the_programs_variables():
    """If each thread kept the other's frames, torch 2.7 would empty the DTensors in that cycle."""
    done = threading.Event()

    def probe(seen):
        done.wait()

    def program(seen):
        variable = threading.Event()
        sys.setprofile(lambda frame, event, argument: seen.append(frame))
        caller_of_backward()
        sys.setprofile(None)
        seen = None  # only the probe keeps the frames
        return weakref.ref(variable)

    gc.disable()
    try:
        (thread := threading.Thread(target=probe, args=(seen := [],))).start()
        reference = program(seen)
        del seen
        done.set()
        thread.join()
        assert reference() is None
    finally:
        gc.enable()
