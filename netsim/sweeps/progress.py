"""Progress bars for a sweep's stages."""

import sys
from typing import Any

from netsim.config.sweep_file import Run

MAX_SHOWN_RUNS = 8


def create_progress_bar(enabled: bool, **options: Any) -> Any:
    """Return a tqdm bar on stderr. It refreshes only every 30 s if that is not a terminal."""
    from tqdm import tqdm

    return tqdm(disable=not enabled, mininterval=0.1 if sys.stderr.isatty() else 30, **options)


class SweepProgress:
    """A bar that counts runs, and shows the round count of each active run."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._round_counts: dict[str, int] = {}

    def start_stage(self, **options: Any) -> Any:
        """Return a new bar, which is a context manager. `options` go to tqdm."""
        self._bar = create_progress_bar(self._enabled, miniters=0, smoothing=0, **options)
        return self._bar

    def update_run(self, run: Run, round_count: int) -> None:
        self._round_counts[run.id] = round_count
        self._advance_bar(0)

    def finish_run(self, run: Run) -> None:
        self._round_counts.pop(run.id, None)
        self._advance_bar(1)

    def _advance_bar(self, run_count: int) -> None:
        text = " ".join(map(str, list(self._round_counts.values())[:MAX_SHOWN_RUNS]))
        self._bar.set_postfix_str(text and f"at round {text}", refresh=False)
        self._bar.update(run_count)
