# HSDP on eight ranks: each row of the grid is one replica of the model, split four ways.
# Try it with `mesh-harness plan examples/hsdp-2x4.yaml`.
parallelism_config:
  fsdp:
    device_mesh: [[0, 1, 2, 3], [4, 5, 6, 7]]
    activation_checkpointing: true
    reshard_after_forward: false
    state_dict_type: full
    load_monolith_rank0_only: true
