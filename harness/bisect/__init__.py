"""Search a package's commits or releases for the one where a probe changes its verdict.

`search` walks a `History` (`commits`, `releases`). At each revision `trial` runs the `probe`, with the files
of `inject/` recording what happens, and `judge` turns that record into a verdict.
"""
