"""Data set readers, partitions and augmentation."""

import gzip
import io
import struct
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ExifTags, Image

from netsim.config import load_scenario
from netsim.config.learning import DataConfig
from netsim.data import datasets
from netsim.data.augmentation import augment_images
from netsim.data.partitions import partition_dataset
from netsim.errors import InputError
from netsim.training import LocalTask, build_learner

PIXELS = np.random.default_rng(0).integers(256, size=(6, 5, 4, 3), dtype=np.uint8)
LABELS = [0, 1, 2, 0, 1, 2]


def load_data(**overrides):
    return datasets.load_dataset(
        DataConfig(
            **{name: str(v) if name in ("path", "cache") else v for name, v in overrides.items()}
        ),
        1,
    )


def encode_png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return file.getvalue()


def write_parquet(directory, images=None, labels=LABELS, name="{}.parquet"):
    cells = [{"bytes": image, "path": None} for image in images or map(encode_png, PIXELS)]
    for split in ("train", "test"):
        pq.write_table(pa.table({"img": cells, "label": labels}), directory / name.format(split))


def write_idx(directory, labels=LABELS):
    directory.mkdir(parents=True, exist_ok=True)
    pixels = np.resize(PIXELS[..., 0], (len(labels), 5, 4))
    for split in ("train", "t10k"):
        images = struct.pack(">4i", 0x803, *pixels.shape) + pixels.tobytes()
        (directory / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        classes = struct.pack(">2i", 0x801, len(labels)) + bytes(labels)
        (directory / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(classes))


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    def raise_offline(*arguments, **keywords):
        raise OSError("offline")

    for module in ("mnist", "cifar"):
        monkeypatch.setattr(
            f"torchvision.datasets.{module}.download_and_extract_archive", raise_offline
        )


def test_digits_match_scikit_learn():
    from sklearn.datasets import load_digits

    data, (values, labels) = load_data(), load_digits(return_X_y=True)
    actual = [
        (*x.ravel(), y)
        for s in (data.train, data.test)
        for x, y in zip(s.values, s.labels, strict=True)
    ]
    assert sorted(actual) == sorted((*x, y) for x, y in zip(values, labels, strict=True))
    expected = datasets.BUILTIN_SPECS["digits"]
    assert replace(data.spec, input_moments=expected.input_moments) == expected
    assert data.spec.input_moments == pytest.approx(expected.input_moments, abs=1e-3)
    assert data.train.get_inputs(np.arange(100)).max() == 1


@pytest.mark.parametrize("name", ["{}.parquet", "{}-00000-of-00001.parquet"])
def test_parquet_is_cached_until_modified(tmp_path, name):
    write_parquet(tmp_path, name=name)
    data = load_data(dataset="parquet", path=tmp_path)
    assert data.train.values.dtype == np.uint8 and data.test.labels.tolist() == LABELS
    assert np.array_equal(data.train.values, PIXELS.transpose(0, 3, 1, 2))
    assert load_data(dataset="parquet", path=tmp_path) is data
    write_parquet(tmp_path, [encode_png(PIXELS[0])] * 2, [1, 0], name)
    assert load_data(dataset="parquet", path=tmp_path).train.labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    "corrupt_files, message",
    [
        (lambda path: (path / "train.parquet").unlink(), r"no file .*train\.parquet"),
        (
            lambda path: (path / "train.parquet").write_bytes(b"PAR1 cut"),
            r"train\.parquet is not readable",
        ),
        (
            lambda path: pq.write_table(pa.table({"x": [1], "label": [0]}), path / "test.parquet"),
            "column of images",
        ),
        (
            lambda path: write_parquet(path, [encode_png(PIXELS[0]), b"junk"], [0, 1]),
            r"row 1 of .*train",
        ),
        (
            lambda path: write_parquet(
                path, [encode_png(PIXELS[0]), encode_png(PIXELS[0, :3])], [0, 1]
            ),
            "resize_pixels",
        ),
        (lambda path: write_parquet(path, labels=[0, 1, None, 0, 1, 2]), "integer"),
        (lambda path: write_parquet(path, labels=[-1] * 6), "labels must be from 0"),
        (lambda path: write_parquet(path, labels=[0] * 6), "at least 2 classes"),
    ],
)
def test_invalid_parquet_is_rejected(tmp_path, corrupt_files, message):
    write_parquet(tmp_path)
    corrupt_files(tmp_path)
    with pytest.raises(InputError, match=rf"data\.path: .*{message}"):
        load_data(dataset="parquet", path=tmp_path)


def test_image_directory_shares_class_indices_across_splits(tmp_path):
    files = {
        "train/ant/a.png": PIXELS[0, ..., 0],  # grayscale, among color images
        "train/bee/b.PNG": PIXELS[1],
        "test/bee/c.png": PIXELS[2, ..., 0].astype(np.uint16) * 257,
    }
    for name, pixels in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(encode_png(pixels))
    (tmp_path / "train/ant/._a.png").write_bytes(b"AppleDouble metadata")
    data = load_data(dataset="images", path=tmp_path)
    assert (data.train.labels.tolist(), data.test.labels.tolist()) == ([0, 1], [1])
    assert (data.train.values[0] == PIXELS[0, ..., 0]).all()
    assert (data.test.values[0] == PIXELS[2, ..., 0]).all()
    assert load_data(dataset="images", path=tmp_path, resize_pixels=3).spec.shape == (3, 3, 3)


