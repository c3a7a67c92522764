"""The forms of users' samples, labels, splits and natural partitions."""

import enum
import io
from collections import namedtuple

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler, default_collate

from netsim import InputError, load_scenario
from netsim.data.datasets import load_dataset
from netsim.data.partitions import assign_samples
from netsim.training import build_learner

INPUTS = (np.arange(36, dtype=np.float32).reshape(12, 3) + 1) / 64
LABELS = np.arange(12) % 3
PAIRS = list(zip(INPUTS, LABELS, strict=True))
Record = namedtuple("Record", "label image")
Color = enum.Enum("Color", {"BLUE": "b", "GREEN": "g", "RED": "r"})


def create_config(**keys):
    return load_scenario(None, {"data": keys}).data


def load_data(**keys):
    return load_dataset(create_config(**keys), 1)


def load_result(result, **keys):
    return load_data(dataset=lambda: result, **keys)


def get_all_inputs(split):
    return split.get_inputs(np.arange(len(split)))


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_images(directory, images_by_path):
    for name, pixels in images_by_path.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(encode_png(pixels))


SOURCES = {
    "arrays": (INPUTS, LABELS),
    "lists": (INPUTS.tolist(), LABELS.tolist()),
    "tensors": (torch.tensor(INPUTS, requires_grad=True).bfloat16(), torch.tensor(LABELS)[:, None]),
    "sparse": (scipy.sparse.csr_array(INPUTS), LABELS),
    "pandas pair": (pd.DataFrame(INPUTS), pd.Series(["a", "b", "c"] * 4)),
    "dataframe": pd.DataFrame(INPUTS).assign(Target=LABELS),
    "dict of columns": {"x": INPUTS, "y": LABELS},
    "dict samples": [{"id": 7, "image": x, "label": y} for x, y in PAIRS],
    "named tuples": [Record(y, x) for x, y in PAIRS],
    "triples": [(x, y, "name.png") for x, y in PAIRS],
    "list samples": [[x.tolist(), int(y)] for x, y in PAIRS],
    "one-hot": [(x, np.eye(3)[y]) for x, y in PAIRS],
    "one-hot arrays": (INPUTS, np.eye(3)[LABELS]),
    "bytes": [(x, b"abc"[y : y + 1]) for x, y in PAIRS],
    "enum": [(x, list(Color)[y]) for x, y in PAIRS],
    "loader": DataLoader(PAIRS, batch_size=5, shuffle=True, drop_last=True),
    "weighted loader": DataLoader(PAIRS, 5, sampler=WeightedRandomSampler([1] * 12, 4)),
    "subset loader": DataLoader(PAIRS + PAIRS, 5, sampler=range(12)),
    "collating loader": DataLoader(
        [(x / 2, y) for x, y in PAIRS],
        batch_size=5,
        collate_fn=lambda batch: default_collate([(2 * x, y) for x, y in batch]),
    ),
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_source_forms_give_the_same_samples(source):
    dataset = load_result((source, source))
    for split in (dataset.train, dataset.test):
        np.testing.assert_array_equal(get_all_inputs(split), INPUTS)
        np.testing.assert_array_equal(split.labels, LABELS)
    assert dataset.spec.device_sample_counts is None


@pytest.mark.parametrize(
    "result",
    [
        (PAIRS, PAIRS[:2], PAIRS[:3]),
        {"validation": PAIRS[:2], "test": PAIRS[:3], "train": PAIRS},
        {"train": PAIRS, "val": PAIRS[:3]},
        (PAIRS, [PAIRS[:1], PAIRS[1:3]]),
    ],
)
def test_split_forms_select_the_test_split(result):
    dataset = load_result(result)
    assert (len(dataset.train), len(dataset.test)) == (12, 3)


def test_labels_are_indexed_jointly_across_splits():
    dataset = load_result(((INPUTS[:3], ["dog", "ant", "cat"]), (INPUTS[:1], ["dog"])))
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([2, 0, 1], [2])
    signed = load_result([(INPUTS[:3], [1, -1, 1])] * 2)
    assert signed.train.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("result", "keys", "message"),
    [
        (PAIRS, {}, "data.test_fraction"),
        ((INPUTS, LABELS), {}, "data.test_fraction"),
        ({"train": PAIRS}, {}, "data.test_fraction"),
        ((PAIRS, PAIRS), {"test_fraction": 0.5}, "has its own test split"),
        (PAIRS, {"test_fraction": 0.01}, "of 12 samples is 0"),
        ((PAIRS, []), {}, "test set is empty"),
        ([(INPUTS, LABELS[:5])] * 2, {}, "differ in length"),
        ([[(INPUTS[0], [0.2, 0.8])]] * 2, {}, "one-hot"),
        ([[(INPUTS[0], [1, 1, 0])]] * 2, {}, "one-hot"),
        ([[("photo.png", 1)]] * 2, {}, "an input must be"),
        (([(INPUTS[0], "a"), (INPUTS[1], "b")], [(INPUTS[0], "c")]), {}, "test class 'c'"),
        ([[{"image": INPUTS[0], "digit": 1}]] * 2, {}, "data.label_column .*image, digit"),
        ([[{"a": INPUTS[0], "b": 1, "label": 1}]] * 2, {}, "data.input_column"),
        ([SOURCES["dict samples"]] * 2, {"device_column": "writer"}, "data.device_column"),
    ],
)
def test_invalid_result_names_the_cause(result, keys, message):
    with pytest.raises(InputError, match=message):
        load_result(result, **keys)


