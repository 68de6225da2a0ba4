"""`exec`: any command, under its own launcher.

`keeper` starts the command, and leaves nothing of it behind. `inject/` has each of its Python processes call
`member` once it has imported torch. That dials the `hub`, which seats it in a `job` with a supervisor.
"""

FOLDER = "MESH_HARNESS_EXEC"  # the variable that names the hub's folder; `inject/` has its own copy
