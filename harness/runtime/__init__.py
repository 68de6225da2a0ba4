"""Starts ranks and sees them through: `api` is the way in, and `supervisor` gives the `outcome`."""

from harness._util import frames

frames.mark(__file__, frames.Role.RUNNER)
