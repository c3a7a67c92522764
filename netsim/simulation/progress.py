"""A run's totals so far, and the host time that it has taken."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from netsim.core.state import Stateful
from netsim.core.units import ticks_to_seconds

# Attributes of Progress that are also keys of run.json and of the checkpoint.
RUN_INFO_KEYS = (
    *("rounds", "energy_j", "server_j", "backhaul_j", "accuracy", "designs", "certified_designs"),
    *("designs_at_limit", "empty_rounds", "diverged_updates", "silent_rounds", "end_reason"),
)


@dataclass
class Progress(Stateful):
    """The totals of a run, which `netsim.run` passes to its `watch` callback. Do not modify it.

    Attributes
    ----------
    rounds : int
        The number of finished rounds.
    energy_j, server_j, backhaul_j : float
        The energy of the devices, the servers and the backhaul.
    accuracy, test_loss : float or None
        Of the latest evaluation.
    end_reason : str or None
        None until the last round has finished.
    """

    STATE_KEYS: ClassVar = {key: key for key in RUN_INFO_KEYS} | {
        "now": "tick",
        "last_aggregation": "aggregation_tick",
        "closing_evaluation": "has_final_evaluation",
        "test_loss": "test_loss",
        "previous_evaluation": "previous_evaluation",
    }

    rounds: int = 0
    energy_j: float = 0.0
    server_j: float = 0.0
    backhaul_j: float = 0.0
    accuracy: float | None = None
    test_loss: float | None = None
    designs: int = 0
    certified_designs: int = 0
    designs_at_limit: int = 0
    empty_rounds: int = 0
    diverged_updates: int = 0
    silent_rounds: int = 0  # consecutive latest rounds with training in which no neuron spiked
    end_reason: str | None = None
    tick: int = 0
    aggregation_tick: int = 0  # when the server last stopped waiting for updates
    has_final_evaluation: bool = False  # the last round was evaluated only because it was last
    previous_evaluation: tuple[float | None, float | None] = (None, None)  # accuracy and loss

    @property
    def simulated_s(self) -> float:
        """The simulated time at the end of the latest round."""
        return ticks_to_seconds(self.tick)

    @property
    def model_version(self) -> int:
        """How often the global model has changed."""
        return self.rounds - self.empty_rounds


class HostTimer:
    """Host seconds by task, for run.json alone."""

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def measure(self, task: str) -> Iterator[None]:
        start_s = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[task] += time.perf_counter() - start_s

    def state_dict(self) -> dict[str, Any]:
        return dict(self.seconds)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.seconds.update(state)
