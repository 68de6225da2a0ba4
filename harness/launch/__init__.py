"""Starts ranks and sees them through.

The caller's side imports no torch: `api` is the way in, `servers` keeps the fork servers, `fleet`
holds one run's processes, `referee` follows their messages and `blame` picks the error.
The far side is `server`, `child`, `rank` and `agent`. `torchrun` does without the fork server.
"""
