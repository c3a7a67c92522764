"""Rebuilding a finished run's network, for use outside the simulation."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from netsim.config import load_scenario
from netsim.core.rng import create_rng
from netsim.data.datasets import get_dataset_spec
from netsim.errors import InputError
from netsim.training.network import Network
from netsim.training.saved_weights import load_model


class TrainedNetwork(nn.Module):
    """A run's model with its input encoding and time loop. `model` is the model itself."""

    def __init__(self, network: Network, seed: int) -> None:
        super().__init__()
        self.model, self._network = network.model, network
        self.rng = create_rng(seed, "inference")

    def forward(self, inputs: ArrayLike) -> Tensor:
        """Return logits (batch, classes) for samples (batch, [time steps,] *shape)."""
        spec, config = self._network.dataset_spec, self._network.config
        values = torch.as_tensor(inputs).numpy(force=True)
        shape = (*[config.time_steps] * spec.has_time_axis, *spec.shape)
        if values.shape[1:] != shape:
            raise InputError(f"inputs have the shape {values.shape}; expected (batch, *{shape})")
        is_poisson = config.spiking and config.encoding.endswith("poisson")
        if is_poisson and spec.input_kind == "real" and not 0 <= values.min() <= values.max() <= 1:
            raise InputError(
                f"inputs range from {values.min():g} to {values.max():g}; "
                f"model.encoding = {config.encoding!r} expects values in [0, 1]"
            )
        values = values.astype(np.int64 if spec.input_kind == "integer" else np.float32)
        steps = self._network.encode_inputs(values, config, self.rng)
        return self._network.compute_logits(steps.to(next(self.parameters()).device))


def load_network(
    path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
) -> TrainedNetwork:
    """Rebuild the trained network of a finished run.

    Parameters
    ----------
    path : str or path
        The run's directory. A plug-in model that its `scenario.toml` names is imported.
    overrides : mapping, optional
        Values by dotted key, such as another `model.time_steps`, or the object that the run
        received as `model.name`.

    Returns
    -------
    torch.nn.Module
        On the CPU, in evaluation mode. It maps a batch of samples, with pixels scaled to [0, 1],
        to logits (batch, classes). Its attribute `model` is the model without encoding and time
        loop, and `rng` is the NumPy generator of the input spikes.
    """
    directory = Path(path).expanduser()
    if not (weights_path := directory / "model.pt").is_file():
        raise InputError(
            f"{weights_path} does not exist. Only a finished run with training has it."
        )
    scenario = load_scenario(directory / "scenario.toml", overrides)
    spec = get_dataset_spec(scenario.data, scenario.seed, scenario.model.time_steps)
    network = Network(scenario.model, spec, scenario.seed, lambda *_: None)
    load_model(network.model, str(weights_path), "the run's model")
    return TrainedNetwork(network, scenario.seed).eval()
