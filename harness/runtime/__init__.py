"""Starts ranks and sees them through: `api` is the way in, and `supervisor` gives the `outcome`."""
