"""What must hold for any subject. A check that fails raises AssertionError, and misuse raises ValueError.

`drive` runs a `subject`'s loop, `capture` notes its steps, and `judge` compares them. `training`,
`checkpoints` and `damage` put those together, and `api` is the public way in, for a user's `own` code.
"""

from harness._util import frames

frames.mark(__file__, frames.Role.PROGRAM)
