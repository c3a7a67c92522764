"""Encoding of inputs as spikes or currents over the time steps."""

import math

import numpy as np
from numpy.typing import NDArray

from netsim.config.learning import ModelConfig
from netsim.data.samples import DatasetSpec


def get_encoding(config: ModelConfig, spec: DatasetSpec | None) -> str:
    """Return `config.encoding`, or "events" for event counts, which enter the model unchanged."""
    return "events" if spec and spec.input_kind == "count" else config.encoding


def encode_inputs(
    inputs: NDArray,
    config: ModelConfig,
    rng: np.random.Generator,
    spec: DatasetSpec | None = None,
) -> NDArray:
    """Convert a batch to the network's input at each time step.

    Parameters
    ----------
    inputs : ndarray, shape (batch, *shape)
        Or (batch, time_steps, *shape) if `spec.has_time_axis`.
    config : ModelConfig
        Gives the encoding and the number of time steps.
    rng : Generator
        Draws the Poisson spikes.
    spec : DatasetSpec, optional
        Default: real inputs without a time axis.

    Returns
    -------
    ndarray, shape (batch, steps, *shape)
        int8 for Poisson spikes, int64 for unencoded integers, and otherwise float32. The ANN
        baseline has one step, which holds the expected mean over the time steps.
    """
    values = inputs if spec and spec.has_time_axis else inputs[:, None]
    encoding = get_encoding(config, spec)
    if encoding.startswith("signed"):
        values = 2 * values.astype(np.float32, copy=False) - 1
    if not config.spiking:
        return values if values.shape[1] == 1 else values.mean(axis=1, keepdims=True)
    if not encoding.endswith("poisson"):
        return values.repeat(config.time_steps, axis=1) if values.shape[1] == 1 else values
    # 16 random bits per draw: four times cheaper than floats, and exact at rates 0 and 1.
    shape = (len(values), config.time_steps, *values.shape[2:])
    draw_count = math.prod(shape)
    words = rng.bit_generator.random_raw(-(-draw_count // 4))
    draws = words.view(np.uint16)[:draw_count].reshape(shape)
    levels = np.rint(np.abs(values) * 65536)
    spikes = (draws <= np.maximum(levels - 1, 0).astype(np.uint16)).view(np.int8)
    spikes *= (np.sign(values) * (levels > 0)).astype(np.int8)
    return spikes


def create_example_inputs(
    spec: DatasetSpec, batch_size: int, time_steps: int, rng: np.random.Generator
) -> NDArray:
    """Return random inputs with the layout and dtype of a batch of the data set, for probing."""
    shape = (batch_size, *[time_steps] * spec.has_time_axis, *spec.shape)
    if spec.input_kind == "real":
        return rng.uniform(0.1, 0.9, shape).astype(np.float32)
    return rng.integers(2, size=shape).astype(np.float32 if spec.has_time_axis else np.int64)
