"""The learning-rate schedule."""

import math

from netsim.config.learning import TrainingConfig


def compute_learning_rate(config: TrainingConfig, round_number: int) -> float:
    """Return the learning rate of `round_number`. It is independent of the run's round count."""
    progress = min(1.0, max(0, round_number - 1) / (config.schedule_rounds - 1))
    final_fraction = config.final_rate_fraction
    decay_factor = {
        "constant": 1.0,
        "cosine": final_fraction + (1 - final_fraction) * (1 + math.cos(math.pi * progress)) / 2,
        "linear": 1 - (1 - final_fraction) * progress,
        "exponential": final_fraction**progress,
    }[config.schedule]
    warmup_factor = min(1.0, max(1, round_number) / (config.warmup_rounds + 1))
    return config.learning_rate * decay_factor * warmup_factor
