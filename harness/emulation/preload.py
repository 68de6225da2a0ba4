"""Imported by a fork server before the user's modules, so that they see emulated GPUs from the start."""

from harness.emulation import process
from harness.emulation.findings import Teller

process.install()
process.configure(process.USUAL_COUNT, Teller(lambda finding: None, "off"))
