"""One-bit AirComp, against the closed form of its error rate."""

import numpy as np
import pytest
from scipy.stats import binom, norm

from netsim import InputError

ONE_BIT = {"uplink.scheme": "one-bit", "devices.count": 5, "model.options.hidden": [600]}


def run_round(create_simulation, transform, overrides):
    """Return the change of the parameters in a round in which `transform` makes each update."""
    transforms = [lambda update, rng: update.map_vectors(lambda vector: transform(vector, rng))]
    simulation = create_simulation(ONE_BIT | overrides | {"aggregation.transforms": transforms})
    before = simulation._parts.server.model.parameters
    result = simulation.step()
    return simulation._parts.server.model.parameters - before, result


@pytest.mark.parametrize("noise_std", [0.01, 0.5])
def test_vote_error_rate_matches_closed_form(create_simulation, noise_std):
    def draw_update(vector, rng):  # positive with probability 0.7, and of any magnitude
        return (0.7 - rng.random(len(vector))) * rng.lognormal(sigma=2)

    overrides = {"uplink.mse_target": noise_std**2, "data.partition": "unequal"}
    step, _ = run_round(create_simulation, draw_update, overrides)
    np.testing.assert_allclose(np.abs(step), 0.005, rtol=1e-4)
    correct = np.arange(6)
    expected = binom.pmf(correct, 5, 0.7) @ norm.cdf(-(2 * correct - 5) / 5 / noise_std)
    assert np.mean(step < 0) == pytest.approx(expected, abs=0.006)


def test_phase_errors_flip_votes(create_simulation):
    rates = [
        np.mean(run_round(create_simulation, lambda v, rng: np.ones_like(v), overrides)[0] < 0)
        for overrides in ({}, {"channel.phase_error_deg": 180})
    ]
    assert rates[0] == 0
    assert rates[1] > 0.4


def test_zero_update_votes_without_bias(create_simulation):
    step, _ = run_round(create_simulation, lambda vector, rng: 0 * vector, {})
    assert np.mean(step < 0) == pytest.approx(0.5, abs=0.01)


def test_scaffold_is_rejected(create_simulation):
    with pytest.raises(InputError, match="one-bit does not deliver it"):
        create_simulation(ONE_BIT | {"training.algorithm": "scaffold"})
