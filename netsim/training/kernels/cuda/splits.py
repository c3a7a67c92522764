"""Where a worker's batches come from: samples in GPU memory, or the host's encoding."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from netsim.config.learning import DataConfig, ModelConfig
from netsim.data.augmentation import augment_images, draw_augmentation
from netsim.data.samples import Split
from netsim.training.kernels.cuda.encoding import FIELD_COUNT, encode_kernel
from netsim.training.kernels.cuda.launch import launch_kernel
from netsim.training.kernels.cuda.pcg64 import KEY_LENGTH, WordGenerator, reserve_words
from netsim.training.network import Network

_DRAWS_PER_WORD = 4
_BLOCK = 256


class Batch(NamedTuple):
    """A mini-batch before its augmentation and its spikes are drawn from `rng`."""

    indices: NDArray[np.int64]
    labels: NDArray[np.int64]
    rng: np.random.Generator


class ResidentSplit:
    """The samples of `split` on `device`, as stored. The default `augmentation` does nothing.

    The host makes the CPU path's draws in the same order, but sends only a descriptor: an int64
    vector with the key to the spikes' draws, followed by the fields of `encode_kernel`.
    """

    def __init__(
        self,
        split: Split,
        model: ModelConfig,
        augmentation: DataConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._values = torch.tensor(np.ascontiguousarray(split.values), device=device)
        self._full_scale, self._shape = float(split.full_scale), split.values.shape[1:]
        self._augmentation, self._dtype = augmentation, dtype
        self._time_steps = model.time_steps if model.spiking else 1
        self._is_signed = model.encoding.startswith("signed")
        self._is_poisson = model.spiking and model.encoding.endswith("poisson")
        self._generators: dict[int, WordGenerator] = {}

    def _count_words(self, batch_size: int) -> int:
        return triton.cdiv(batch_size * self._time_steps * math.prod(self._shape), _DRAWS_PER_WORD)

    def prepare_batches(self, batches: Sequence[Batch], member_count: int) -> list[Tensor]:
        """Return the arguments of `encode_batches`. Spare members repeat the first batch."""
        batch_size = len(batches[0].indices)
        descriptors = np.zeros((member_count, KEY_LENGTH + FIELD_COUNT * batch_size), np.int64)
        for descriptor, (indices, labels, rng) in zip(descriptors, batches, strict=False):
            drawn = draw_augmentation(batch_size, self._augmentation, rng)
            fields = descriptor[KEY_LENGTH:].reshape(FIELD_COUNT, batch_size)
            for field, values in zip(fields, (indices, *drawn, labels), strict=True):
                if values is not None:
                    field[:] = values
            if self._is_poisson:
                descriptor[:KEY_LENGTH] = reserve_words(rng, self._count_words(batch_size))
        descriptors[len(batches) :] = descriptors[0]
        return [torch.from_numpy(descriptors)]

    def encode_batches(self, descriptors: Tensor) -> tuple[Tensor, Tensor]:
        """Return inputs (members, batch, steps, *shape) and labels (members, batch).

        Images have their channels last in memory.
        """
        fields = descriptors[:, KEY_LENGTH:].unflatten(1, (FIELD_COUNT, -1))
        member_count, _, batch_size = fields.shape
        is_image, size = len(self._shape) == 3, math.prod(self._shape)
        channels, height, width = self._shape if is_image else (1, 1, size)
        draws = None
        if self._is_poisson:
            if batch_size not in self._generators:
                word_count = self._count_words(batch_size)
                self._generators[batch_size] = WordGenerator(word_count, descriptors.device)
            draws = self._generators[batch_size].generate_words(descriptors).view(torch.int16)
        layout = (height, width, channels) if is_image else self._shape
        shape = member_count, batch_size, self._time_steps, *layout
        inputs = descriptors.new_empty(shape, dtype=self._dtype)
        launch_kernel(
            encode_kernel,
            (batch_size * triton.cdiv(size, _BLOCK), member_count),
            *(self._values, fields, draws, inputs),
            *(fields.stride(0), 0 if draws is None else draws.stride(0), batch_size),
            *(self._augmentation.shift_pixels, self._full_scale),
            *(self._time_steps, channels, height, width, self._is_signed, _BLOCK),
        )
        return (inputs.movedim(-1, 3) if is_image else inputs), fields[:, -1]


class HostSplit:
    """A split that the CPU encodes, for one member: events, integers, or too many samples."""

    def __init__(self, split: Split, network: Network, augmentation: DataConfig) -> None:
        self._split, self._network, self._augmentation = split, network, augmentation

    def prepare_batches(self, batches: Sequence[Batch], member_count: int) -> list[Tensor]:
        ((indices, labels, rng),) = batches
        samples = augment_images(self._split.get_inputs(indices), self._augmentation, rng)
        inputs = self._network.encode_inputs(samples, self._network.config, rng)
        return [inputs[None], torch.from_numpy(labels)[None]]

    def encode_batches(self, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return inputs, labels
