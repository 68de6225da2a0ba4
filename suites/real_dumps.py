"""`explain` on Flight Recorder dumps of real 16-GPU Megatron jobs, into which NVIDIA injected faults.

python suites/real_dumps.py CHECKOUT_OF_NVIDIA_RESILIENCY_EXT
"""

import json
import subprocess
import sys
from pathlib import Path

# From the fault_injection.log beside each set, at commit d8686d9c.
AT_FAULT = {
    "gpu_error_1st": [12, 14],
    "gpu_error_2nd": [9, 14],
    "lock_gil_1st": [9, 14],
    "lock_gil_2nd": [10, 15],
}


def main(checkout):
    wrong = 0
    for name, ranks in AT_FAULT.items():
        folder = Path(checkout, "tests/attribution/unit/fr_traces", name)
        done = subprocess.run(
            [sys.executable, "-m", "harness", "explain", "--json", folder], stdout=subprocess.PIPE
        )
        found = json.loads(done.stdout)
        is_right = (found["verdict"], found["awaited"]) == ("hang", ranks)
        print(
            f"{'right' if is_right else 'WRONG'}  {name}: {found['verdict']}, {found['awaited']} for {ranks}"
        )
        wrong += not is_right
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
