"""Ranks that are forked on this machine. `launcher` is the way in, and `rank_main` the far side."""
