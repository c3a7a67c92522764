"""Event lists, frames with a time axis, N-MNIST and SHD."""

import gzip
import shutil
import zipfile

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netsim import InputError, load_scenario
from netsim.data.augmentation import augment_images
from netsim.data.datasets import load_dataset
from netsim.data.encoding import encode_inputs
from netsim.data.events import bin_event_list, stack_event_lists
from netsim.data.n_mnist import decode_events
from netsim.training import build_learner

EVENT_DTYPE = [("x", "i2"), ("y", "i2"), ("t", "i8"), ("p", "i1")]


def load_data(time_steps=2, **keys):
    return load_dataset(load_scenario(None, {"data": keys}).data, 1, time_steps)


def get_all_inputs(split):
    return split.get_inputs(np.arange(len(split)))


def encode_event(x, y, polarity, time_us):
    return bytes([x, y]) + (polarity << 23 | time_us).to_bytes(3, "big")


@given(
    events=st.lists(
        st.tuples(
            st.integers(0, 4), st.integers(0, 2), st.integers(0, 60), st.sampled_from([-1, 1])
        )
    ),
    time_steps=st.integers(1, 7),
    offset=st.sampled_from([0, 1_700_000_000_000_000_000]),
)
def test_binning_matches_a_loop_over_events(events, time_steps, offset):
    expected = np.zeros((time_steps, 2, 3, 5))
    times = [event[2] for event in events]
    for x, y, time, polarity in events:
        step = (time - min(times)) * time_steps // max(max(times) - min(times), 1)
        expected[min(step, time_steps - 1), int(polarity > 0), y, x] += 1
    array = np.array(events, EVENT_DTYPE)
    array["t"] += offset
    frames = stack_event_lists([bin_event_list(array, time_steps)], (2, 3, 5))
    np.testing.assert_array_equal(frames[np.array([0])][0], expected)


def test_plugin_event_lists_share_one_frame_shape():
    first = np.array([(0, 0, 5, 1), (0, 0, 6, 1), (2, 1, 9, 0)], EVENT_DTYPE)
    second = {"x": [3], "y": [0], "t": [0.5], "p": [True]}
    splits = [(first, 0), (first[:0], 1)], [(second, 1)]
    dataset = load_data(dataset=lambda: splits)
    assert (dataset.spec.shape, dataset.spec.has_time_axis) == ((2, 2, 4), True)
    frames = get_all_inputs(dataset.train)
    assert (frames[0, 0, 1, 0, 0], frames[0, 1, 0, 1, 2], frames.sum()) == (2, 1, 3)
    assert load_data(dataset=lambda: splits, input_shape=[2, 8, 8]).spec.shape == (2, 8, 8)
    with pytest.raises(InputError, match=r"outside frames of shape \(2, 2, 3\)"):
        load_data(dataset=lambda: splits, input_shape=[2, 2, 3])


def test_polarities_1_and_2_are_rejected_instead_of_merged():
    with pytest.raises(ValueError, match="polarity 2"):
        bin_event_list(np.array([(0, 0, 0, 1), (0, 0, 1, 2)], EVENT_DTYPE), 2)


def test_audio_event_lists_have_no_polarity_axis():
    events = np.array([(0, 6, 1), (9, 2, 1)], [("t", int), ("x", int), ("p", int)])
    dataset = load_data(dataset=lambda: [[(events, 0), (events, 1)]] * 2)
    assert np.argwhere(get_all_inputs(dataset.test)[0]).tolist() == [[0, 6], [1, 2]]


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("encoding", ["poisson", "signed-direct"])
def test_count_frames_reach_their_time_step_unchanged(dtype, encoding):
    frames = np.random.default_rng(0).poisson(1, (4, 3, 5)).astype(dtype)
    dataset = load_data(dataset=lambda: [(frames, np.arange(4) % 2)] * 2, time_axis=True)
    assert (dataset.spec.shape, dataset.train.values.dtype) == ((5,), np.uint8)
    model = load_scenario(None, {"model": {"time_steps": 3, "encoding": encoding}}).model
    inputs = get_all_inputs(dataset.train)
    np.testing.assert_array_equal(encode_inputs(inputs, model, None, dataset.spec), frames)
    baseline = encode_inputs(
        inputs, model.model_copy(update={"spiking": False}), None, dataset.spec
    )
    np.testing.assert_allclose(baseline[:, 0], frames.mean(axis=1), rtol=1e-6)