def test_missing_parquet_part_is_rejected(tmp_path):
    write_parquet(tmp_path, name="{}-00000-of-00002.parquet")
    with pytest.raises(InputError, match=r"data\.path: .*one of 2 parts, but there are 1"):
        load_data(dataset="parquet", path=tmp_path)
    write_parquet(tmp_path, name="{}-00001-of-00002.parquet")
    assert load_data(dataset="parquet", path=tmp_path).train.labels.tolist() == 2 * LABELS


def round_trip_image(directory, image, resize_pixels=None, **options):
    for position in ("train/a", "train/b", "test/a"):
        (directory / position).mkdir(parents=True, exist_ok=True)
        image.save(directory / position / "image.png", **options)
    return load_data(dataset="images", path=directory, resize_pixels=resize_pixels).train.values[0]


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be shown a quarter turn clockwise
    actual = round_trip_image(tmp_path, Image.fromarray(PIXELS[0]), exif=exif)
    assert np.array_equal(actual.transpose(1, 2, 0), np.rot90(PIXELS[0], -1))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparency_is_composited_on_gray(tmp_path, mode):
    drawing = Image.fromarray(np.uint8([[[0, 0, 0, 255], [0, 0, 0, 0], [255, 255, 255, 255]]]))
    assert (round_trip_image(tmp_path, drawing.convert(mode)) == [0, 128, 255]).all()


@pytest.mark.parametrize("mode", ["1", "P", "L"])
def test_downscaling_interpolates_every_image_mode(tmp_path, mode):
    checkerboard = Image.fromarray(np.indices((32, 32)).sum(0) % 2 == 1).convert(mode)
    np.testing.assert_allclose(
        round_trip_image(tmp_path, checkerboard, resize_pixels=4), 127.5, atol=3
    )


def test_symlinks_are_followed_and_unreadable_images_rejected(tmp_path):
    round_trip_image(tmp_path / "set", Image.fromarray(PIXELS[0]))
    (tmp_path / "more").mkdir()
    (tmp_path / "set/train/b/linked").symlink_to(tmp_path / "more")
    (tmp_path / "more/new.png").write_bytes(encode_png(PIXELS[1]))
    assert load_data(dataset="images", path=tmp_path / "set").train.labels.tolist() == [0, 1, 1]
    (tmp_path / "more/phone.HEIC").write_bytes(b"a format that Pillow lacks")
    with pytest.raises(InputError, match=r"phone\.HEIC is not a readable image"):
        load_data(dataset="images", path=tmp_path / "set")


def test_fashion_mnist_files_are_rejected_as_mnist(tmp_path):
    write_idx(tmp_path / "MNIST/raw", [9, 0, 0, 3, 0, 2, 7, 2])
    assert len(load_data(dataset="fashion-mnist", path=tmp_path / "MNIST/raw").train) == 8
    for overrides in ({"path": tmp_path / "MNIST/raw"}, {"cache": tmp_path}):
        with pytest.raises(InputError, match="contains the files of fashion-mnist"):
            load_data(dataset="mnist", **overrides)


def test_builtin_dataset_loads_from_archives(tmp_path):
    write_idx(tmp_path / "given")
    write_idx(tmp_path / "cache/FashionMNIST/raw")
    for overrides in ({"path": tmp_path / "given"}, {"cache": tmp_path / "cache"}):
        data = load_data(dataset="fashion-mnist", **overrides)
        assert np.array_equal(data.train.values[:, 0], PIXELS[..., 0])
        assert data.test.labels.tolist() == LABELS
    (tmp_path / "given/t10k-images-idx3-ubyte.gz").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"data\.path: .*corrupt"):
        load_data(dataset="mnist", path=tmp_path / "given")


@pytest.mark.parametrize(
    "name, expected_message",
    [
        ("cifar10", r"cifar-10-python\.tar\.gz from http"),
        ("mnist", r"idx1-ubyte\.gz from .*MNIST.raw"),
    ],
)
def test_failed_download_names_archives_and_directory(tmp_path, name, expected_message):
    with pytest.raises(InputError, match=expected_message) as caught:
        load_data(dataset=name, cache=tmp_path)
    assert str(tmp_path) in str(caught.value)


PLUGIN_SOURCE = """
import torch
from torch.utils.data import IterableDataset, TensorDataset, random_split

def load_images(levels=255):
    x = torch.randint(levels + 1, (40, 1, 4, 4)) / levels
    return random_split(TensorDataset(x, torch.arange(40) % 2), [30, 10])

def load_features():
    x = torch.randn(200, 5)
    return random_split(TensorDataset(x, (x[:, 0] > 0).long()), [150, 50])

class Stream(IterableDataset):
    def __init__(self, shape):
        self.shape = shape

    def __len__(self):
        return 4

    def __iter__(self):
        return ((torch.rand(self.shape), torch.tensor([row % 2])) for row in range(4))

def load_streams(shape):
    return Stream(shape), Stream(shape)

def load_single_split():
    return load_images()[0]

def load_soft_labels():
    return [[(torch.zeros(3), 0.5)]] * 2
"""


