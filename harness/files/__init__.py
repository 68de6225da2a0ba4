"""Each rank's calls on files, their order across ranks, and the races among them.

`native/` logs the calls, and `rank` adds what orders them. The rest reads that log, and needs no torch.
"""
