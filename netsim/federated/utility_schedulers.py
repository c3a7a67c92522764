"""Schedulers that weigh an update's value against its predicted cost: Oort and Lyapunov."""

import numpy as np

from netsim.core.records import DeviceIds, Floats
from netsim.federated.schedulers import Scheduler
from netsim.federated.view import View


class OortScheduler(Scheduler):
    """Utility-based selection, after Lai, Zhu, Madhyastha and Chowdhury (OSDI 2021).

    A device's utility is samples × loss, plus a bonus for the time since it was selected, and is
    penalized if its predicted duration exceeds the preferred one. A decaying fraction of each
    round explores untried devices. When the utility collected in a window of rounds falls, the
    pacer admits slower devices.
    """

    selects_subset = True
    STATE = ("duration_quantile", "collected_utility")
    CUTOFF_FRACTION = 0.95
    CLIP_QUANTILE = 0.95
    PACER_STEP = 0.05

    def __init__(
        self,
        exploration: float = 0.9,
        exploration_decay: float = 0.98,
        min_exploration: float = 0.2,
        straggler_penalty: float = 2.0,
        duration_quantile: float = 0.3,
        window_rounds: int = 20,
    ) -> None:
        fractions = (exploration, exploration_decay, min_exploration, duration_quantile)
        if not all(0 <= value <= 1 for value in fractions):
            raise ValueError("the exploration options and duration_quantile must be from 0 to 1")
        if straggler_penalty < 0 or not (isinstance(window_rounds, int) and window_rounds >= 1):
            raise ValueError("expected straggler_penalty >= 0, and an integer window_rounds >= 1")
        self.exploration, self.exploration_decay = exploration, exploration_decay
        self.min_exploration, self.straggler_penalty = min_exploration, straggler_penalty
        self.duration_quantile, self.window_rounds = duration_quantile, window_rounds
        self.collected_utility: list[float] = []  # by round, for two windows

    def select(self, view: View) -> DeviceIds:
        device_ids, count = view.candidates, min(view.count, len(view.candidates))
        cost = view.predictor.forecast(device_ids).cost
        duration_s = cost.compute_s + cost.upload_s
        preferred_s = np.quantile(duration_s, self.duration_quantile)
        penalty = np.minimum(preferred_s / duration_s, 1) ** self.straggler_penalty

        is_tried = view.last_selected[device_ids] > 0
        tried, untried = np.flatnonzero(is_tried), np.flatnonzero(~is_tried)
        fraction = max(self.exploration * self.exploration_decay**view.round, self.min_exploration)
        explore_count = min(max(round(fraction * count), count - len(tried)), len(untried))
        untried_score = view.samples[device_ids[untried]] * penalty[untried]
        explored = _sample(view.rng, untried, untried_score, explore_count)

        exploited = tried[:0]
        if exploit_count := count - explore_count:
            utility = _compute_utility(view, device_ids[tried])
            utility = np.minimum(utility, np.quantile(utility, self.CLIP_QUANTILE))
            normalized = (utility - utility.min()) / (np.ptp(utility) or 1)
            bonus = np.sqrt(0.1 * np.log(view.round) / view.last_selected[device_ids[tried]])
            score = (normalized + bonus) * penalty[tried]
            pool = score >= self.CUTOFF_FRACTION * np.sort(score)[-exploit_count]
            exploited = _sample(view.rng, tried[pool], score[pool], exploit_count)
        return device_ids[np.concatenate([exploited, explored])]

    def admit(self, view: View) -> DeviceIds:
        history, window = self.collected_utility, self.window_rounds
        history.append(float(_compute_utility(view, view.candidates).sum()))
        if len(history) == 2 * window:
            if sum(history[window:]) < sum(history[:window]):
                self.duration_quantile = min(self.duration_quantile + self.PACER_STEP, 1.0)
            del history[:window]
        return view.candidates


class LyapunovScheduler(Scheduler):
    """Drift-plus-penalty selection under a long-term energy budget for each device.

    A virtual queue holds each device's energy beyond the budget. The scheduler takes the devices
    for which `tradeoff` × their relative share of the samples most exceeds queue × predicted
    energy, both in units of the budget. It always takes one, since an empty round costs too.
    """

    selects_subset = True
    STATE = ("budget_j", "queue_j", "counted_j")

    def __init__(self, budget_j: float | None = None, tradeoff: float = 10.0) -> None:
        """`budget_j` is per device and round. Default: an equal share of `view.count` uploads."""
        if not (tradeoff > 0 and (budget_j is None or budget_j > 0)):
            raise ValueError("budget_j and tradeoff must be positive")
        self.budget_j, self.tradeoff = budget_j, tradeoff
        self.queue_j = self.counted_j = np.zeros(1)  # broadcast to (K,) in the first round

    def select(self, view: View) -> DeviceIds:
        device_ids, cost = view.candidates, view.predictor.forecast(view.candidates).cost
        energy_j = cost.compute_j + cost.upload_j + cost.control_j
        if self.budget_j is None:
            self.budget_j = float(cost.total_j.mean() * min(view.count / len(device_ids), 1))
        self.queue_j = np.maximum(self.queue_j + view.energy_j - self.counted_j - self.budget_j, 0)
        self.counted_j = view.energy_j.copy()
        score = self.tradeoff * view.samples / view.samples.mean()
        score[device_ids] -= self.queue_j[device_ids] * energy_j / self.budget_j**2
        best = view.best(score)
        return best[: max(np.count_nonzero(score[best] > 0), 1)]


def _compute_utility(view: View, device_ids: DeviceIds) -> Floats:
    """Return samples × the last training loss. Without a reported loss, that counts as 1."""
    return view.samples[device_ids] * np.nan_to_num(view.loss[device_ids], nan=1)


def _sample(rng: np.random.Generator, items: np.ndarray, score: Floats, count: int) -> np.ndarray:
    """Draw `count` of `items` without replacement, in proportion to `score`."""
    if not count:
        return items[:0]
    score = np.maximum(score, 1e-300)
    return rng.choice(items, count, replace=False, p=score / score.sum())
