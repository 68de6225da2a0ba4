"""`python -m harness` is the `mesh-harness` command."""

from harness.cli import main

main(prog_name="mesh-harness")
