"""What `mesh-harness check` does: try a config on real ranks, stage by stage.

`scaling` fits the config to this machine, `stages` runs it, and `report` words the verdicts.
`mesh` and `simulate` are the stages that train nothing. `scaling` and `report` need no torch.
"""
