"""Degrees and grids as a plan, which needs no torch, and what a production job may do with one."""
