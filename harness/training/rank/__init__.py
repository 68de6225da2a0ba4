"""What runs on a rank, beside the program."""

from harness._util import frames

frames.mark(__file__, frames.Role.OBSERVER)
