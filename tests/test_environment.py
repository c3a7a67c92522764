import numpy as np
import pandas as pd
import pytest
from gymnasium.utils.env_checker import check_env

import netsim

DRY = {"training.enabled": False, "devices.count": 5, "rounds": 4, "devices.battery_j": 9}
ALL_CONTROLS = ("frequency_ghz", "max_power_dbm", "local_steps", "bits", "bandwidth_fraction")


@pytest.mark.parametrize(
    ("scheme", "controls"), [("aircomp", ALL_CONTROLS[:2]), ("ofdma", ALL_CONTROLS)]
)
@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_environment_passes_gymnasiums_checks(scheme, controls):
    env = netsim.make_env(DRY, {"uplink.scheme": scheme}, controls=controls)
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize("policy", ["random", "best-channel", "round-robin", "lyapunov"])
def test_replaying_a_policys_actions_gives_its_tables(policy, simulate):
    scenario = DRY | {"scheduling.policy": policy, "scheduling.devices_per_round": 2}
    expected, env = simulate(scenario), netsim.make_env(scenario)
    masks = (expected.devices.status == "uploaded").to_numpy().reshape(4, 5)
    env.reset()
    for index, mask in enumerate(masks):
        assert np.array_equal(env.get_policy_action()["devices"], mask)
        observation, _, terminated, truncated, info = env.step({"devices": mask})
        assert (terminated, truncated, info["round"]) == (False, index == 3, index + 1)
    assert observation["participations"].tolist() == masks.sum(axis=0).tolist()
    for name in ("rounds", "devices", "blocks", "designs", "events"):
        pd.testing.assert_frame_equal(env.get_trace().table(name), expected.table(name))


def test_reward_is_replaceable_and_empty_batteries_terminate():
    env = netsim.make_env(DRY, {"devices.battery_j": 1e-5}, reward=lambda r: r.rounds.selected[0])
    env.reset(seed=3)
    assert env.step({"devices": np.ones(5)})[1:4] == (5, True, False)


def test_default_reward_is_lowest_for_an_empty_round():
    env = netsim.make_env(DRY, {"scheduling.time_weight_w": 2})
    env.reset()
    _, reward, _, _, info = env.step({"devices": np.ones(5)})
    assert reward == pytest.approx(5 / (info["energy_j"] + 2 * info["latency_s"]))
    assert env.step({"devices": np.zeros(5)})[1] == 0
