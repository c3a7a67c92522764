"""Damaged files are named on loading, leave a rejected resume unchanged, and are rebuilt."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import netsim
from netsim.cli import main
from netsim.storage.schemas import TABLES

STORED_DIRECTORY = Path(__file__).parent / "stored" / "0.1.0"


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def drop_last_row(path):
    table = pq.read_table(path)
    pq.write_table(table.slice(0, len(table) - 1), path)


def corrupt_first_page(path):
    column = pq.read_metadata(path).row_group(0).column(0)
    contents = bytearray(path.read_bytes())
    contents[4 + column.total_compressed_size - 1] ^= 1
    path.write_bytes(contents)


def shorten_vector(path):
    np.save(path, np.load(path)[:-1])


def negate_vector(path):
    np.save(path, -np.load(path))


PART_DAMAGES = [delete_file, truncate_file, drop_last_row]


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def assert_resume_is_rejected(directory, path, capsys):
    expected = read_tree(directory)
    arguments = [f"{directory}/scenario.toml", "--out", str(directory), "--resume"]
    assert main([*arguments, "--set", "rounds=9"]) == 2
    assert path.name in capsys.readouterr().err
    assert read_tree(directory) == expected


@pytest.fixture(scope="module")
def multipart_run(tmp_path_factory):
    """A finished run with three parts in each table."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("netsim.simulation.output.FLUSH_INTERVAL_S", 0)
        patch.setattr("netsim.storage.writer.PART_ROWS", 1)
        overrides = {"rounds": 3, "devices.count": 3, "training.enabled": False}
        return netsim.run(None, tmp_path_factory.mktemp("multipart"), overrides).path


@pytest.mark.parametrize("damage", PART_DAMAGES)
@pytest.mark.parametrize("row_count_source", ["run.json", "checkpoint", "none"])
def test_load_and_report_name_any_damaged_part(multipart_run, tmp_path, damage, row_count_source):
    directory = shutil.copytree(multipart_run, tmp_path / "run")
    if row_count_source != "checkpoint":
        shutil.rmtree(directory / "checkpoint")
    if row_count_source != "run.json":  # as 0.1.0 wrote it
        info = json.loads((directory / "run.json").read_text())
        info.pop("part_rows", None)
        (directory / "run.json").write_text(json.dumps(info))
    parts = sorted(directory.glob("*.parquet/part-*"))
    assert len(parts) == 15
    for part in parts:
        contents = part.read_bytes()
        damage(part)
        # Without recorded counts, only the table of a short part is known.
        is_located = row_count_source != "none" or damage is not drop_last_row
        for open_run in (netsim.load, netsim.report):
            expected = re.escape(str(part if is_located else part.parent))
            with pytest.raises(netsim.InputError, match=expected):
                open_run(directory)
        part.write_bytes(contents)
    assert len(netsim.load(directory).devices) == 9


def test_load_names_a_missing_table_a_duplicate_part_and_a_corrupt_page(multipart_run, tmp_path):
    directory = shutil.copytree(multipart_run, tmp_path / "run")
    corrupt_first_page(part := directory / "devices.parquet" / "part-0000001.parquet")
    with pytest.raises(netsim.InputError, match=re.escape(str(part))):
        netsim.load(directory).table("devices")
    shutil.copy(part, part.with_name("copy.parquet"))
    with pytest.raises(netsim.InputError, match=r"copy\.parquet is not a part"):
        netsim.load(directory)
    shutil.rmtree(directory / "rounds.parquet")
    with pytest.raises(netsim.InputError, match=r"rounds\.parquet.part-0000000\.parquet is miss"):
        netsim.load(directory)


@pytest.mark.parametrize("damage", [*PART_DAMAGES, corrupt_first_page])
def test_resume_with_a_damaged_part_changes_nothing(multipart_run, tmp_path, damage, capsys):
    directory = shutil.copytree(multipart_run, tmp_path / "run")
    for index, table in enumerate(TABLES):
        part = directory / f"{table}.parquet" / f"part-{index % 3:07}.parquet"
        contents = part.read_bytes()
        damage(part)
        assert_resume_is_rejected(directory, part, capsys)
        part.write_bytes(contents)


@pytest.mark.parametrize("damage", [delete_file, truncate_file, shorten_vector, negate_vector])
def test_resume_with_a_damaged_vector_changes_nothing(train, damage, capsys):
    directory = train({"uplink.scheme": "ofdma", "uplink.top_k_fraction": 0.1}).path
    damage(vector := min(directory.glob("checkpoint/vector-*.npy")))
    assert_resume_is_rejected(directory, vector, capsys)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint/vector-1.npy", truncate_file),
        ("checkpoint/vector-2.npy", shorten_vector),
        ("checkpoint/state.npz", truncate_file),
        ("blocks.parquet/part-0000000.parquet", drop_last_row),
    ],
)
def test_resume_of_a_damaged_stored_run_changes_nothing(tmp_path, name, damage, capsys):
    directory = shutil.copytree(STORED_DIRECTORY / "top-k", tmp_path / "run")
    damage(directory / name)
    assert_resume_is_rejected(directory, directory / name, capsys)


@pytest.mark.parametrize("damage", PART_DAMAGES)
@pytest.mark.parametrize("has_run_directories", [True, False])
def test_load_names_any_damaged_part_of_a_sweep(tmp_path, damage, has_run_directories):
    directory = shutil.copytree(STORED_DIRECTORY / "sweep", tmp_path / "sweep")
    if not has_run_directories:
        shutil.rmtree(directory / "runs")
    parts = sorted(directory.glob("*.parquet/part-000002-*"))
    assert len(parts) == 5
    for part in parts if damage is drop_last_row else [*parts, directory / "runs.parquet"]:
        contents = part.read_bytes()
        damage(part)
        with pytest.raises(netsim.InputError, match=re.escape(str(part))):
            netsim.load(directory)
        part.write_bytes(contents)
    assert len(netsim.load(directory).rounds) == 6


def test_sweep_rebuilds_damaged_parts_and_repeats_damaged_runs(tmp_path, write):
    text = "seeds = [1, 2, 3, 4, 5]\nrounds = 2\ndevices.count = 3\ntraining.enabled = false"
    study, directory = write("study.toml", text), tmp_path / "sweep"
    original = netsim.sweep(study, directory, jobs=1)
    expected = {table: original.table(table) for table in (*TABLES, "runs")}
    run_directories = [directory / path for path in expected["runs"].path]
    modified_ns = (run_directories[0] / "run.json").stat().st_mtime_ns

    for index, table in enumerate(TABLES):
        for number in (1, 2, 3, 4, 5):
            (part,) = directory.glob(f"{table}.parquet/part-{number:06}-*")
            PART_DAMAGES[(index + number) % 3](part)
    damages = [*PART_DAMAGES, corrupt_first_page]
    for run_directory, damage, table in zip(run_directories[1:], damages, TABLES, strict=False):
        damage(run_directory / f"{table}.parquet" / "part-0000000.parquet")

    rebuilt = netsim.sweep(study, directory, jobs=1)
    for table, rows in expected.items():
        assert_frame_equal(rebuilt.table(table), rows, check_exact=True)
    assert (run_directories[0] / "run.json").stat().st_mtime_ns == modified_ns
