"""The parts of the patch. Each is a list of `edits` to Composer's attributes."""

from harness.composer.fixes import checkpoints, config, gradients, meshes, weights

PARTS = {
    "mesh": [*config.EDITS, meshes.PLANNED_MESH],
    "warm_up": meshes.WARM_UP,
    "gloo": [meshes.GLOO],
    "rank0_load": [weights.RANK0_LOAD],
    "equal_replicas": weights.EQUAL_REPLICAS,
    "root_gradients": [gradients.ROOT_GRADIENTS],
    "tp_optimizer": [gradients.TP_OPTIMIZER],
    "mixed_meshes": gradients.MIXED_MESHES,
    "sharded_save": checkpoints.SHARDED_SAVE,
    "new_folder": checkpoints.NEW_FOLDER,
    "load_errors": checkpoints.LOAD_ERRORS,
}