def test_integers_stay_exact_and_binary_bytes_are_not_rescaled():
    tokens = np.array([[2**24 + 1, 0], [3, 1]], np.int32)
    actual = get_all_inputs(load_result([(tokens, np.arange(2))] * 2).train)
    assert actual.dtype == np.int64 and actual.tolist() == tokens.tolist()
    spikes, labels = np.eye(2, dtype=np.uint8), np.arange(2)
    assert get_all_inputs(load_result([(spikes, labels)] * 2).train).max() == 1
    # The scale is that of both splits together.
    dark = load_result(((spikes, labels), (255 * spikes, labels)))
    assert get_all_inputs(dark.train).max() == pytest.approx(1 / 255)
    faint = load_result([(spikes / np.float32(255), labels)] * 2)
    assert get_all_inputs(faint.train).max() == pytest.approx(1 / 255)


def test_generator_may_reuse_its_buffer():
    def generate_samples():
        buffer = np.zeros(1, np.int64)
        for buffer[0] in range(3):
            yield buffer, buffer[0]

    dataset = load_result((generate_samples(), generate_samples()))
    assert get_all_inputs(dataset.train).tolist() == [[0], [1], [2]]


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_16_bit_images_are_scaled_by_their_common_bit_depth(tmp_path, bit_depth):
    bright = np.rint(np.array([[0, 0.5, 1]]) * (2**bit_depth - 1)).astype(np.uint16)
    images = {"train/a/1.png": bright // 4, "train/b/1.png": bright, "test/a/1.png": bright // 4}
    write_images(tmp_path, images)
    samples = [(Image.open(tmp_path / name), name.split("/")[1]) for name in images]
    for dataset in (
        load_data(dataset="images", path=tmp_path),
        load_result((samples[:2], samples[2:])),
    ):
        assert get_all_inputs(dataset.train)[1].ravel() == pytest.approx([0, 0.5, 1], abs=0.005)
        assert get_all_inputs(dataset.test).max() == pytest.approx(0.25, abs=0.005)


@pytest.mark.parametrize(
    ("train", "test"), [("Train", "TEST"), ("train", "val"), ("training_set", "testing_set")]
)
def test_image_split_directory_names(tmp_path, train, test):
    pixels = np.full((2, 2), 200, np.uint8)
    names = [f"{train}/ant/1.png", f"{train}/bee/1.png", f"{test}/bee/1.png"]
    write_images(tmp_path, dict.fromkeys(names + ["test/unlabeled.png"] * (test == "val"), pixels))
    dataset = load_data(dataset="images", path=tmp_path)
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 1], [1])


def test_class_directories_without_splits_need_test_fraction(tmp_path):
    names = [f"{name}/{index}.png" for name in ("bus", "train") for index in range(4)]
    write_images(tmp_path, dict.fromkeys(names, np.eye(2, dtype=np.uint8)))
    with pytest.raises(InputError, match=r"data\.test_fraction"):
        load_data(dataset="images", path=tmp_path)
    dataset = load_data(dataset="images", path=tmp_path, test_fraction=0.25)
    assert dataset.test.labels.tolist() == [0, 1]
    assert get_all_inputs(dataset.train).max() == 1


