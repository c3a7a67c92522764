"""The GPU's inputs against NumPy's generator and the CPU's encoding."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from netsim.config.learning import DataConfig, ModelConfig
from netsim.data.augmentation import augment_images
from netsim.data.encoding import encode_inputs
from netsim.data.samples import Split
from netsim.training.kernels.cuda.pcg64 import WordGenerator, reserve_words
from netsim.training.kernels.cuda.splits import Batch, ResidentSplit


@settings(max_examples=12)
@given(st.integers(0, 2**64), st.integers(1, 2000), st.integers(0, 1))
def test_words_and_later_draws_match_numpy(device, seed, word_count, half_word_count):
    actual_rng, expected_rng = np.random.default_rng(seed), np.random.default_rng(seed)
    for rng in (actual_rng, expected_rng):
        rng.integers(10, size=half_word_count)  # leaves half of a word buffered
    key = torch.tensor(reserve_words(actual_rng, word_count), device=device)
    words = WordGenerator(word_count, device).generate_words(key[None])[0, :word_count]
    expected = expected_rng.bit_generator.random_raw(word_count)
    np.testing.assert_array_equal(words.cpu().numpy().view(np.uint64), expected)
    assert actual_rng.permutation(50).tolist() == expected_rng.permutation(50).tolist()


@pytest.mark.parametrize(
    ("shape", "full_scale", "model_keys", "data_keys"),
    [
        ((3, 9, 11), 255, {}, {"shift_pixels": 2, "flip": True}),
        ((1, 4, 5), 16, {"encoding": "signed-poisson"}, {"flip": True}),
        ((2, 5, 4), 255, {"encoding": "signed-direct"}, {"shift_pixels": 3}),
        ((7,), 1, {}, {}),
        ((3, 5), 1, {"encoding": "signed-poisson"}, {}),
        ((2, 2, 3, 2), 1, {"spiking": False}, {}),
    ],
)
def test_batches_match_cpu_encoding(device, shape, full_scale, model_keys, data_keys):
    rng = np.random.default_rng(0)
    values = rng.integers(full_scale + 1, size=(9, *shape), dtype=np.uint8)
    if full_scale == 1:
        values = np.clip(rng.uniform(-0.2, 1.2, values.shape), 0, 1).astype(np.float32)
    split = Split(values, rng.integers(10, size=9), full_scale)
    model, data = ModelConfig(time_steps=3, **model_keys), DataConfig(**data_keys)
    resident = ResidentSplit(split, model, data, device, torch.float32)
    batches = rng.integers(9, size=(2, 5))

    rng = np.random.default_rng(1)
    members = [Batch(indices, split.labels[indices], rng) for indices in batches]
    (descriptors,) = resident.prepare_batches(members, 2)
    inputs, labels = resident.encode_batches(descriptors.to(device))

    rng = np.random.default_rng(1)
    for actual, indices in zip(inputs.cpu().numpy(), batches, strict=True):
        samples = augment_images(split.get_inputs(indices), data, rng)
        if len(shape) == 3:
            expected = np.moveaxis(encode_inputs(np.moveaxis(samples, 1, -1), model, rng), -1, 2)
        else:
            expected = encode_inputs(samples, model, rng)
        assert expected.any()
        np.testing.assert_array_equal(actual, expected)
    assert labels.tolist() == split.labels[batches].tolist()
