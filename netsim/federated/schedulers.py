"""The scheduler protocol, and the built-in policies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from netsim.core.records import DeviceIds
from netsim.core.state import validate_state_keys
from netsim.federated.view import View


class Scheduler:
    """Takes every device. A plug-in needs only the method that it changes, and no base class.

    Attributes
    ----------
    needs_channels : bool
        The default of `scheduling.probe`: whether all candidates send pilots before `select`.
    admits_subset : bool
        Whether `admit` takes at most `view.count` devices. Predictions, and the wait under a round
        deadline, otherwise assume that all devices upload.
    """

    needs_channels = admits_subset = False
    selects_subset = False  # whether at most `view.count` devices train

    def select(self, view: View) -> Any:
        """Return the devices that get the model: some of `view.candidates`, or an `Allocation`."""
        return view.candidates

    def admit(self, view: View) -> Any:
        """Return the devices that upload: some of `view.candidates`, or them and their weights."""
        return view.candidates


class RandomScheduler(Scheduler):
    selects_subset = True

    def select(self, view: View) -> DeviceIds:
        count = min(view.count, len(view.candidates))
        return view.rng.choice(view.candidates, count, replace=False)


class RoundRobinScheduler(Scheduler):
    """Selects in order of device id, continuing after the last device of the previous round."""

    selects_subset = True

    def __init__(self) -> None:
        self.next_id = 0

    def select(self, view: View) -> DeviceIds:
        start = np.searchsorted(view.candidates, self.next_id)
        selected = np.roll(view.candidates, -start)[: view.count]
        self.next_id = int(selected[-1]) + 1 if len(selected) else self.next_id
        return selected

    def state_dict(self) -> dict[str, Any]:
        return {"next": self.next_id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        validate_state_keys("round-robin", state, self.state_dict())
        self.next_id = state["next"]


class BestChannelScheduler(Scheduler):
    needs_channels = selects_subset = True

    def select(self, view: View) -> DeviceIds:
        return view.best(view.gain)


class ProportionalFairScheduler(Scheduler):
    """Selects by the current rate, divided by the mean rate that a device has been granted."""

    needs_channels = selects_subset = True

    def __init__(self, window_rounds: float = 20) -> None:
        if not window_rounds > 1:
            raise ValueError("window_rounds must be over 1")
        self.window_rounds = window_rounds
        self.mean_rate = np.zeros(1)  # broadcast to (K,) in the first round

    def select(self, view: View) -> DeviceIds:
        selected = view.best(view.bits_per_symbol / (self.mean_rate + 1e-12))
        rate = np.zeros(len(view.gain))
        rate[selected] = np.nan_to_num(view.bits_per_symbol[selected])
        self.mean_rate = self.mean_rate + (rate - self.mean_rate) / self.window_rounds
        return selected

    def state_dict(self) -> dict[str, Any]:
        return {"window_rounds": self.window_rounds, "granted": self.mean_rate}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        validate_state_keys("proportional-fair", state, self.state_dict())
        self.mean_rate = state["granted"]


class MostBatteryScheduler(Scheduler):
    selects_subset = True

    def select(self, view: View) -> DeviceIds:
        return view.best(view.battery_j)


class LargestUpdateScheduler(Scheduler):
    """Every device trains and reports, and only the largest updates are uploaded."""

    admits_subset = True

    def admit(self, view: View) -> DeviceIds:
        return view.best(view.update_norm)
