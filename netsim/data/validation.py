"""Validation of a scenario's keys against its loaded data set."""

import logging

from netsim.config import Scenario
from netsim.data.encoding import get_encoding
from netsim.data.samples import Dataset, get_image_shape, suggest_time_axis
from netsim.errors import InputError

logger = logging.getLogger(__name__)


def validate_dataset(scenario: Scenario, dataset: Dataset) -> None:
    """Raise InputError if a key of `scenario` conflicts with `dataset`."""
    config, model, spec = scenario.data, scenario.model, dataset.spec
    frame_count = dataset.train.values.shape[1]
    if spec.has_time_axis and model.spiking and frame_count != model.time_steps:
        raise InputError(
            f"model.time_steps is {model.time_steps}, but with data.time_axis a sample of shape "
            f"{dataset.train.values.shape[1:]} has {frame_count} frames. Set model.time_steps = "
            f"{frame_count}, or make time the first axis of a sample."
        )
    hint = "" if spec.has_time_axis else suggest_time_axis(spec.shape)
    is_poisson = model.spiking and get_encoding(model, spec).endswith("poisson")
    if is_poisson and not dataset.in_unit_range:
        raise InputError(
            f"model.encoding: {model.encoding} treats inputs as probabilities, but "
            f"{config.dataset} has values outside [0, 1]. Rescale them, or use direct.{hint}"
        )
    if hint and model.spiking and spec.shape[0] == model.time_steps:
        logger.warning("The whole sample is the input of every time step.%s", hint)
    if config.shift_pixels or config.flip:
        get_image_shape(spec.shape, "data.flip" if config.flip else "data.shift_pixels")
    if config.shift_pixels and config.shift_pixels >= min(spec.shape[1:]):
        raise InputError(
            f"data.shift_pixels is {config.shift_pixels}, but the image size is {spec.shape[1:]}"
        )
    for key, expected, actual in (
        ("input_shape", config.input_shape, spec.shape),
        ("classes", config.classes, spec.classes),
    ):
        if expected not in (None, actual):
            raise InputError(f"data.{key} is {expected}, but the data set has {actual}")