def test_plugin_dataset_is_seeded_and_validated(tmp_path):
    (file := tmp_path / "plugin.py").write_text(PLUGIN_SOURCE)
    data = load_data(dataset=f"{file}:load_images")
    assert data.train.values.dtype == np.uint8
    assert np.array_equal(data.test.values, load_data(dataset=f"{file}:load_images").test.values)
    sevenths = load_data(dataset=f"{file}:load_images", options={"levels": 7}).train.get_inputs(
        np.arange(30)
    )
    np.testing.assert_allclose(7 * sevenths, np.rint(7 * sevenths), atol=1e-6)
    for name, message in (
        ("load_single_split", r"\(train, test\)"),
        ("load_soft_labels", "integer"),
    ):
        with pytest.raises(InputError, match=rf"data\.dataset: .*{message}"):
            load_data(dataset=f"{file}:{name}")

    overrides = {"data.dataset": f"{file}:load_features", "model.name": "mlp", "devices.count": 2}
    with pytest.raises(InputError, match=r"model\.encoding: .*outside \[0, 1\]"):
        build_learner(load_scenario(None, overrides))
    learner = build_learner(load_scenario(None, overrides | {"model.encoding": "direct"}))
    assert np.isfinite(
        next(learner.train(learner.get_initial_state(), [LocalTask(1)], 1)).update
    ).all()


@pytest.mark.parametrize("overrides", [{}, {"model.name": "mlp", "data.flip": True}])
def test_channels_last_is_rejected_for_image_operations(write, overrides):
    overrides = overrides | {
        "data.dataset": f"{write('plugin.py', PLUGIN_SOURCE)}:load_streams",
        "devices.count": 2,
    }
    for shape in ([3, 6, 5], [9, 20, 1]):
        learner = build_learner(load_scenario(None, overrides | {"data.options.shape": shape}))
        assert learner.sample_counts.tolist() == [2, 2]
    for shape in ([6, 5, 3], [6, 6, 1], [6, 6]):
        with pytest.raises(InputError, match=r"needs samples of shape \(channels, height"):
            build_learner(load_scenario(None, overrides | {"data.options.shape": shape}))


TEN_CLASSES = np.arange(6000) % 10


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "shards", "unequal"])
@pytest.mark.parametrize("samples_per_device, expected_total", [(None, 6000), (7, 7 * 30)])
def test_partitions_are_disjoint_and_seeded(partition, samples_per_device, expected_total):
    config = DataConfig(partition=partition, samples_per_device=samples_per_device)
    partitions = partition_dataset(TEN_CLASSES, 30, config, 1)
    indices = np.concatenate(partitions)
    assert len(partitions) == 30 and len(set(indices)) == len(indices) == expected_total
    assert np.array_equal(indices, np.concatenate(partition_dataset(TEN_CLASSES, 30, config, 1)))
    assert not np.array_equal(
        indices, np.concatenate(partition_dataset(TEN_CLASSES, 30, config, 2))
    )


def test_partition_skew_matches_its_distribution():
    def count_labels(devices, labels=TEN_CLASSES, **overrides):
        partitions = partition_dataset(labels, devices, DataConfig(**overrides), 1)
        return np.array(
            [np.bincount(labels[indices], minlength=labels.max() + 1) for indices in partitions]
        )

    assert (count_labels(30).sum(1) == 200).all() and (count_labels(30) > 0).all()
    assert np.count_nonzero(count_labels(30, partition="shards"), axis=1).max() == 2
    sizes = count_labels(200, np.arange(200_000) % 2, partition="unequal", size_sigma=0.7).sum(1)
    assert np.log(sizes).std() == pytest.approx(0.7, rel=0.15)
    for alpha in (0.1, 3.0):  # a Dirichlet component's variance is (K − 1) / (K² (K α + 1))
        parts = count_labels(
            20, np.arange(200_000) % 200, partition="dirichlet", dirichlet_alpha=alpha
        )
        assert (parts / 1000).var() == pytest.approx(19 / 400 / (20 * alpha + 1), rel=0.15)


def test_augmentation_only_shifts_and_mirrors():
    images = np.zeros((400, 2, 5, 5), np.float32)
    images[:, :, 2, 1] = [1, 2]
    augmented = augment_images(
        images, DataConfig(shift_pixels=1, flip=True), np.random.default_rng(0)
    )
    assert (
        np.array_equal(augmented[:, 1], 2 * augmented[:, 0])
        and (augmented[:, 0].sum((1, 2)) == 1).all()
    )
    positions = {tuple(position) for position in np.argwhere(augmented[:, 0])[:, 1:]}
    assert positions == {(row, column) for row in (1, 2, 3) for column in range(5)}
