"""What must hold for any subject. A check that fails raises AssertionError, and misuse raises ValueError.

`drive` runs a loop, `capture` notes its steps, and `judge` compares them. `mesh`, `training`,
`checkpoints` and `damage` put those together, and `api` and `simulate` are the public ways in.
"""

from harness._util import frames

frames.mark(__file__, frames.Role.PROGRAM)
