"""Imported by a fork server before the user's modules, so that they see emulated GPUs from the start."""

from harness.backends.emulated_findings import Teller
from harness.emulation import process

process.install()
process.configure(process.USUAL_COUNT, Teller(lambda finding: None, "off"))
