"""What `mesh-harness check` does: try a config on real ranks, stage by stage.

`scaling` fits the config to this machine, `stages` runs it, and `report` words the verdicts.
Only `stages` imports torch.
"""