def test_real_frames_are_encoded_frame_by_frame():
    frames = np.broadcast_to(np.float32([0.1, 0.7])[:, None], (2, 2, 5000))
    dataset = load_data(dataset=lambda: [(frames, np.arange(2))] * 2, time_axis=True)
    model = load_scenario(None, {"model.time_steps": 2}).model
    rng = np.random.default_rng(0)
    spikes = encode_inputs(get_all_inputs(dataset.train), model, rng, dataset.spec)
    assert spikes.mean(axis=(0, 2)) == pytest.approx([0.1, 0.7], abs=0.02)


def test_frame_count_must_equal_time_steps():
    splits = [(np.ones((4, 3, 5)), np.arange(4) % 2)] * 2
    overrides = {"data.dataset": lambda: splits, "data.time_axis": True, "devices.count": 2}
    with pytest.raises(InputError, match=r"Set model\.time_steps = 3"):
        build_learner(load_scenario(None, overrides))


def test_augmentation_moves_all_frames_of_a_sample_together():
    images = np.random.default_rng(0).random((6, 2, 5, 5))
    config = load_scenario(None, {"data": {"shift_pixels": 2, "flip": True}}).data
    expected = augment_images(images, config, np.random.default_rng(1))
    actual = augment_images(np.stack([images, 2 * images], 1), config, np.random.default_rng(1))
    np.testing.assert_array_equal(actual, np.stack([expected, 2 * expected], 1))


def test_n_mnist_bit_layout_and_overflow_marker():
    content = bytes([18, 16, 0x80, 0x03, 0x7D, 0, 240, 0, 0, 0, 33, 2, 0x7F, 0xFF, 0xFF])
    time_us, coordinates = decode_events(content)
    assert time_us.tolist() == [893, 2**23 - 1 + 2**13]
    assert coordinates.T.tolist() == [[1, 16, 18], [0, 2, 33]]


@pytest.mark.parametrize("is_extracted", [False, True])
def test_n_mnist_from_archives_or_directories(tmp_path, is_extracted):
    for split in ("Train", "Test"):
        with zipfile.ZipFile(tmp_path / f"{split}.zip", "w") as archive:
            for number, digit in ((2, 0), (1, 5)):
                content = 300 * encode_event(digit, 33, 1, 10) + encode_event(1, 2, 0, 300_000)
                archive.writestr(f"{split}/{digit}/{number:05}.bin", content)
            archive.writestr(f"__MACOSX/{split}/0/._00002.bin", b"metadata")
        if is_extracted:
            shutil.unpack_archive(tmp_path / f"{split}.zip", tmp_path)
            (tmp_path / f"{split}.zip").unlink()
    dataset = load_data(1000, dataset="n-mnist", path=tmp_path)
    assert dataset.train.labels.tolist() == [5, 0]
    frames = get_all_inputs(dataset.test)[0]
    assert (frames[0, 1, 33, 5], frames[999, 0, 2, 1], frames.sum()) == (300, 1, 301)
    assert dataset.spec.size_bytes < frames.size / 50


@pytest.mark.parametrize("content", [b"", b"1234", encode_event(34, 0, 0, 0)])
def test_corrupt_n_mnist_recording_is_named(tmp_path, content):
    (tmp_path / "Train/3").mkdir(parents=True)
    (tmp_path / "Train/3/00007.bin").write_bytes(content)
    with pytest.raises(InputError, match=r"3/00007\.bin .*is corrupt"):
        load_data(dataset="n-mnist", path=tmp_path)


def test_shd_with_speakers_as_devices(tmp_path):
    with h5py.File(tmp_path / "shd_train.h5", "w") as file:
        times = file.create_dataset("spikes/times", (3,), h5py.vlen_dtype(np.float16))
        units = file.create_dataset("spikes/units", (3,), h5py.vlen_dtype(np.uint16))
        for index in range(3):
            times[index], units[index] = [0, 0.125, 0.75], [699, 699, index]
        file["labels"], file["extra/speaker"] = np.uint16([19, 0, 3]), np.uint16([11, 2, 11])
    content = (tmp_path / "shd_train.h5").read_bytes()
    (tmp_path / "shd_test.h5.gz").write_bytes(gzip.compress(content))
    keys = {"dataset": "shd", "path": tmp_path, "device_column": "speaker"}
    dataset = load_data(**keys)
    assert (dataset.spec.shape, dataset.spec.classes) == ((700,), 20)
    frames = get_all_inputs(dataset.test)[2]
    assert (frames[0, 699], frames[1, 2], frames.sum()) == (2, 1, 3)
    overrides = {"data": keys, "devices.count": 2, "model.name": "mlp", "training.enabled": False}
    assert build_learner(load_scenario(None, overrides)).sample_counts.tolist() == [1, 2]
    (tmp_path / "shd_test.h5.gz").write_bytes(gzip.compress(content)[:-20])
    with pytest.raises(InputError, match=r"shd_test\.h5\.gz is not a readable SHD file"):
        load_data(**keys)
