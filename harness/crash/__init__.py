"""`--crash-test`: the states in which a kill can leave a folder, and the restarts from them.

The job runs once, and is never really killed. `history` turns its log of files into changes, each with those
that must come before it. `states` lists the sets of changes that this order allows, and `folder` builds one
on the disk. `restarts` starts the job there, `judge` says whether that went well, and `report` words it.
The method is that of ALICE (Pillai et al., OSDI 2014), with a partial order in place of one thread's.
"""


class NoAnswer(Exception):
    """The crash test cannot tell, for this reason."""
