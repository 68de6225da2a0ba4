"""Every wait of the harness, in seconds, with its reason. A slow machine raises them all with one scale.

How often something is polled does not depend on the machine, and is not scaled.
"""

import math
import os

SCALE_VARIABLE = "MESH_HARNESS_TIME_SCALE"


def _read_scale() -> float:
    text = os.environ.get(SCALE_VARIABLE, "").strip() or "1"
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not 1 <= scale <= 1000:  # shorter waits would take a slow rank for a stuck one
        raise ValueError(f"{SCALE_VARIABLE} must be a number from 1 to 1000, not {text!r}")
    return scale


SCALE = _read_scale()

# Starting and ending ranks
SERVER_START = 600 * SCALE  # a cold import of a large library from a network disk
CUDA_START = 180 * SCALE  # a driver that is not kept loaded starts every card
STORE_TIMEOUT = 1800 * SCALE  # torch's own default for a group
POLL = 0.03  # between two looks at anything that gives no signal
QUICK_POLL = 0.003  # the same, where every test pays for the delay
FLUSH_EVERY = 0.05  # a rank sends its records once it has made no call for so long
OLDEST_RECORD = 0.4  # or else by this age: one thread may be stuck while another goes on making calls
LET_OTHERS_FAIL = 0.3 * SCALE  # after a failure; then finished ranks are ended, to free those that wait
LET_MEMBERS_ARRIVE = 0.5 * SCALE  # at a mismatch, so that the report has every side
GIVE_UP = 0.9 * SCALE  # after a failure, on ranks that are still cleaning up
LAST_ANSWER = 0.5 * SCALE  # for a rank's state, once the verdict stands
DEATH_IS_HEARD_LATE = 0.1 * SCALE  # its peers can report the broken connection sooner
EXIT = 20 * SCALE  # a killed process can take this long to give a GPU back
STACK_DUMP = 0.2 * SCALE  # from a signal until faulthandler has written

# Ranks that torchrun launched
COME_BACK = 3 * SCALE  # after the outcome is known and the connections are broken
LAST_REPORT = 20 * SCALE  # for the rank that speaks for all, before the others exit
LINGER = 0.5 * SCALE  # before an exit, so that others can read what this rank has left in the store
HEARTBEAT = 0.25  # a rank writes at least this often
LOST_AFTER = 3 * SCALE  # without a heartbeat, once something has gone wrong
STORE_ANSWER = 20 * SCALE  # for a store that may be on another node, and busy
PAST_DEADLINE = 12 * SCALE  # by then rank 0 must have given the outcome
THREAD_WAKES = 0.01 * SCALE  # from being handed a job

# A command under exec
LAUNCHER_REACTS = 2 * SCALE  # to a rank's exit; DeepSpeed's looks once a second
LAUNCHER_CLEANS_UP = 10 * SCALE  # after a rank has failed; Lightning's looks every five seconds

# A crash test
RESTART_TAKES_TIMES = 5 * SCALE  # as long as the straight run, with the next, before it counts as hung
RESTART_TAKES_MORE = 20 * SCALE
PROGRESS_EVERY = 5.0  # between two lines that say how far it is

# Watching for hangs
ASK_EVERY = 0.15 * SCALE  # while a call stays open; each answer costs a rank some milliseconds
LOOK_AT_LEAST_EVERY = 1 * SCALE  # a wait on a device or the store leaves no call open
ANSWER = 1 * SCALE  # after which a rank is judged as silent
SUSPECT_AFTER = 10 * SCALE  # a wait that proves nothing is announced after so long
STEADY = 0.15 * SCALE  # how long stuck ranks must stay exactly as they are
STEADY_IF_SOME_CALL_NEEDS_FEW = 0.45 * SCALE  # it may yet finish without its missing members
STEADY_IF_UNSEEN = 0.6 * SCALE  # NCCL tells of a call's end late, and a key may be on its way
STEADY_IF_SOME_RANK_RUNS = 1.5 * SCALE  # it may be about to join them, or to fail with the real cause
SHORT_TIMEOUT = 30.0  # a program that sets less means to see it expire; the program's, so not scaled
HOLD_MISMATCH = 3 * SCALE  # the run is stopped well within this, unless two digests merely collided
UNTIL_PEERS_ARE_FREED = 1 * SCALE  # before a call that does not fit is refused
SCHEDULE_DELAYS = 0.0, 0.0, 0.0, 0.05, 0.1, 0.3  # not scaled, so that a seed replays anywhere

# A real job, under attach
ATTACH_TICK = 0.25  # between two looks at a rank's progress, each of which takes the GIL
ATTACH_ASKS_A_SECOND = 1000  # how often all ranks together ask the store for news, at the most
ATTACH_ANSWER = 2 * SCALE  # an inquiry ends once no answer has come for so long
ATTACH_LAST_WORDS = 12 * SCALE  # a rank that lost its peer stays so long, for two rounds and a report
ATTACH_GLANCE = 0.3 * SCALE  # long enough to see whether torch's own threads are at work

# Dumps, in seconds of CPU
READ_A_DUMP = 1 * SCALE  # one of 2,000 calls takes a hundredth
READ_A_BYTE = 5e-7 * SCALE  # more, which is 30 times what a real one takes

# The emulated GPU
KERNEL_WAITS = 0.3  # for a collective's result; then the host runs on, as a GPU's does, at twice the cost
SPIN_AFTER = 0.1  # a first use that waits longer burns CPU time, as NCCL's does
ALLOCATOR_PAUSE = 2 * SCALE  # at the most, in case the watch itself needs the thread that it pauses
STREAM_IDLE = 5.0  # until a stream's thread ends
STREAM_EXIT = 2 * SCALE  # at exit, queued work that takes longer is taken to be stuck
LATE_RECEIVE = 20 * SCALE  # at exit, for small sends that NCCL would have left in the peer's buffer

# Training

# Bisect
PYTHON_START = 60 * SCALE  # of an interpreter that only lists what it has installed
PROBE = 600.0  # the default deadline of one revision; the journal holds it, so it is not scaled
