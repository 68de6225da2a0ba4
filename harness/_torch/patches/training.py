"""What the audit and the checks change."""

from harness._torch.patches.patch import Patch

_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"

MODULE_CALL = Patch("torch.nn:Module.__call__", "Global hooks see no keywords, and make torch.compile warn.")
BACKWARD = Patch("torch.autograd:_engine_run_backward", "Its graph tells which parameters get a gradient.")
ADD_PARAM_GROUP = Patch("torch.optim:Optimizer.add_param_group", "An optimizer counts before its first step.")
NEXT_INDEX = Patch(f"{_ITERATOR}._next_index", "Augmentation hides which samples a batch holds.")
NEXT_BATCH = Patch(f"{_ITERATOR}.__next__", "Indices are drawn ahead of their batch.")
RESET_LOADER = Patch(f"{_ITERATOR}._reset", "Persistent workers keep one iterator for all epochs.")
FETCHES = [
    Patch(f"torch.utils.data._utils.fetch:{name}.fetch", "Only a worker sees its RNG state.")
    for name in ("_MapDatasetFetcher", "_IterableDatasetFetcher")
]
SAMPLER = Patch("torch.utils.data:DistributedSampler.__iter__", "A loop may use it with no DataLoader.")
DDP_INIT = Patch("torch.nn.parallel:DistributedDataParallel.__init__", "To ask DDP what a hang waits for.")
EMPTY_LIKE = Patch("torch:empty_like", "The checks mark the memory that `to_empty` makes.")
ATTENTION = Patch("torch.nn.functional:scaled_dot_product_attention", "The checks switch its dropout off.")
DROPOUTS = [
    Patch(f"torch.nn.functional:{name}", "The checks switch dropout off.")
    for name in ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
]
