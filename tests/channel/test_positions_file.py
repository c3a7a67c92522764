"""Position files as SUMO, GPS loggers and spreadsheets write them."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netsim
from netsim.channel.positions_file import read_positions

# Two devices that move east at 20 m/s for 1 s, 10 m apart.
ROWS = [(0, 0, 100, 0), (1, 0, 100, 10), (0, 1, 120, 0), (1, 1, 120, 10)]


def read_file(path, count=2, **keys):
    devices = {"count": count, "positions_file": path, **keys}
    config = netsim.load_scenario(None, {"devices": devices}).devices
    return read_positions(config, np.zeros(count))


@pytest.fixture
def read_text(tmp_path):
    def write_and_read(text, **keys):
        (path := tmp_path / "où ça.csv").write_bytes(text.encode())
        return read_file(path, **keys)

    return write_and_read


def format_paths(header="device,time,x,y", labels=(0, 1), times=(0, 1), delimiter=","):
    rows = [(labels[device], times[step], x, y) for device, step, x, y in ROWS]
    return "\n".join([header, *(delimiter.join(map(str, row)) for row in rows)]) + "\n"


def assert_reference_paths(mobility):
    assert mobility.time_s.tolist() == pytest.approx([0, 1, 0, 1])
    assert mobility.position_m.tolist() == [[100, 0, 0], [120, 0, 0], [100, 10, 0], [120, 10, 0]]


@pytest.mark.parametrize(
    "text",
    [
        "x_m,y_m\n1.5,2\n30,-4\n",
        "\ufeffdevice,x_m,y_m\r\n1,30,-4\r\n0,1.5,2\r\n",
        "x_m,y_m\r1.5,2\r30,-4\r",
        "Device; X_m; Y_m\n\n0;1,5;2\n;;\n1;30;-4\n\n",
        "device;x;y\n0.0;1.5;2\n1.0;30;-4",
        '# surveyed x, y\nx_m\ty_m\n1.5\t2\n# second, "unfinished\n30\t-4\n',
        "x_m\ty_m\n1,5\t2\n30\t-4\n",
        "# x y\n1.5  2\n30 -4\n",
        ',x_m,y_m\n0,"1.5",2\n1,30,-4\n',
        "sep=;\nx_m;y_m;remarks\n1.5;2;by the door\n30;-4;\n",
        "x_m,y_m,\n1.5,2,\n30,-4,,,\n",
        "Positions in x and y\nSite 4,,\n\nX (m),Y [m]\n1.5,2\n30,-4\n",
        '"A title\nof two lines"\nx_m,y_m\n1.5,2\n30,-4\n',
        'device,x_m,y_m,note\n0,1.5,2,"two\n\nlines, ""quoted"""\n1,30,-4,b\n',
        "name,x_m,y_m,date\nroof,1.5,2,in May\ncellar,30,-4,\n",
        "device,x_m,y_m,speed\n7,30,-4,3\n3,1.5,2,3\n",
        "device,x_m,y_m\nNA,1.5,2\nnull,30,-4\n",
        "device,x_m,y_m,lat,lon\n0,1.5,2,48,11\n1,30,-4,48,12\n",
    ],
)
def test_static_file_variants_give_the_same_positions(read_text, text):
    assert read_text(text).position_m.tolist() == [[1.5, 2, 0], [30, -4, 0]]


@pytest.mark.parametrize(
    "times",
    [
        (0, 1),
        (25200, 25201),
        (1700000000, 1700000001),
        (1700000000500, 1700000001500),
        (1700000000000000000, 1700000001000000000),
        ("2024-12-31T23:59:59.5Z", "2025-01-01T00:00:00.5Z"),
        ("2024-03-31T01:59:59+01:00", "2024-03-31T03:00:00+02:00"),
        ("2024-05-31 08:00:00", "2024-05-31 08:00:01.000"),
        ("2024/05/01 23:59:59", "2024/05/02 00:00:00"),
        ("01.05.2024 23:59:59", "02.05.2024 00:00:00"),
        ("5/31/2024 11:59:59 PM", "6/1/2024 12:00:00 AM"),
        ("01/02/2024 08:00:00", "01/02/2024 08:00:01"),
        ("9:59:59", "10:00:00"),
    ],
)
def test_time_counts_from_the_first_timestamp(read_text, times):
    assert_reference_paths(read_text(format_paths(times=times)))


