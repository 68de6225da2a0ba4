"""Ranks that torchrun launched. `launcher` is the way in."""
