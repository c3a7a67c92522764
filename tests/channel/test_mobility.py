import numpy as np
import pandas as pd
import pytest
from scipy import stats

import netsim
from netsim.channel.placement import build_mobility

MODELS = ["random-waypoint", "gauss-markov"]
CENTER_M = np.array([120, 20, 0])


def create_mobility(**config):
    return build_mobility(netsim.load_scenario(None, {"devices": config}))


@pytest.mark.parametrize(("model", "time_s"), [("random-waypoint", 0), ("gauss-markov", 200)])
def test_positions_are_uniform_by_area(model, time_s):
    x, y, z = (
        create_mobility(count=4000, mobility=model, speed_mps=2).advance_to(time_s).position_m
        - CENTER_M
    ).T
    assert stats.kstest((x**2 + y**2) / 400, "uniform").pvalue > 0.01
    assert stats.kstest(np.arctan2(y, x) / (2 * np.pi) + 0.5, "uniform").pvalue > 0.01
    assert not z.any()


@pytest.mark.parametrize("model", MODELS)
def test_devices_stay_in_disc_at_configured_speed(model):
    mobility = create_mobility(count=300, mobility=model, speed_mps=2)
    path_m = np.array([mobility.advance_to(time_s).position_m for time_s in np.arange(0, 100, 0.1)])
    assert np.linalg.norm(path_m - CENTER_M, axis=2).max() <= 20 + 1e-9
    speed_mps = np.linalg.norm(np.diff(path_m, axis=0), axis=2) / 0.1
    assert speed_mps.mean() == pytest.approx(2, rel=0.12)
    assert speed_mps.max() < 10


@pytest.mark.parametrize("model", MODELS)
def test_trajectory_is_independent_of_query_times(model):
    stepped, direct = (create_mobility(mobility=model, speed_mps=3) for _ in range(2))
    for time_s in np.arange(0, 90, 0.37):
        stepped.advance_to(time_s)
    assert np.array_equal(stepped.advance_to(90.0).position_m, direct.advance_to(90.0).position_m)


@pytest.mark.parametrize("model", MODELS)
def test_positions_stay_in_disc_after_long_interval(model):
    position_m = create_mobility(count=2, mobility=model, speed_mps=30).advance_to(1e9).position_m
    assert np.linalg.norm(position_m - CENTER_M, axis=1).max() <= 20.001


def test_position_trace_is_interpolated_linearly(tmp_path):
    rows = {
        "device": [1, 0, 0, 0],
        "time_s": [0, 20, 10, 30],
        "x_m": [7, 30, 0, 30],
        "y_m": [8, 40, 0, 50],
    }
    pd.DataFrame(rows).to_parquet(tmp_path / "paths.parquet")
    mobility = create_mobility(count=2, positions_file=tmp_path / "paths.parquet")
    motions = [mobility.advance_to(time_s) for time_s in (0, 15, 25, 99)]
    assert [motion.position_m[0].tolist() for motion in motions] == [
        [0, 0, 0],
        [15, 20, 0],
        [30, 45, 0],
        [30, 50, 0],
    ]
    assert [motion.traveled_m[0] for motion in motions] == [0, 25, 55, 60]
    assert [motion.mobile_mask.tolist() for motion in motions] == [[True, False]] * 3 + [
        [False, False]
    ]
    assert motions[1].velocity_mps.tolist() == [[3, 4, 0], [0, 0, 0]]
