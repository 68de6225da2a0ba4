"""Implementations under test: the `protocol`, a plain-torch `reference`, and a user's `own` code."""

from harness._util import frames

frames.mark(__file__, frames.Role.PROGRAM)
