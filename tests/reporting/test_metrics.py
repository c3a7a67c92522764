"""Metrics of synthetic traces, whose expected values follow by hand calculation."""

import json
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tomli_w
from pytest import approx
from scipy.stats import ttest_rel

import netsim
from netsim import InputError, metrics
from netsim.storage.schemas import TABLES, get_schema

T_95 = {1: 12.7062, 2: 4.30265}  # Student's two-sided quantiles, by degrees of freedom
PHASE_FRACTIONS = {"downlink_s": 0.25, "compute_s": 0.5, "uplink_s": 0.25}
ENERGY_FRACTIONS = {"compute_j": 0.5, "tx_j": 0.25, "rx_j": 0.125, "idle_j": 0.125}


def write_run(
    directory,
    accuracy,
    *,
    seed=1,
    round_s=2.0,
    round_j=8.0,
    uploads=None,
    samples=(5, 5),
    events=(),
    end_reason="rounds",
    status="finished",
    **uplink_config,
):
    """Write one round per `accuracy`. `uploads` lists each round's senders. The server uses 1 J."""
    device_ids = range(len(samples))
    rows = {name: [] for name in TABLES}
    for number, value in enumerate(accuracy, 1):
        senders = device_ids if uploads is None else uploads[number - 1]
        rows["rounds"].append(
            {"round": number, "end_s": number * round_s, "latency_s": round_s, "accuracy": value}
            | dict.fromkeys(("control_s", "design_s", "backhaul_s"), 0.0)
            | {name: fraction * round_s for name, fraction in PHASE_FRACTIONS.items()}
            | {"energy_j": round_j, "server_j": 1.0, "backhaul_j": 0.5}
            | {"participants": len(senders), "alive": len(samples)}
        )
        rows["devices"] += [
            {"round": number, "device": k, "samples": samples[k]}
            | {"status": "uploaded" if k in senders else "idle"}
            | {
                name: fraction * round_j / len(samples)
                for name, fraction in ENERGY_FRACTIONS.items()
            }
            for k in device_ids
        ]
    rows["events"] = [
        {"time_s": time_s, "round": math.ceil(time_s / round_s), "kind": kind, "device": k}
        for time_s, kind, k in events
    ]
    for name, table_rows in rows.items():
        (directory / f"{name}.parquet").mkdir(parents=True)
        table = pa.Table.from_pylist(table_rows, get_schema(name))
        pq.write_table(table, directory / f"{name}.parquet" / "part-0.parquet")
    info = {"status": status, "end_reason": end_reason if status == "finished" else None}
    (directory / "run.json").write_text(json.dumps(info))
    (directory / "scenario.toml").write_text(tomli_w.dumps({"seed": seed, "uplink": uplink_config}))
    return directory


def write_seeds(directory, curves, **options):
    return [
        write_run(directory / f"{options.get('scheme')}-{seed}", curve, seed=seed, **options)
        for seed, curve in enumerate(curves, 1)
    ]


def test_to_target_uses_first_evaluation_of_streak(tmp_path):
    # Evaluated in rounds 2, 4, 6, 8 and 9: at the target, under it, and then three times at it.
    run = write_run(tmp_path, [None, 0.8, None, 0.7, None, 0.8, None, 0.9, 0.85])
    costs = ["rounds", "time_s", "energy_j", "total_j"]
    assert metrics.to_target(run, 0.8)[costs].iloc[0].tolist() == [2, 4, 16, 19]
    for hold in (2, 3):
        assert metrics.to_target(run, 0.8, hold=hold)[costs].iloc[0].tolist() == [6, 12, 48, 57]
    missed = metrics.to_target(run, 0.8, hold=4).iloc[0]
    assert not missed["reached"] and missed[costs].isna().all() and missed["stopped"] == "rounds"


def test_streak_does_not_span_runs(tmp_path):
    runs = write_seeds(tmp_path, [[0.1, 0.9], [0.9, 0.1]])
    assert metrics.to_target(runs, 0.9, hold=2)["reached"].tolist() == [False, False]


