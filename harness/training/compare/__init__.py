"""Whether two runs differ by more than rounding, and why. It needs no torch.

`pair` compares tensors, and `factors` finds multiples, for `diff` and the checks alike. Only the allowance
is the caller's: `updates` follows two records that each go their own way, so its `rounding` grows.
"""
