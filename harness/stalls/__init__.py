"""Explains a hang in a job that we did not start: live with `attach`, or afterwards from its dumps.

Each source gives a `History` for each rank. `diagnosis` puts those before the watch's own judge and report.
Only `attach`, `board`, `journal` and `witness` need torch.
"""