def test_target_mean_is_null_unless_all_seeds_reach_target(tmp_path):
    runs = write_seeds(tmp_path, [[0.9], [0.1, 0.9], [0.1, 0.1, 0.9]], scheme="reliable")
    runs += write_seeds(
        tmp_path, [[0.9], [0.1], [0.2]], scheme="unreliable", end_reason="batteries"
    )
    reliable, unreliable = metrics.target_summary(runs, 0.9).to_dict("records")
    assert (reliable["setting"], reliable["reached"], reliable["share"]) == (
        "scheme=reliable",
        3,
        1,
    )
    half_width = T_95[2] * 2 / math.sqrt(3)  # the times are 2, 4 and 6 s
    assert [reliable[f"time_s{end}"] for end in ("", "_low", "_high")] == approx(
        [4, 4 - half_width, 4 + half_width], rel=1e-4
    )
    assert (unreliable["seeds"], unreliable["reached"], unreliable["stopped"]) == (
        3,
        1,
        "batteries (2 runs)",
    )
    assert unreliable["share"] == approx(1 / 3)
    assert np.isnan([unreliable["time_s"], unreliable["energy_j"], unreliable["rounds_low"]]).all()
    assert metrics.pareto_front(runs, 0.9)["on_front"].tolist() == [True, False]


def test_cheapest_applies_time_limit_and_min_share(tmp_path):
    runs = write_seeds(tmp_path, [[0.9], [0.1, 0.9]], scheme="fast", round_s=1.0, round_j=10.0)
    runs += write_seeds(tmp_path, [[0.9], [0.9]], scheme="low-energy", round_s=5.0, round_j=6.0)
    runs += write_seeds(tmp_path, [[0.9], [0.1] * 7], scheme="unreliable", round_s=1.0, round_j=1.0)

    def rank_settings(**options):
        ranking = metrics.cheapest(runs, 0.9, **options)
        return list(zip(ranking["uplink.scheme"], ranking["energy_j"], strict=True))

    assert rank_settings() == [("low-energy", 6), ("fast", 15)]
    assert rank_settings(cost="time_s") == [("fast", 15), ("low-energy", 6)]
    assert rank_settings(within_s=2.0) == [("fast", 15)]
    assert rank_settings(within_s=1.5) == []  # the mean time is 1.5 s, but one seed takes 2
    # Its one success cost 1 J, and the 7 J of the seed that missed.
    assert rank_settings(min_share=0.5) == [("low-energy", 6), ("unreliable", 8), ("fast", 15)]
    assert rank_settings(min_share=0.5, within_s=1.5) == [("unreliable", 8), ("fast", 30)]


def test_breakdowns_handle_different_round_counts(tmp_path):
    runs = write_seeds(tmp_path, [[None] * 2, [None] * 5])
    latency = metrics.latency_by_phase(runs)
    assert latency[["compute_s", "uplink_s", "latency_s"]].values.tolist() == [
        [2, 1, 4],
        [5, 2.5, 10],
    ]
    assert metrics.latency_by_phase(runs, per_round=True)["compute_s"].tolist() == [1, 1]
    columns = [*ENERGY_FRACTIONS, "energy_j", "server_j", "backhaul_j", "total_j"]
    assert metrics.energy_by_kind(runs)[columns].iloc[1].tolist() == [
        20,
        10,
        5,
        5,
        40,
        5,
        2.5,
        47.5,
    ]
    assert metrics.energy_by_kind(runs, per_round=True)["tx_j"].tolist() == [2, 2]


def test_lifetime_counts_simultaneously_dead_devices(tmp_path):
    events = [(0.5, "death", 0), (2.5, "wake", 0), (3.0, "death", 1), (5.0, "death", 2)]
    events += [(5.5, "select", 3), (7.0, "death", 0)]
    limited = write_run(tmp_path / "limited", [None] * 4, samples=[5] * 4, events=events)
    unlimited = write_run(tmp_path / "unlimited", [None], seed=2)
    first, second = (row for _, row in metrics.lifetime([limited, unlimited]).iterrows())
    columns = ["first_death_s", "first_death_round", "half_dead_s", "half_dead_round"]
    assert first[columns].tolist() == [0.5, 1, 5.0, 3]
    assert pd.isna(first["all_dead_s"])  # four deaths, but device 3 stays alive
    assert second[columns].isna().all() and second["observed_s"] == 2
    assert metrics.lifetime(unlimited)[columns].isna().all(axis=None)


def test_fairness_excludes_devices_without_data(tmp_path):
    uploads = [[0, 1], [0], [0]]
    skewed = write_run(tmp_path / "a", [None] * 3, samples=[5, 5, 5, 0], uploads=uploads)
    no_uploads = write_run(tmp_path / "b", [None], seed=2, uploads=[[]])
    first, second = metrics.fairness([skewed, no_uploads]).to_dict("records")
    assert first["jain"] == approx(4**2 / (3 * (9 + 1 + 0)))
    assert (first["devices"], first["min_uploads"], first["max_uploads"]) == (3, 0, 3)
    assert first["never_share"] == approx(1 / 3)
    assert math.isnan(second["jain"]) and second["never_share"] == 1


