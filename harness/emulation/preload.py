"""Imported by a fork server before the user's modules, so that they see emulated GPUs from the start."""

from harness.emulation import disregard_visible_devices, process
from harness.emulation.findings import Reporter

disregard_visible_devices()
process.install()
process.configure(process.USUAL_COUNT, Reporter(lambda finding: None, "off"))
