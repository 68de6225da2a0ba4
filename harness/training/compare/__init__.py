"""Whether two runs differ by more than rounding, and why. It needs no torch.

`measure` and `factors` serve both kinds of comparison. `updates` follows two records that each go their own
way, so its allowance for `rounding` grows. `expected` holds ranks to values that restart at every step.
"""
