"""The audit's rules. To add one, write a `RankRule` or a `TeamRule`, and list it here.

In each list causes come before their effects, as only the first fault is reported.
"""

from harness.training.rules import loaders, memory, replicas, samples, updates
from harness.training.rules.rule import RankRule, TeamRule

RANK_RULES: list[type[RankRule]] = [
    updates.LiveParameters,
    updates.TrainedParameters,
    updates.ClearedGradients,
    updates.FiniteWeights,
    loaders.SamplerReshuffle,
    loaders.WorkerSplit,
    loaders.WorkerRng,
    memory.SteadyMemory,
]
TEAM_RULES: list[type[TeamRule]] = [
    replicas.EqualSteps,
    replicas.EqualWeights,
    replicas.EqualSettings,
    samples.SameSamples,
    replicas.ReducedGradients,
    replicas.EqualState,
    samples.SamplerSplit,
    samples.DifferentSamples,
    updates.ChangingWeights,
]
RULES = {rule.name: rule.holds for rule in (*RANK_RULES, *TEAM_RULES)}
