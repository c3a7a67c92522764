import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from netsim.devices.energy_meter import Activity, EnergyMeter


@given(
    st.floats(0.5, 30),
    st.floats(0, 0.5),
    st.floats(0, 1),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.floats(0, 4)), max_size=5),
)
def test_energy_meter_matches_fixed_step_simulation(capacity_j, idle_w, harvest_w, activities):
    meter = EnergyMeter(np.array([capacity_j]), np.array([idle_w]), np.array([harvest_w]))
    time_s, loads_w, device = 0, [], np.array([0])
    for idle_s, duration_s, power_w in activities:
        meter.start_activity(
            device,
            Activity.TX,
            power_w,
            (time_s + idle_s) * 10**9,
            (time_s + idle_s + duration_s) * 10**9,
        )
        loads_w += [idle_w] * idle_s + [power_w] * duration_s
        time_s += idle_s + duration_s
    meter.advance_to(device, (time_s + 3) * 10**9)

    level_j, spent_j, is_alive, min_level_j = capacity_j, 0.0, True, capacity_j
    for power_w in np.repeat([*loads_w, idle_w, idle_w, idle_w], 200):
        spent_j += is_alive * power_w / 200
        level_j = min(level_j + (harvest_w - is_alive * power_w) / 200, capacity_j)
        is_alive, min_level_j = (
            is_alive and level_j > 0,
            min(min_level_j, level_j) if level_j else min_level_j,
        )
    expected_level_j = capacity_j + meter.harvested_j[0] - meter.spent_j.sum()
    assert meter.level_j[0] == pytest.approx(expected_level_j, abs=1e-9)
    if meter.alive_mask[0] == is_alive:  # the fixed step can misjudge a level near 0 J
        assert meter.spent_j.sum() == pytest.approx(spent_j, abs=0.05)
        assert meter.level_j[0] == pytest.approx(level_j, abs=0.05)
    else:
        assert abs(min_level_j) < 0.05
