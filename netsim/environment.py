"""A Gymnasium environment over `Simulation`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from netsim.config import ScenarioLike, load_scenario
from netsim.errors import InputError
from netsim.federated.allocation import Allocation
from netsim.federated.view import View
from netsim.simulation.rows import RoundResult
from netsim.simulation.simulation import Simulation
from netsim.storage.reader import Trace

try:
    import gymnasium
    from gymnasium import spaces
except ModuleNotFoundError as error:
    raise InputError('make_env needs Gymnasium: pip install ".[gymnasium]" in netsim') from error

type Action = Mapping[str, Any] | Allocation
type Observation = dict[str, np.ndarray]

CONTROLS = ("frequency_ghz", "max_power_dbm", "local_steps", "bits", "bandwidth_fraction")
POWER_RANGE_DB = 60  # below the hardware's limit
MAX_STEP_FACTOR = 4  # times the scenario's local steps
MAX_OBSERVATION = 1e12
# An observation's value before a device's first report, or with an unlimited battery, is 0.
OBSERVED_ARRAYS = (
    *("gain_db", "bits_per_symbol", "channel_age_s", "battery_j", "energy_j", "samples"),
    *("update_norm", "loss", "participations", "last_selected"),
)


class SchedulingEnv(gymnasium.Env[Any, Any]):
    """One step is one round. See `make_env`."""

    def __init__(
        self,
        scenario: ScenarioLike,
        overrides: Mapping[str, Any] | None,
        reward: Callable[[RoundResult], float] | None,
        controls: Sequence[str],
    ) -> None:
        self.scenario, self.controls = load_scenario(scenario, overrides), tuple(controls)
        if unknown := set(self.controls) - set(CONTROLS):
            raise InputError(f"controls has {min(unknown)!r}; expected some of {CONTROLS}")
        self.reward = reward or self._compute_default_reward
        self.simulation = Simulation(self.scenario)
        self.view = view = self.simulation.get_view()
        count = len(view.samples)
        bounds: dict[str, tuple[Any, Any, Any]] = {
            "frequency_ghz": (view.min_frequency_ghz, view.max_frequency_ghz, np.float64),
            "max_power_dbm": (view.max_power_dbm - POWER_RANGE_DB, view.max_power_dbm, np.float64),
            "local_steps": (1, MAX_STEP_FACTOR * np.maximum(view.local_steps, 1), np.int64),
            "bits": (1, 32, np.int64),
            "bandwidth_fraction": (0, 1, np.float64),
        }
        boxes = {
            name: spaces.Box(*bounds[name][:2], (count,), bounds[name][2]) for name in controls
        }
        self.action_space = spaces.Dict({"devices": spaces.MultiBinary(count), **boxes})
        shapes = dict.fromkeys(OBSERVED_ARRAYS, (count,)) | {"progress": (3,)}
        self.observation_space = spaces.Dict(
            {"candidates": spaces.MultiBinary(count)}
            | {name: spaces.Box(-MAX_OBSERVATION, MAX_OBSERVATION, s) for name, s in shapes.items()}
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Start a run with `seed`. By default, the first has the scenario's seed."""
        if seed is None and self._np_random is None:
            seed = self.scenario.seed
        super().reset(seed=seed)
        run_seed = int(self.np_random.integers(2**31)) if seed is None else seed
        self.simulation.close()
        self.simulation = Simulation(self.scenario, overrides={"seed": run_seed})
        self.view = self.simulation.get_view()
        return _observe(self.view), {}

    def step(self, action: Action) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Run one round. `info` holds its row of `rounds`, without the null values."""
        simulation = self.simulation
        result = simulation.step(action if isinstance(action, Allocation) else self._decode(action))
        self.view = simulation.get_view()
        info = {name: value for name, value in result.totals.items() if value is not None}
        truncated = simulation.progress.end_reason == "rounds"
        terminated = simulation.finished and not truncated
        return _observe(self.view), float(self.reward(result)), terminated, truncated, info

    def get_policy_action(self) -> dict[str, np.ndarray]:
        """Return the action of the scenario's scheduler. Call it once in a round: it has state."""
        allocation = self.simulation.ask_scheduler()
        device_ids, view = np.asarray(allocation.devices), self.view
        action = {"devices": np.zeros(len(view.samples), np.int8)}
        action["devices"][device_ids] = 1
        for name in CONTROLS:
            if (values := getattr(allocation, name)) is not None:
                action[name] = np.full(len(view.samples), np.nan)
                action[name][device_ids] = values
        return action

    def get_trace(self) -> Trace:
        """Return the tables of the current episode."""
        return self.simulation.get_trace()

    def close(self) -> None:
        self.simulation.close()

    def _decode(self, action: Mapping[str, Any]) -> Allocation:
        """Drop the devices that are no candidates, and scale down fractions that exceed a band."""
        candidates = self.view.candidates
        device_ids = candidates[np.asarray(action["devices"])[candidates] > 0]
        fields = {name: np.asarray(action[name])[device_ids] for name in CONTROLS if name in action}
        if (fractions := fields.get("bandwidth_fraction")) is not None:
            fractions, cells = np.maximum(fractions, 1e-6), self.view.cell[device_ids]
            totals = np.bincount(cells, np.nan_to_num(fractions))[cells]
            fields["bandwidth_fraction"] = fractions / np.where(totals > 1 + 1e-9, totals, 1)
        return Allocation(device_ids, **fields)

    def _compute_default_reward(self, result: RoundResult) -> float:
        row, weight_w = result.totals, self.scenario.scheduling.time_weight_w
        cost_j = row["energy_j"] + weight_w * row["latency_s"]
        return row["participants"] / cost_j if row["participants"] and cost_j else 0.0


def make_env(
    scenario: ScenarioLike = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    reward: Callable[[RoundResult], float] | None = None,
    controls: Sequence[str] = ("frequency_ghz", "max_power_dbm"),
) -> SchedulingEnv:
    """Return a Gymnasium environment in which each action allocates one round.

    Parameters
    ----------
    scenario : path, bundled name, dict or Scenario, optional
    overrides : mapping, optional
        Values by dotted key.
    reward : callable, optional
        Maps a `RoundResult` to a float. Default: the uploaded updates, divided by the round's
        energy_j + `scheduling.time_weight_w` × latency_s.
    controls : sequence of str
        The fields of `Allocation` that the action space has beside the mask `devices`.
    """
    return SchedulingEnv(scenario, overrides, reward, controls)


def _observe(view: View) -> Observation:
    values = np.array([getattr(view, name) for name in OBSERVED_ARRAYS], np.float32)
    values = np.where(np.abs(values) <= MAX_OBSERVATION, values, np.float32(0))
    candidates = np.zeros(len(view.samples), np.int8)
    candidates[view.candidates] = 1
    progress = np.array([view.round, view.time_s, view.accuracy or 0], np.float32)
    arrays = dict(zip(OBSERVED_ARRAYS, values, strict=True))
    return {"candidates": candidates, "progress": progress, **arrays}
