"""Device-level differential privacy: the Gaussian mechanism and its accountant.

Two data sets are neighbors if they differ in the samples of one device, and not in their number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from netsim.config import Scenario
from netsim.config.privacy import PrivacyConfig
from netsim.core.records import ClientUpdate, Mask
from netsim.core.state import Stateful
from netsim.core.vectors import Moments, Vector, compute_squared_norm, create_zeros, sample_normal
from netsim.errors import InputError
from netsim.link.grouped import list_receptions
from netsim.link.schemes import Uplink
from netsim.link.uplink import Plan, Request


@dataclass(frozen=True)
class GaussianMechanism:
    """Clips a payload of `value_count` values to `clip_norm`, and adds noise to each value."""

    clip_norm: float
    noise_std: float
    value_count: int

    @property
    def moments(self) -> Moments:
        """What every device reports: bounds that follow from the configuration alone."""
        std = math.sqrt(self.clip_norm**2 / self.value_count + self.noise_std**2)
        return Moments(0.0, std, std * math.sqrt(self.value_count))

    def apply(
        self, update: ClientUpdate, initial_state: Mapping[str, Vector], rng: np.random.Generator
    ) -> ClientUpdate:
        """Return an update in which only the noisy payload depends on the device's data."""
        norm = math.sqrt(sum(map(compute_squared_norm, update.vectors.values())))
        vectors, state = dict(update.vectors), dict(update.state)
        if not math.isfinite(norm):  # staying silent would reveal that training has diverged
            vectors, state = (
                {name: create_zeros(len(vector), vector) for name, vector in vectors.items()},
                {},
            )
        elif norm > self.clip_norm:
            scale = self.clip_norm / norm
            vectors = {name: vector * scale for name, vector in vectors.items()}
            # The device keeps only as much of its change of state as the server learns of.
            state = {k: scale * v + (1 - scale) * initial_state[k] for k, v in state.items()}
        for name, vector in vectors.items() if self.noise_std else ():
            vectors[name] = vector + self.noise_std * sample_normal(rng, len(vector), vector)
        buffers = create_zeros(len(update.buffers), update.buffers)
        return ClientUpdate(update.device, vectors, buffers, None, self.moments, state)


def create_mechanism(config: PrivacyConfig, value_count: int) -> GaussianMechanism | None:
    if config.clip_norm is None:
        return None
    noise_std = config.noise_multiplier * config.clip_norm
    return GaussianMechanism(config.clip_norm, noise_std, value_count)


class PrivacyAccountant(Stateful):
    """Composes each honest device's uploads in Gaussian differential privacy, where μ² adds up."""

    STATE_KEYS: ClassVar = {"mu_squared": "mu_squared"}

    def __init__(self, mechanism: GaussianMechanism, delta: float, honest_mask: Mask) -> None:
        self.mechanism, self.delta, self.honest_mask = mechanism, delta, honest_mask
        self.mu_squared = np.zeros(len(honest_mask))

    def add_upload(self, scheme: Uplink, cell_request: Request, cell_plan: Plan) -> None:
        """Account for each sum of a cell's upload that the server has received separately."""
        for request, plan in list_receptions(cell_request, cell_plan):
            honest_mask = self.honest_mask[request.devices] & (plan.weights > 0)
            noise_std = np.where(honest_mask, self.mechanism.noise_std, 0.0)
            with np.errstate(divide="ignore", invalid="ignore"):
                information = scheme.compute_information(request, plan, noise_std)[honest_mask]
            sensitivity = 2 * self.mechanism.clip_norm
            self.mu_squared[request.devices[honest_mask]] += sensitivity**2 * information

    @property
    def epsilon(self) -> float:
        """Of the device that has the largest μ."""
        return compute_epsilon(math.sqrt(self.mu_squared.max()), self.delta)


def compute_epsilon(mu: float, delta: float) -> float:
    """Return the least ε ≥ 0 with Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ) ≤ `delta`."""
    from scipy.optimize import brentq
    from scipy.special import erfcx, ndtr, ndtri

    def compute_excess(z: float) -> float:
        # At ε = μ²/2 + μz. The scaled erfc keeps e^ε from overflowing.
        return float(ndtr(-z) - math.exp(-z * z / 2) * erfcx((mu + z) / math.sqrt(2)) / 2) - delta

    if not math.isfinite(mu):
        return math.inf
    lower, upper = max(-mu / 2, -10.0), 1 - float(ndtri(delta))
    if mu == 0 or compute_excess(lower) <= 0:
        return 0.0
    return mu * (mu / 2 + float(brentq(compute_excess, lower, upper, xtol=1e-14)))


def validate_privacy(scenario: Scenario, scheme: Uplink, event_driven_mask: Mask) -> None:
    """Raise InputError for a configuration whose ε would be false or infinite."""
    if event_driven_mask.any():
        raise InputError(
            "privacy.clip_norm cannot protect event-driven devices.hardware: the time of a "
            "device's report would reveal its spike count. Use dense hardware."
        )
    if not (scenario.privacy.noise_multiplier or scheme.credits_channel_noise(scenario)):
        raise InputError(
            "privacy.noise_multiplier is 0, so ε would be infinite: only AirComp's analog sum, "
            "without uplink.shared_spectrum, earns credit for the channel's noise"
        )
