"""Select the finished runs of a sweep whose training another run may be able to reuse."""

import json
import threading
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

from netsim.config.identity import flatten_settings
from netsim.config.sweep_file import Run
from netsim.errors import InputError
from netsim.simulation.reuse.identity import select_learning_settings
from netsim.storage.integrity import read_run_info
from netsim.storage.training_record import RECORD_PATH

MAX_SOURCES = 256  # each costs a job one failed lookup at most


def is_training_source(run_directory: Path) -> bool:
    """Return whether the run recorded training that it did not take from another run."""
    with suppress(InputError):
        if (run_directory / RECORD_PATH).exists():
            info = read_run_info(run_directory)
            return info.get("reused_rounds", 0) < info.get("rounds", 0)
    return False


class SourceIndex:
    """Run directories by seed and learning settings. Thread-safe."""

    def __init__(self) -> None:
        self._sources: defaultdict[str, deque[Path]] = defaultdict(
            lambda: deque(maxlen=MAX_SOURCES)
        )
        self._lock = threading.Lock()

    def add_run(self, run: Run | None, run_directory: Path) -> None:
        """Add a finished run. `run` is None if the study no longer has it."""
        if is_training_source(run_directory):
            with self._lock:
                self._sources[_get_group(run) if run else ""].appendleft(run_directory.absolute())

    def list_sources(self, run: Run) -> list[Path]:
        with self._lock:
            return [*self._sources[_get_group(run)], *self._sources[""]] if self._sources else []


def _get_group(run: Run) -> str:
    settings = flatten_settings(json.loads(run.setting.scenario_json) | {"seed": run.seed})
    return json.dumps(select_learning_settings(settings))
