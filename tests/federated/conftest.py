import pytest

import netsim

TINY_SCENARIO = {
    "rounds": 3,
    "devices.count": 4,
    "uplink.scheme": "ideal",
    "uplink.beamformer": "matched-filter",
    "model.name": "mlp",
    "model.options.hidden": [],
    "model.spiking": False,
    "training.kernels": "plain",
    "training.local_steps": 2,
    "training.batch_size": 8,
    "evaluation.max_samples": 50,
}


@pytest.fixture
def create_simulation():
    """Return a factory of simulations that train a linear model on the digits."""

    def create(overrides=None, out=None, **options):
        return netsim.Simulation(TINY_SCENARIO, out, overrides, **options)

    return create


@pytest.fixture
def run_tiny(create_simulation):
    """Return a function that runs such a simulation to its end, and returns it."""

    def run(overrides=None, out=None, **options):
        with create_simulation(overrides, out, **options) as simulation:
            while not simulation.finished:
                simulation.step()
        return simulation

    return run