@pytest.mark.parametrize(
    ("name", "times", "start_time", "expected"),
    [
        ("time_s", (10, 11), None, 10),
        ("time_s", (1700000000, 1700000001), None, 0),
        ("time_ms", (10000, 11000), 4, 6),
        ("time", (10, 11), 0, 10),
        ("time", (1700000000, 1700000001), "2023-11-14T22:13:22Z", -2),
        ("time", ("2024-05-31 08:00:05", "2024-05-31 08:00:06"), "2024-05-31 08:00", 5),
        ("time", ("2024-05-31 08:00:05", "2024-05-31 08:00:06"), "08:00:02", 3),
    ],
)
def test_start_time_sets_the_offset(read_text, name, times, start_time, expected):
    text = format_paths(f"device,{name},x,y", times=times)
    assert read_text(text, trace_start_time=start_time).time_s[:2].tolist() == [
        expected,
        expected + 1,
    ]


@pytest.mark.parametrize(
    "labels",
    [("car2", "car10"), (1, 2), ("1.1", "1.10"), (2**60, 2**60 + 1), ("flow.9", "flow.10")],
)
def test_device_labels_are_indexed_in_natural_order(read_text, labels):
    assert_reference_paths(read_text(format_paths("Vehicle ID,t,x,y", labels)))


@pytest.mark.parametrize("cell", ["1.200,5", "1\xa0200,5", "1,200.5"])
def test_thousands_separator_before_a_decimal_mark(read_text, cell):
    assert read_text(f"x_m;y_m\n{cell};−2\n3;4\n").position_m[0].tolist() == [1200.5, -2, 0]


def test_sumo_output_with_empty_steps_and_pedestrians(read_text):
    text = (
        "timestep_time;vehicle_id;vehicle_speed;vehicle_x;vehicle_y;person_id;person_x;person_y\n"
        "3.00;;;;;;;\n"
        "4.00;0;20.00;100.00;0.00;;;\n4.00;;;;;0;100.00;10.00\n"
        "5.00;0;20.00;120.00;0.00;;;\n5.00;;;;;0;120.00;10.00\n"
    )
    assert_reference_paths(read_text(text))


def test_separate_date_column_and_mapped_names(read_text):
    times = ("2024-05-31;23:59:59", "2024-06-01;00:00:00")
    text = format_paths("Taxi;Date;Time;East;North", ("a.1", "a.2"), times, ";")
    columns = {"device": "Taxi", "x_m": "East", "y_m": "North"}
    assert_reference_paths(read_text(text.replace("120", "120,0"), trace_columns=columns))


@pytest.mark.parametrize("origin", [pd.Timedelta(0), pd.Timestamp("2024-05-31", tz="Asia/Tokyo")])
def test_parquet_with_typed_times(tmp_path, origin):
    table = pd.DataFrame(ROWS, columns=["id", "timestamp", "x", "y"])
    table["timestamp"] = origin + pd.to_timedelta(table["timestamp"], unit="s")
    table.astype({"id": "category"}).set_index("timestamp").to_parquet(tmp_path / "paths.parquet")
    assert_reference_paths(read_file(tmp_path / "paths.parquet"))


def test_projection_matches_published_degree_lengths(read_text):
    # At latitude 45°, a degree of WGS 84 is 111.132 km northward and 78.847 km eastward.
    text = "lat,lon,altitude\n45.01,7,240\n45,7.01,250\n"
    actual = read_text(text, trace_origin_deg=[45, 7]).position_m
    np.testing.assert_allclose(actual, [[0, 1111.32, 0], [788.47, 0, 0]], atol=0.06)


def test_default_origin_is_the_center_across_the_antimeridian(read_text, caplog):
    text = "x,y\n179.999,45\n-179.999,45\n"
    actual = read_text(text, trace_columns={"longitude": "x", "latitude": "y"}).position_m
    np.testing.assert_allclose(actual, [[-78.847, 0, 0], [78.847, 0, 0]], atol=0.01)
    assert "[45.0, -180.0]" in caplog.text


