"""The server optimizers, against values from Flower and against torch.optim."""

import numpy as np
import pytest
import torch

from netsim import InputError, load_scenario
from netsim.core.registry import Component

UPDATES = np.float32(
    [[0.1, -0.02, 0.003, 0], [0.05, 0.04, -0.001, 0], [-0.002, 0.5, 1e-4, 1e-5], [0, -0.3, 0.2, 0]]
)
# The parameters after UPDATES, from zero, at a rate of 0.5: Flower 1.42's FedAvgM with a momentum
# of 0.9, and its FedAdam and FedYogi with their defaults.
FLOWER_PARAMETERS = {
    "momentum": [0.2378, 0.34481, 0.1038985, 9.5e-06],
    "adam": [1.251357, 0.2500176, 0.421887, 0.0005313485],
    "yogi": [1.996516, 0.516377, 0.7215162, 0.0009490509],
}


def create_optimizer(name, **options):
    return Component("aggregation.server_optimizer", name, options)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", FLOWER_PARAMETERS)
def test_steps_match_flower_across_checkpoints(name, convert):
    state, total = create_optimizer(name).state_dict(), 0
    for update in UPDATES:
        optimizer = create_optimizer(name)
        optimizer.load_state_dict(state)
        total += optimizer.instance.compute_step(convert(update), 0.5)
        state = optimizer.state_dict()
    np.testing.assert_allclose(total, FLOWER_PARAMETERS[name], rtol=1e-5)


def test_adam_without_bias_correction_or_first_moment_matches_rmsprop():
    parameters = torch.zeros(4)
    reference = torch.optim.RMSprop([parameters], lr=0.5, alpha=0.99, eps=1e-3, maximize=True)
    optimizer, total = create_optimizer("adam", beta_1=0, bias_correction=False).instance, 0
    for update in UPDATES:
        parameters.grad = torch.from_numpy(update)
        reference.step()
        total += optimizer.compute_step(update, 0.5)
    np.testing.assert_allclose(total, parameters, rtol=1e-5)


def test_adaptive_optimizers_have_own_default_rate():
    def get_rate(**keys):
        return load_scenario({"aggregation": keys}).aggregation.server_learning_rate

    assert (get_rate(server_optimizer="momentum"), get_rate(server_optimizer="yogi")) == (1, 0.01)
    assert get_rate(server_optimizer="adam", server_learning_rate=1) == 1


@pytest.mark.parametrize("options", [{"beta_2": 1}, {"tau": 0}, {"beta": 0.5}])
def test_invalid_option_is_rejected(options):
    with pytest.raises(InputError, match=f"server_optimizer_options.*{min(options)}"):
        create_optimizer("adam", **options)
