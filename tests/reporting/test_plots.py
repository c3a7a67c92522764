"""Check the plots by reading their matplotlib artists."""

import io
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import matplotlib.style
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from pytest import approx

import netsim
from netsim import InputError, plots
from netsim.reporting import display_names

NAMES = ("_hidden", r"$\bad{ x$", "<script>alert(1)</script>")
PLOT_NAMES = [name for name in plots.__all__ if name not in ("NothingToPlot", "featured")]
OVERRIDES = {"training.enabled": False, "rounds": 3, "devices.count": 4, "uplink.scheme": "ofdma"}


def simulate(directory, **keys):
    overrides = OVERRIDES | {key.replace("__", "."): value for key, value in keys.items()}
    return netsim.run("circle_120m", out=directory, overrides=overrides)


def copy_run(run, directory, seed=1, bits=8, **columns):
    """Copy `run`, replacing `columns` of `rounds`, the seed and the bit width."""
    shutil.copytree(run.path, directory)
    (part,) = (directory / "rounds.parquet").iterdir()
    table = pq.read_table(part)
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values, "float64"))
    pq.write_table(table, part)
    text = (directory / "scenario.toml").read_text().replace("seed = 1\n", f"seed = {seed}\n")
    (directory / "scenario.toml").write_text(text.replace("\nbits = 8\n", f"\nbits = {bits}\n"))
    return directory


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def get_rectangles(collection):
    """Return (left, bottom, right, top) of each rectangle."""
    return np.array([path.get_extents().extents for path in collection.get_paths()]).reshape(-1, 4)