def test_front_excludes_settings_without_uploads(tmp_path):
    costs = {"fast": (1.0, 9.0), "low-energy": (4.0, 2.0), "dominated": (4.0, 3.0)}
    runs = [
        write_run(tmp_path / name, [None] * 2, round_s=time_s, round_j=energy_j, scheme=name)
        for name, (time_s, energy_j) in costs.items()
    ]
    runs.append(
        write_run(tmp_path / "x", [None], round_s=0.1, round_j=0.1, uploads=[[]], scheme="x")
    )
    front = metrics.pareto_front(runs)
    assert front["on_front"].tolist() == [True, True, False, False]
    assert front["energy_j"].tolist() == [9, 2, 3, 0.1]


def test_front_ignores_rounding_error(tmp_path):
    low_energy = write_run(tmp_path / "a", [None], round_s=0.7, round_j=1.0, scheme="low-energy")
    high_energy = write_run(
        tmp_path / "b", [None] * 3, round_s=0.7, round_j=9.0, scheme="high-energy"
    )
    front = metrics.pareto_front([low_energy, high_energy])
    assert front["time_s"][1] < front["time_s"][0]  # in the last bit
    assert front["on_front"].tolist() == [True, False]


def test_unlimited_battery_is_not_pooled_with_inherited_battery(tmp_path):
    runs = []
    for seed, group_config in enumerate([{}, {"battery_j": 5.0}, {"battery_j": "none"}]):
        runs.append(write_run(tmp_path / str(seed), [0.5]))
        devices = {"battery_j": 5.0, "groups": {"old": {"count": 2, **group_config}}}
        (runs[-1] / "scenario.toml").write_text(tomli_w.dumps({"seed": seed, "devices": devices}))
    means = metrics.mean_ci(runs)
    assert means[["setting", "seeds"]].values.tolist() == [
        ["battery_j=5", 2],
        ["battery_j=none", 1],
    ]


def test_non_dominated_keeps_ties_and_excludes_nulls():
    frame = pd.DataFrame({"cost": [1, 1, 2, 2, 0], "gain": [5, 5, 5, 6, None]}, index=list("abcde"))
    is_optimal = metrics.non_dominated(frame, minimise="cost", maximise="gain")
    assert list(frame.index[is_optimal]) == ["a", "b", "d"]


def test_unset_key_is_a_setting_and_single_seed_has_no_interval(tmp_path):
    runs = write_seeds(tmp_path, [[0.5], [0.7]], resource_blocks="none")
    runs.append(write_run(tmp_path / "narrow", [0.4], resource_blocks=10))
    unset, narrow = metrics.mean_ci(runs, "accuracy").to_dict("records")
    assert (unset["setting"], narrow["setting"]) == ("resource_blocks=none", "resource_blocks=10")
    assert (unset["seeds"], unset["accuracy"]) == (2, approx(0.6))
    assert unset["accuracy_high"] == approx(0.6 + T_95[1] * 0.1, rel=1e-4)
    assert narrow["accuracy"] == 0.4 and math.isnan(narrow["accuracy_low"])


def test_paired_differences_match_scipy_paired_t_test(tmp_path):
    base, better = [0.2, 0.5, 0.8], [0.23, 0.52, 0.84]
    runs = write_seeds(tmp_path, [[value] for value in base], scheme="base")
    # In another order, and with a seed that the baseline lacks.
    runs += write_seeds(tmp_path, [[value] for value in [*better, 0.0]], scheme="better")[::-1]
    (row,) = metrics.paired_differences(runs, "scheme=base", confidence=0.9).to_dict("records")
    expected = ttest_rel(better, base).confidence_interval(0.9)
    assert (row["setting"], row["baseline"]) == ("scheme=better", "scheme=base")
    assert (row["seeds"], row["unpaired"], row["time_s"], row["time_s_high"]) == (3, 1, 0, 0)
    assert (row["accuracy"], row["accuracy_low"], row["accuracy_high"]) == approx((0.03, *expected))


