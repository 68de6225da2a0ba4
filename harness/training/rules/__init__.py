"""The audit's rules."""

RULES = {
    "live-parameters": "The optimizer holds the parameters that the model uses.",
    "trained-parameters": "Some optimizer holds each parameter that gets a gradient.",
    "equal-weights": "Replicas have equal weights.",
    "reduced-gradients": "Each gradient is reduced, so replicas have equal gradients.",
    "equal-state": "Replicas have equal optimizer state.",
    "equal-settings": "Ranks agree on the learning rate and the optimizer's other settings.",
    "equal-steps": "Ranks that train one model take the same number of steps.",
    "different-rows": "Data-parallel ranks read different rows.",
    "same-rows": "Tensor-parallel ranks read the same rows.",
    "sampler-split": "Distributed samplers split an epoch without overlap.",
    "sampler-reshuffle": "A sampler that shuffles has a new order for each epoch.",
}
