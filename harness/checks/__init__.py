"""What must hold for any subject. A check that fails raises AssertionError, and misuse raises ValueError.

`record` runs on the ranks and notes what they hold as `pieces`. `compare` judges those notes against
each other and against `one_process`. `mesh`, `training`, `checkpoints` and `damage` start the ranks,
and `api` and `simulate` are the public ways in.
"""