def test_paired_differences_match_baselines_on_other_keys():
    frame = pd.DataFrame(
        {"setting": f"{method} {noise}", "a.method": method, "b.noise": noise, "seed": seed}
        | {"value": offset + 10 * seed + (method == "new") * gain}
        for method in ("old", "new")
        for noise, offset, gain in ((None, 100, 1), (-30, 200, 2), (-10, 300, 3))
        for seed in (1, 2)
        if (method, noise) != ("old", -10)
    )
    result = metrics.paired_differences(frame, {"a.method": "old"})
    assert result["baseline"].tolist()[:2] == ["old None", "old -30"]
    assert result["value"].tolist() == approx([1, 2, math.nan], nan_ok=True)
    assert result[["seeds", "unpaired"]].values.tolist() == [[2, 0], [2, 0], [0, 2]]
    result = metrics.paired_differences(frame, {"b.noise": "none"})
    assert result["value"].tolist() == [100, 101, 202]


def test_paired_difference_is_null_if_any_pair_lacks_the_value(tmp_path):
    runs = write_seeds(tmp_path, [[0.1, 0.9], [0.2]], scheme="base")
    runs += write_seeds(tmp_path, [[0.9, 0.9], [0.9, 0.9]], scheme="new")
    runs += write_seeds(tmp_path, [[0.9]], scheme="failed", status="failed")
    curves = metrics.paired_differences(metrics.learning_curves(runs[:4]), "scheme=base")
    assert curves["round"].tolist() == [1, 2]
    assert curves["accuracy"].tolist() == approx([0.75, math.nan], nan_ok=True)
    costs = metrics.paired_differences(metrics.to_target(runs[:4], 0.9), "scheme=base")
    assert costs["time_s"].isna().all() and costs["reached"].tolist() == [0.5]
    assert metrics.paired_differences(runs, "scheme=base")["seeds"].tolist() == [2, 0]
    assert (
        metrics.paired_differences(runs, "scheme=failed")["accuracy"].isna().tolist() == [True] * 2
    )
    assert metrics.paired_differences(runs[0], "base-1").empty


def test_control_energy_is_null_unless_every_round_recorded_it(tmp_path):
    runs = write_seeds(tmp_path, [[None] * 2] * 2)
    for run, values in zip(runs, ([1.0] * 4, [None, None, 1.0, 1.0]), strict=True):
        table = pq.read_table(part := run / "devices.parquet" / "part-0.parquet")
        index = table.column_names.index("control_j")
        pq.write_table(table.set_column(index, "control_j", pa.array(values)), part)
    assert metrics.energy_by_kind(runs)["control_j"].tolist() == approx([4, math.nan], nan_ok=True)


def test_mean_curve_is_null_after_shortest_run(tmp_path):
    runs = write_seeds(tmp_path, [[0.2, None, 0.4, 0.9], [0.4, None, 0.6]])
    curve = metrics.mean_ci(metrics.learning_curves(runs), ["accuracy", "energy_j"])
    assert curve["round"].tolist() == [1, 3, 4]
    assert curve["accuracy"].tolist() == approx([0.3, 0.5, math.nan], nan_ok=True)
    assert curve["energy_j"].tolist()[:2] == [8, 24]


def test_duplicate_seed_is_not_pooled(tmp_path):
    run, copy = (write_run(tmp_path / name / "run", [0.5]) for name in ("first", "copy"))
    assert len(metrics.totals([run, str(run), netsim.load(run)])) == 1
    means = metrics.mean_ci([run, copy])
    assert means[["setting", "seeds"]].values.tolist() == [["first/run", 1], ["copy/run", 1]]
    with pytest.raises(InputError, match="not independent"):
        metrics.mean_ci([run, copy], by=[])


def test_unfinished_run_uses_complete_rounds_and_is_excluded_from_means(tmp_path):
    finished = write_run(tmp_path / "finished", [0.2, 0.8])
    running = write_run(tmp_path / "running", [0.3, 0.9], seed=2, status="running")
    part = running / "rounds.parquet" / "part-0.parquet"
    pq.write_table(pq.read_table(part).slice(0, 1), part)  # `devices` is a round ahead
    assert metrics.energy_by_kind(running)["compute_j"].tolist() == [4]
    assert metrics.to_target([finished, running], 0.8)["stopped"].iloc[1] == "running"
    means = metrics.mean_ci([finished, running])
    assert means[["seeds", "unfinished", "accuracy"]].values.tolist() == [[1, 1, 0.8]]