def test_held_out_splits_are_disjoint_stratified_and_independent_of_the_seed():
    result = np.arange(200)[:, None], np.repeat([0, 1, 2], [120, 60, 20])
    tested = load_result(result, test_fraction=0.25)
    config = create_config(dataset=lambda: result, test_fraction=0.25, validation_fraction=0.2)
    validated = load_dataset(config, 99)
    assert np.bincount(tested.test.labels).tolist() == [30, 15, 5]
    assert np.bincount(validated.test.labels).tolist() == [18, 9, 3]
    splits = (tested.test, validated.test, validated.train)
    assert sorted(np.concatenate([split.values[:, 0] for split in splits])) == list(range(200))
    digits = load_data(validation_fraction=0.1)
    assert (len(digits.train), len(digits.test)) == (1293, 144)


BOUNDS = [(0, 2), (2, 2), (2, 7), (7, 12)]


@pytest.mark.parametrize(
    "devices",
    [
        [PAIRS[a:b] for a, b in BOUNDS],
        tuple((INPUTS[a:b], LABELS[a:b]) for a, b in BOUNDS),
        {f"site {9 - b} {a}": PAIRS[a:b] for a, b in BOUNDS},
        [{"x": INPUTS[a:b], "y": LABELS[a:b]} for a, b in BOUNDS],
        [TensorDataset(torch.tensor(INPUTS[a:b]), torch.tensor(LABELS[a:b])) for a, b in BOUNDS],
        [DataLoader(PAIRS[a:b], batch_size=2) for a, b in BOUNDS],
    ],
)
def test_each_data_set_of_a_list_is_one_device(devices):
    partitions = assign_samples(load_result((devices, PAIRS)), 4, create_config(), 1)
    assert [indices.tolist() for indices in partitions] == [list(range(*b)) for b in BOUNDS]


def test_natural_partition_is_validated_and_applies_without_training():
    splits = [PAIRS[a:b] for a, b in BOUNDS], PAIRS
    overrides = {"data.dataset": lambda: splits, "model.name": "mlp", "devices.count": 4}
    for is_enabled in (False, True):
        learner = build_learner(load_scenario(None, overrides | {"training.enabled": is_enabled}))
        assert learner.sample_counts.tolist() == [2, 0, 5, 5]
    for changes, message in (
        ({"devices.count": 5}, "has 4 devices"),
        ({"devices.count": 2}, "data.device_subset"),
        ({"data.partition": "dirichlet"}, "data.partition: .*already assigns"),
    ):
        with pytest.raises(InputError, match=message):
            build_learner(load_scenario(None, overrides | changes))
    dataset, config = load_result(splits), create_config(device_subset=True)
    subsets = {tuple(map(tuple, assign_samples(dataset, 2, config, seed))) for seed in range(40)}
    assert len(subsets) == 6  # every pair of the four devices


@pytest.mark.parametrize(
    "name",
    ["train.parquet", "data/train-00000-of-00001.parquet", "a/train/0.parquet", "all.parquet"],
)
def test_parquet_with_label_and_device_columns(tmp_path, name):
    images = [{"bytes": encode_png(np.full((2, 2), 20 * n, np.uint8))} for n in range(12)]
    writers = ["w10"] * 8 + ["w9"] * 4
    table = pd.DataFrame({"image": images, "character": list("xy" * 6), "writer_id": writers})
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    table.to_parquet(tmp_path / name)
    keys = {"dataset": "parquet", "path": tmp_path}
    with pytest.raises(InputError, match=r"Set data\.label_column to one of: image, character"):
        load_data(**keys)
    keys |= {"label_column": "character", "device_column": "writer_id"}
    with pytest.raises(InputError, match=r"data\.test_fraction"):
        load_data(**keys)
    dataset = load_data(**keys, test_fraction=0.25)
    row_indices = dataset.train.values[:, 0, 0, 0] // 20
    assert dataset.train.labels.tolist() == (row_indices % 2).tolist()
    first, second = assign_samples(dataset, 2, create_config(), 1)
    assert row_indices[first].min() >= 8 > row_indices[second].max()
    assert len(first) + len(second) == 9


def test_parquet_with_a_column_of_arrays(tmp_path):
    for split in ("train", "validation"):
        table = pd.DataFrame({"readings": list(INPUTS), "label": LABELS})
        table.to_parquet(tmp_path / f"{split}.parquet")
    actual = get_all_inputs(load_data(dataset="parquet", path=tmp_path).test)
    np.testing.assert_array_equal(actual, INPUTS)