def get_svg_text(figure):
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    root = ElementTree.fromstring(svg.getvalue())
    return " | ".join(node.text or "" for node in root.iterfind(".//{*}text"))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two fast devices, and two that miss the deadline and empty their batteries."""
    groups = {"fast": {"count": 2}, "slow": {"count": 2, "slowdown": 1e5, "battery_j": 0.003}}
    return simulate(
        tmp_path_factory.mktemp("plots") / "run",
        devices__groups=groups,
        scheduling__deadline_s=0.02,
    )


@pytest.fixture
def seeded_runs(run, tmp_path):
    """Two seeds at 8 bits, one of them not evaluated in round 3, and one seed at 2 bits."""
    return [
        copy_run(run, tmp_path / "a", accuracy=[0.2, 0.6, 0.9], end_s=[1, 2, 3], energy_j=[2] * 3),
        copy_run(
            run, tmp_path / "b", 2, accuracy=[0.4, 0.8, None], end_s=[3, 4, 5], energy_j=[4] * 3
        ),
        copy_run(run, tmp_path / "c", 1, 2, accuracy=[None, None, 0.5], end_s=[1, 2, 3]),
    ]


@pytest.mark.parametrize(
    ("x", "expected", "unit"),
    [("round", [1, 2], "Round"), ("time_s", [2, 3], "(s)"), ("energy_j", [3, 6], "(J)")],
)
def test_mean_curve_uses_rounds_evaluated_by_all_seeds(seeded_runs, x, expected, unit):
    figure = plots.accuracy(seeded_runs, x)
    (axes,) = figure.axes
    mean, single = axes.lines
    assert (list(mean.get_xdata()), list(mean.get_ydata())) == (expected, approx([30, 70]))
    assert list(single.get_ydata()) == [50]
    assert [len(line) for line in axes.collections[0].get_segments()] == [3, 2]
    assert get_legend_labels(figure) == ["uplink bits 8 (2 seeds)", "uplink bits 2 (1 seed)"]
    assert axes.get_xlabel().endswith(unit) and axes.get_ylabel().endswith("(%)")


def test_band_is_student_interval(seeded_runs):
    (band,) = plots.accuracy(seeded_runs, band=True).axes[0].collections
    assert get_rectangles(band)[0] == approx([1, 30 - 127.062, 2, 70 + 127.062], rel=1e-4)


def test_front_states_omitted_setting_count(seeded_runs):
    figure = plots.pareto_front(seeded_runs, 0.6)
    (axes,) = figure.axes
    assert axes.lines[-1].get_xydata().tolist() == [[3, 6]]
    assert "Not drawn: 1 of 2 settings" in figure.get_suptitle().replace("\n", " ")
    with pytest.raises(plots.NothingToPlot, match="not reached"):
        plots.pareto_front(seeded_runs, 0.85)


def test_against_sorts_key_values(seeded_runs):
    line = plots.against(seeded_runs, "uplink.bits").axes[0].containers[0].lines[0]
    assert line.get_xydata() == approx(np.array([[2, 50], [8, 85]]))


def test_breakdowns_show_mean_round(run, tmp_path):
    runs = [
        copy_run(run, tmp_path / "a", downlink_s=[1, 2, 3], compute_s=[4, 4, 4]),
        copy_run(run, tmp_path / "b", 2, downlink_s=[4, 4, 4], compute_s=[6, 6, 6]),
        copy_run(run, tmp_path / "c", 1, 2, downlink_s=[1, 1, 1], compute_s=[2, 2, 2]),
    ]
    (axes,) = plots.latency_by_phase(runs).axes
    assert [(bar.get_x(), bar.get_width()) for bar in axes.containers[1]] == [(3, 5), (1, 2)]
    assert axes.get_xlabel() == "Latency (s)"
    (axes,) = plots.energy_by_kind(run).axes
    expected_mj = 1000 * run.devices[["compute_j", "tx_j", "rx_j", "idle_j"]].sum() / 3
    assert [bar.get_width() for bar in axes.patches] == approx(expected_mj.tolist())
    assert axes.get_xlabel().endswith("(mJ)")


def test_error_plots_omit_null_and_zero_errors(run, tmp_path):
    errors = {"mse_predicted": [1, None, 300], "mse_measured": [2, 0, 400]}
    directory = copy_run(run, tmp_path / "a", **errors)
    points = plots.error_against_prediction(directory).axes[0].lines[0]
    assert points.get_xydata().tolist() == [[1, 2], [300, 400]]
    assert plots.error_by_round(directory).axes[0].lines[0].get_xydata().tolist() == [
        [1, 2],
        [3, 400],
    ]


def test_at_most_twelve_settings_are_colored(run, tmp_path):
    runs = [
        copy_run(run, tmp_path / str(bits), 1, bits, accuracy=[bits / 20] * 3)
        for bits in range(1, 16)
    ]
    figure = plots.accuracy(runs)
    assert get_legend_labels(figure)[::11] == ["uplink bits 1", "uplink bits 15"]
    assert get_legend_labels(figure)[-1] == "3 other settings"
    assert len({line.get_marker() for line in figure.axes[0].lines}) == 12
    chosen = plots.accuracy(runs, settings=["uplink.bits=4"])
    assert get_legend_labels(chosen) == ["uplink bits 4", "14 other settings"]


def test_timeline_matches_round_phases_and_device_times(run):
    figure = plots.timeline(run, round=1)
    rectangles = {
        collection.get_label(): get_rectangles(collection)
        for collection in figure.axes[0].collections
    }
    row = run.rounds.iloc[0]
    server = {phase: rectangles[phase][0, [0, 2]] for phase in ("downlink", "compute", "uplink")}
    assert server["downlink"] == approx([0, 1000 * row["downlink_s"]])
    assert server["compute"] == approx([1000 * row["downlink_s"], 20])  # up to the deadline
    end_ms = 1000 * row["latency_s"]
    assert server["uplink"] == approx([end_ms - 1000 * row["uplink_s"], end_ms])
    computed_ms = 1000 * run.devices.query("round == 1")["compute_s"].sort_values()
    assert rectangles["compute"][1:, 2] - rectangles["compute"][1:, 0] == approx(
        computed_ms.to_numpy()
    )
    assert len(rectangles["uplink"]) == 1 + len(run.blocks.query("round == 1"))
    assert "deadline" in get_legend_labels(figure)


def test_timeline_shows_computation_from_earlier_round(tmp_path):
    keys = {"aggregation__mode": "buffered", "aggregation__buffer_size": 1, "devices__slowdown": 9}
    run = simulate(tmp_path, **keys)
    still_computing = run.devices.query("round == 1 and status == 'computing'")
    rectangles = {
        collection.get_label(): collection
        for collection in plots.timeline(run, round=2).axes[0].collections
    }
    assert (get_rectangles(rectangles["compute"])[1:, 0] == 0).sum() == len(still_computing) > 0


def test_resource_grid_draws_each_grant_in_full_band(run):
    (axes,) = plots.resource_grid(run, round=2).axes
    grants = run.blocks.query("round == 2").sort_values(["start_s", "first_rb"])
    grants["start_ms"] = 1000 * (grants["start_s"] - grants["start_s"].min())
    expected = [
        [g.start_ms, g.first_rb, g.start_ms + 0.5 * g.slots, g.first_rb + g.rb_count]
        for g in grants.itertuples()
    ]
    factor = 1000 if "µs" in axes.get_xlabel() else 1
    assert get_rectangles(axes.collections[0]) == approx(
        np.array(expected) * [factor, 1, factor, 1]
    )
    assert axes.get_ylim() == (0, 51)


@pytest.mark.parametrize("scheme", ["ofdma", "aircomp"])
def test_round_plots_draw_all_rectangles_of_each_device(tmp_path, scheme):
    run = simulate(tmp_path, uplink__scheme=scheme)
    grants = run.blocks.query("round == 1").sort_values(["start_s", "first_rb"])
    (axes,) = plots.resource_grid(run, round=1).axes
    _, low, _, high = get_rectangles(axes.collections[0]).T
    assert (high - low).tolist() == grants["rb_count"].tolist() and axes.get_ylim() == (0, 51)
    phases = {item.get_label(): item for item in plots.timeline(run, round=1).axes[0].collections}
    device_bar_count = len(phases["uplink"].get_paths()) - 1
    if scheme == "aircomp":
        assert high.max() < 51 and device_bar_count == 4
    else:
        colors = map(tuple, axes.collections[0].get_facecolor())
        assert device_bar_count == len(grants) > 4
        assert len(set(zip(grants["device"], colors, strict=True))) == 4


def test_device_plots_match_devices_table(run):
    last = run.devices.query("round == 3")
    figure = plots.device_map(run)
    assert figure.axes[0].lines[0].get_xydata() == approx(last[["x_m", "y_m"]][:2].to_numpy())
    assert figure.axes[0].lines[-1].get_xydata().tolist() == [[0, 0]]
    assert get_legend_labels(figure) == ["fast (2)", "dead (2)", "server"]

    slow_median = plots.batteries(run).axes[0].lines[-1]
    assert list(slow_median.get_xdata()) == run.rounds["end_s"].tolist()
    assert slow_median.get_ydata()[-1] == 0

    figure = plots.participation(run)
    assert get_legend_labels(figure)[0] == "uploaded" and get_legend_labels(figure)[-1] == "dead"
    assert figure.axes[0].patches[0].get_data().values.tolist() == [2, 2, 2]
    assert figure.axes[0].patches[-1].get_data().values.tolist() == [4, 4, 4]


def test_device_rounds_matches_devices_table(run):
    devices = run.devices.set_index(["device", "round"])
    power_dbm = plots.device_rounds(run, "tx_power_w").axes[0].images[0].get_array()
    assert power_dbm.shape == (4, 3) and power_dbm.mask[2:].all()
    assert 10 ** (power_dbm[1, 2] / 10) == approx(1000 * devices.loc[(1, 3), "tx_power_w"])

    figure = plots.device_rounds(run, rounds=[3, 1])
    colors = [to_rgb(patch.get_facecolor()) for patch in figure.legends[0].get_patches()]
    colors = dict(zip(get_legend_labels(figure), colors, strict=True))
    expected = [[colors[devices.loc[(k, n), "status"]] for n in (1, 3)] for k in range(4)]
    assert np.asarray(figure.axes[0].images[0].get_array()) == approx(np.array(expected))
    assert figure.axes[0].xaxis.get_major_formatter()(2, 0) == "3"


def test_device_rounds_shows_selected_devices_of_large_population(tmp_path):
    run = simulate(
        tmp_path, devices__count=1000, scheduling__policy="random", scheduling__devices_per_round=2
    )
    selected = sorted(set(run.devices.query("status == 'uploaded'")["device"]))
    figure = plots.device_rounds(run, "frequency_ghz")
    formatter = figure.axes[0].yaxis.get_major_formatter()
    assert [int(formatter(index, 0)) for index in range(len(selected))] == selected
    assert figure.axes[0].images[0].get_array().count() == 6
    assert f"{len(selected)} of 1,000 devices" in figure.get_suptitle()


def test_against_plots_cost_to_target(seeded_runs):
    figure = plots.against(seeded_runs, "uplink.bits", "time_s", target=0.5)
    assert figure.axes[0].containers[0].lines[0].get_xydata().tolist() == [[2, 3], [8, 3]]
    figure = plots.against(seeded_runs, "uplink.bits", "time_s")
    assert figure.axes[0].containers[0].lines[0].get_xydata().tolist() == [[2, 3], [8, 4]]


@pytest.mark.parametrize("second_end_s", [1.01, 3])
def test_front_error_bars_are_inside_axes(run, tmp_path, second_end_s):
    runs = [
        copy_run(run, tmp_path / "a", 1, end_s=[1] * 3),
        copy_run(run, tmp_path / "b", 2, end_s=[second_end_s] * 3),
        copy_run(run, tmp_path / "c", 1, 2, end_s=[300] * 3),
    ]
    (axes,) = plots.pareto_front(runs).axes
    (((low, _), (high, _)),) = axes.collections[0].get_segments()
    mean, half_width = (1 + second_end_s) / 6, 12.7062 * (second_end_s - 1) / 6
    assert (low, high) == approx((max(0, mean - half_width), mean + half_width), rel=1e-4)
    assert axes.get_xlim()[0] <= low and axes.get_xlim()[1] > max(high, 100)
    assert axes.get_xscale() == ("log" if low > 0 else "linear")


@pytest.fixture(scope="module")
def long_named_runs(run, tmp_path_factory):
    """Three settings with every column that a plot needs, and long names."""
    directory = tmp_path_factory.mktemp("long")
    columns = {"accuracy": [0.2, 0.5, 0.9], "mse_predicted": [1, 2, 3], "mse_measured": [1, 2, 4]}
    return [
        copy_run(
            run, directory / f"{'WIDE letters and many words ' * 3}{index}", 1, bits, **columns
        )
        for index, bits in enumerate((2, 2, 8))
    ]


def draw_plot(name, runs, **options):
    arguments = ["uplink.bits"] if name == "against" else []
    if name in ("accuracy", "pareto_front", "latency_by_phase", "energy_by_kind", "error_by_round"):
        runs = runs[:2]  # a repeated seed, so that the settings are labeled by directory
    return getattr(plots, name)(runs, *arguments, **options)


@pytest.mark.parametrize("name", PLOT_NAMES)
def test_paper_style_fits_column_with_truetype_fonts(long_named_runs, name):
    with matplotlib.style.context("netsim.paper"):
        figure = draw_plot(name, long_named_runs)
        figure.savefig(pdf := io.BytesIO(), format="pdf")
        figure.draw_without_rendering()  # lay out with the font metrics that measure it
        left, bottom, right, top = figure.get_tightbbox().extents
    assert b"/MediaBox [ 0 0 252 " in pdf.getvalue()  # 3.5 inches
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()
    assert min(left, bottom) >= 0 and right <= 3.5 and top <= figure.get_figheight()


@pytest.mark.parametrize("name", PLOT_NAMES)
def test_plot_draws_only_in_given_axes(long_named_runs, name):
    figure = Figure(figsize=(9, 4))
    other_axes, axes = figure.subplots(1, 2)
    assert draw_plot(name, long_named_runs, ax=axes, labels={"title": "Mine"}) is figure
    assert axes.has_data() and axes.get_xlabel() and axes.get_title() == "Mine"
    assert not (other_axes.has_data() or figure.legends or figure.get_suptitle())
    assert figure.get_size_inches().tolist() == [9, 4]


def test_legend_is_below_given_axes_with_layout_engine(seeded_runs):
    axes = Figure(layout="constrained").subplots()
    plots.accuracy(seeded_runs, ax=axes).draw_without_rendering()
    legend = axes.get_legend().get_window_extent()
    assert 0 <= legend.y0 < legend.y1 <= axes.xaxis.label.get_window_extent().y0


def test_plots_follow_rcparams_and_leave_them_unchanged(seeded_runs):
    style = {"figure.figsize": (5, 2), "font.size": 14, "lines.linewidth": 4, "axes.grid": True}
    style["axes.prop_cycle"] = matplotlib.cycler(color=["red", "green"], linestyle=[":", "-."])
    with matplotlib.rc_context(style):
        expected = dict(matplotlib.rcParams.items())
        figure = plots.accuracy(seeded_runs)
        assert dict(matplotlib.rcParams.items()) == expected
    lines = [(line.get_color(), line.get_ls(), line.get_lw()) for line in figure.axes[0].lines]
    assert lines == [("red", ":", 4), ("green", "-.", 4)]
    assert figure.get_figwidth() == 5 and figure.legends[0].get_texts()[0].get_size() == 14


def test_labels_replace_texts(seeded_runs):
    labels = {"uplink.bits=8": "$b = 8$", "target": "Goal", "Round": "Iteration", "title": ""}
    figure = plots.accuracy(seeded_runs, target=0.5, labels=labels)
    assert get_legend_labels(figure) == ["$b = 8$", "uplink bits 2 (1 seed)", "Goal"]
    assert (figure.axes[0].get_xlabel(), figure.get_suptitle()) == ("Iteration", "")


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"uplink.scheme": "ofdma", "channel.noise_dbm": -30.0}, "OFDMA, noise −30 dBm"),
        (
            {"channel.noise_dbm": None, "control.noise_dbm": 0},
            "channel noise none, control noise 0 dBm",
        ),
        ({"devices.groups.slow.count": 5, "model.spiking": False}, "slow count 5, spiking false"),
        (
            {"devices.frequency_ghz": "deadline", "uplink.scheme": "my.py:X"},
            "clock deadline, uplink my.py:X",
        ),
    ],
)
def test_settings_have_readable_names(row, expected):
    assert display_names.describe_setting(row, list(row)) == expected


def test_user_names_are_drawn_literally(run, tmp_path):
    positions = ([100, 0, 20], [140, 0, 20], [120, 40, 20])
    cells = {
        name: {"position_m": position} for name, position in zip(NAMES, positions, strict=True)
    }
    groups = {name: {"count": 4} for name in NAMES}
    named = simulate(tmp_path / "cells", cells=cells, devices__groups=groups, devices__count=12)
    copies = [
        copy_run(run, tmp_path / name.partition("/")[0], accuracy=[0.5] * 3) for name in NAMES
    ]
    for plot in (plots.device_map, plots.resource_grid, plots.batteries):
        texts = get_svg_text(plot(named))
        assert [name for name in NAMES if name not in texts] == []
    for plot in (plots.accuracy, plots.latency_by_phase, plots.pareto_front):
        texts = get_svg_text(plot(copies))
        assert [name for name in NAMES if name.partition("/")[0] not in texts] == []
    assert NAMES[1] in get_svg_text(plots.timeline(copies, run=NAMES[1]))


def test_missing_data_raises_nothing_to_plot(tmp_path):
    ideal = simulate(tmp_path, uplink__scheme="ideal", devices__battery_j="none")
    for plot, cause in [
        (plots.accuracy, "training is off"),
        (plots.resource_grid, "uplink is ideal"),
        (plots.error_by_round, "uplink is ideal"),
        (plots.error_against_prediction, "AirComp and training"),
        (plots.batteries, "unlimited"),
    ]:
        with pytest.raises(plots.NothingToPlot, match=cause):
            plot(ideal)
    assert "uplink" not in get_legend_labels(plots.timeline(ideal))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: plots.accuracy(run, "time"), "x is 'time'"),
        (lambda run: plots.accuracy(run, target=90), "target accuracy is 90"),
        (lambda run: plots.timeline(run, round=0), "round is 0"),
        (lambda run: plots.timeline(run, ax=[]), "expected one matplotlib Axes"),
        (lambda run: plots.timeline(run, labels=["a"]), "expected a dict"),
        (lambda run: plots.resource_grid(run, cell="east"), "cell is 'east'"),
        (lambda run: plots.device_rounds(run, "clock"), "column is 'clock'"),
        (lambda run: plots.device_rounds(run, rounds=2), "rounds is 2"),
        (lambda run: plots.device_rounds(run, rounds=range(3)), "round is 0"),
        (lambda run: plots.device_map(run, round=4), "1 to 3"),
        (lambda run: plots.batteries(run, run="other"), "no run 'other'"),
        (lambda run: plots.latency_by_phase(run, settings=["other"]), "expected labels among"),
        (lambda run: plots.against(run, "uplink.bits"), "does not vary"),
    ],
)
def test_invalid_input_raises_input_error(run, call, message):
    with pytest.raises(InputError, match=message):
        call(run)


def test_figure_displays_in_notebook_without_pyplot_or_torch(run):
    code = (
        "import sys, netsim\n"
        "assert netsim.plots.device_map(sys.argv[1])._repr_png_().startswith(b'\\x89PNG')\n"
        "assert not {'matplotlib.pyplot', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, run.path], check=True)


def test_accuracy_cost_script_saves_two_figures(run, seeded_runs, tmp_path, capsys):
    main = runpy.run_path(str(Path(__file__).parents[2] / "analysis/accuracy_cost.py"))["main"]
    main([*map(str, seeded_runs), "--out", str(tmp_path / "figures")])
    assert capsys.readouterr().out.splitlines()[1].split() == [
        "uplink.bits=8",
        "2",
        "0.85",
        "4.0",
        "9.000000",
    ]
    images = [path.read_bytes() for path in (tmp_path / "figures").glob("accuracy_*.png")]
    assert len(set(images)) == 2 and all(image.startswith(b"\x89PNG") for image in images)
    with pytest.raises(SystemExit, match="2"):
        main([str(run.path), "--out", str(tmp_path / "none")])
    assert "training is off" in capsys.readouterr().err