def test_run_without_rounds_or_training_gives_nulls(tmp_path):
    empty = write_run(tmp_path / "empty", [], status="interrupted")
    for metric, column in [
        (metrics.totals, "energy_j"),
        (metrics.latency_by_phase, "latency_s"),
        (metrics.energy_by_kind, "compute_j"),
        (metrics.lifetime, "observed_s"),
        (metrics.fairness, "jain"),
        (metrics.pareto_front, "time_s"),
    ]:
        assert metric(empty)[column].isna().tolist() == [True]
    assert metrics.cheapest(empty, 0.5).empty and metrics.learning_curves(empty).empty
    untrained = write_run(tmp_path / "untrained", [None], seed=2)
    stopped = metrics.to_target([empty, untrained], 0.5)["stopped"]
    assert stopped.tolist() == ["interrupted", "no training"]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("metrics")
    (directory / "plugin.py").write_text("def broken(h):\n    raise ValueError('no beam')\n")
    (directory / "study.toml").write_text(
        'base = "circle_120m"\nseeds = [1, 2]\nrounds = 3\n"training.enabled" = false\n'
        '"devices.count" = 3\n'
        '[cases.digital.grid]\n"uplink.scheme" = ["ofdma"]\n'
        '"uplink.resource_blocks" = ["none", 5]\n'
        '[cases.broken.grid]\n"uplink.beamformer" = ["plugin.py:broken"]\n'
    )
    with pytest.warns(RuntimeWarning, match="2 of 6 runs failed"):
        netsim.sweep(directory / "study.toml", out=directory / "sweep", jobs=1)
    return netsim.load(directory / "sweep")


def test_sweep_metrics_match_runs_and_count_failures(sweep):
    means = metrics.mean_ci(sweep)
    assert means[["setting", "seeds", "unfinished"]].values.tolist() == [
        ["digital: resource_blocks=none", 2, 0],
        ["digital: resource_blocks=5", 2, 0],
        ["broken", 0, 2],
    ]
    assert metrics.target_summary(sweep, 0.5)["stopped"].iloc[2] == "failed (2 runs)"
    energy = metrics.energy_by_kind(sweep)
    for index, path in enumerate(sweep.runs["path"][:4]):
        devices = pd.read_parquet(sweep.path / path / "devices.parquet")
        assert energy["tx_j"][index] == approx(devices["tx_j"].sum())
    assert energy["energy_j"].tolist() == approx(sweep.runs["energy_j"].tolist(), nan_ok=True)


def test_unswept_key_has_its_value_beside_other_runs(sweep, tmp_path):
    runs = [write_run(tmp_path / str(bits), [None], bits=bits) for bits in (2, 4)]
    totals = metrics.totals([sweep, *runs]).query("status == 'finished'")
    assert totals["uplink.bits"].tolist() == [8, 8, 8, 8, 2, 4]
    assert totals["setting"].nunique() == 4
    assert totals["devices.count"].tolist()[:4] == [3] * 4  # the runs written here have no such key


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: metrics.to_target(run, 90), "target accuracy is 90"),
        (lambda run: metrics.to_target(run, math.nan), "target accuracy is nan"),
        (lambda run: metrics.to_target(run, 0.9, hold=0), "hold is 0"),
        (lambda run: metrics.cheapest(run, 0.9, within_s=0), "within_s is 0"),
        (lambda run: metrics.cheapest(run, 0.9, cost="joules"), "cost is 'joules'"),
        (lambda run: metrics.cheapest(run, 0.9, min_share=0), "min_share is 0"),
        (lambda run: metrics.mean_ci(run, confidence=95), "confidence is 95"),
        (lambda run: metrics.mean_ci(run, "acuracy"), "no column 'acuracy'"),
        (lambda run: metrics.mean_ci(run, "status"), "not a numeric column"),
        (lambda run: metrics.paired_differences(run, "other"), "matches none of the settings"),
        (lambda run: metrics.paired_differences(run, {"a.b": 1}), "no column 'a.b'"),
        (lambda run: metrics.paired_differences(run, 3), "baseline is 3"),
        (lambda run: metrics.totals([]), "source is empty"),
        (lambda run: metrics.totals([run, 3]), "expected a Trace"),
        (lambda run: metrics.totals(netsim.load(run).rounds), "expected a Trace"),
        (lambda run: metrics.totals(run / "absent"), "no such directory"),
    ],
)
def test_invalid_input_raises_input_error(tmp_path, call, message):
    with pytest.raises(InputError, match=message):
        call(write_run(tmp_path, [0.5]))