def test_small_coordinates_with_units_or_near_zero_are_meters(read_text):
    assert read_text("x_m,y_m\n11.5,48.1\n11.5,48.104\n").position_m[1, 1] == 48.104
    assert read_text("x,y\n0.125,0.5\n0.75,0.25\n").position_m[0, 0] == 0.125
    assert read_text("x,y\n100,20\n101,20\n").position_m[1, 0] == 101


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("x_m,y_m\n", "lists 0 devices"),
        ("x_m\n1\n2\n", "no column y_m"),
        ("x_m,y_m,x_m\n1,2,3\n1,2,3\n", "x_m is duplicated"),
        ("x_m,y_m,zm\n1,2,3\n1,2,3\n", "Did you mean 'z_m'"),
        ("x_m,y_m\n1,2\n\nabc,3\n", "line 4: x_m is 'abc'"),
        ('Title\nx_m,y_m,note\n1,2,"a\nb"\n3,,c\n', "line 5: y_m is empty"),
        ('x_m,y_m,note\n1,2,"a\n3,4,c\n', "quote is not closed"),
        ("x_m,y_m\n1,5,2\n3,4\n", "line 2 .*decimal comma"),
        ("x_m;y_m\n1.200;2,5\n3;4\n", "line 2: x_m is '1.200'"),
        ("device,x_m,y_m\n0,1,2\n1,3,4\nTotal,,6\n", "line 4: x_m is empty"),
        ('x_m,y_m\n"1,200",2\n3,4\n', "line 2: x_m is '1,200'"),
        ("device,x_m,y_m\na,0,0\nb,0,0\nc,0,0\n", "lists 3 devices, but devices.count is 2"),
        ("device,x_m,y_m\n0,0,0\n,1,1\n", "line 3: device is empty"),
        ("device,x_m,y_m\n0,0,0\n1,0,0\n1,5,5\n", "line 4: device 1 has two positions"),
        ("time,x,y\n0,0,0\n1,5,5\n2,9,9\n", "no column device"),
        ("x,y\n11.5,48.1\n11.5,48.104\n", "look like degrees"),
        ("x,y\n-33.8688,151.2093\n-33.9,151.3\n", "look like degrees"),
        ("lat,lon\n151.2,-33.8\n151.3,-33.9\n", "line 2: lat is '151.2'"),
        ("lat,lon\n48.1,11.5\n0,0\n", "line 3: .*missing GPS fix"),
        ("lat,lon\n48.1,11.5\n11.5,48.1\n", "km from the origin"),
        (format_paths(times=("01/02/2024 23:59:59", "02/02/2024 00:00:00")), "day and month"),
        (format_paths(times=("23:59:59", "00:00:00")), "midnight"),
        (format_paths(times=("2024-05-31 08:00", "later")), "line 4: time is 'later'"),
        (format_paths(times=(45443.33333, 45443.33334)), "day number"),
    ],
)
def test_invalid_file_names_the_cause(read_text, text, cause):
    with pytest.raises(netsim.InputError, match=f"devices.positions_file: .*ça.csv: .*{cause}"):
        read_text(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_other_encodings_are_rejected(tmp_path, encoding):
    (path := tmp_path / "p.csv").write_text("x_m,y_m,note\n1,2,café\n3,4,\n", encoding)
    with pytest.raises(netsim.InputError, match="Save it as UTF-8"):
        read_file(path)


def test_devices_are_offline_outside_their_paths(simulate, same_tables, write):
    spans_s = np.array([[1.0, 1.04], [1.03, 1.1]])
    rows = [f"{k},{time_s},100,{k}\n" for k, span in enumerate(spans_s) for time_s in span]
    overrides = {
        "devices.count": 2,
        "devices.positions_file": write("paths.csv", "device,time_s,x_m,y_m\n" + "".join(rows)),
        "devices.offline_outside_trace": True,
        "uplink.beamformer": "matched-filter",
        "rounds": 100,
    }
    trace = simulate(overrides)
    start_s = trace.rounds["start_s"].to_numpy()[:, None]
    assert start_s[:2, 0].tolist() == [0, 1]  # an empty round lasts until the first device enters
    status = trace.devices.pivot(index="round", columns="device", values="status").to_numpy()
    expected_online = (spans_s[:, 0] <= start_s) & (start_s < spans_s[:, 1])
    np.testing.assert_array_equal(status != "offline", expected_online)
    assert "uploaded" in status[:, 0] and "left" in status
    assert trace.info["end_reason"] == "paths" and len(start_s) < 100
    partial = simulate(overrides | {"rounds": 3})
    same_tables(simulate(overrides, out=partial.path, resume=True).path, trace.path)


@settings(max_examples=10)
@given(
    notes=st.lists(st.text('ab ,;"\n\t1.', max_size=8), min_size=4, max_size=4),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t"),
)
def test_notes_and_row_order_do_not_change_paths(tmp_path_factory, notes, order, delimiter):
    table = pd.DataFrame(ROWS, columns=["device", "time_s", "x_m", "y_m"])
    table.insert(1, "note", notes)
    path = tmp_path_factory.mktemp("trace") / "paths.csv"
    table.iloc[order].to_csv(path, sep=delimiter, index=False, quoting=1)
    assert_reference_paths(read_file(path))
