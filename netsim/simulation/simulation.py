"""A run that Python drives one round at a time."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

from threadpoolctl import ThreadpoolController

from netsim.config import Scenario, ScenarioLike, load_scenario
from netsim.core.plugins import PluginScope, is_plugin
from netsim.core.records import DeviceIds
from netsim.core.rng import seed_global_rngs
from netsim.errors import RunError
from netsim.federated.allocation import Allocation, Selection
from netsim.federated.view import View
from netsim.simulation.output import DirectoryOutput, MemoryOutput
from netsim.simulation.progress import Progress
from netsim.simulation.reuse.sources import ReuseSources, find_sources
from netsim.simulation.round import Round
from netsim.simulation.rows import RoundResult
from netsim.storage.reader import Trace

# Each part of a round seeds the global generators afresh, so calling `get_view` changes no draw.
RUN_PART, START_PART = 0, 1


class Simulation:
    """A run that advances one round with each call of `step`. Use it in a `with` statement.

    Parameters
    ----------
    scenario : path, bundled name, dict or Scenario, optional
    out : path, optional
        The output directory. Without it, the tables stay in memory and no file is written.
    overrides : mapping, optional
        Values by dotted key. A key that takes a plug-in also takes the object itself.
    resume : bool
        Continue from the checkpoint in `out`, or start if there is none.
    overwrite : bool
        Replace the run in `out`.
    reuse_training : path or sequence of paths, optional
        Earlier runs or sweeps. Local training is skipped where its inputs are identical to theirs,
        and the tables are the same as without it.
    watch : callable, optional
        Called with the `Progress` before the first round and after each.

    Raises
    ------
    InputError
        For a fault in the scenario, its files or its plug-ins. `out` is then unchanged.
    """

    def __init__(
        self,
        scenario: ScenarioLike = None,
        out: str | os.PathLike[str] | None = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        resume: bool = False,
        overwrite: bool = False,
        reuse_training: ReuseSources = None,
        watch: Callable[[Progress], None] | None = None,
    ) -> None:
        self._scope, self._is_closed, self._watch = PluginScope(), False, watch
        self._round: Round | None = None  # started by `get_view`, and not yet run
        sources = find_sources(reuse_training)
        with self._scope:
            self._output: MemoryOutput | DirectoryOutput
            if out is None and not resume:
                self._output = MemoryOutput(load_scenario(scenario, overrides), sources)
            else:
                path = None if out is None else Path(out).expanduser()
                self._output = DirectoryOutput(
                    scenario, overrides, path, resume, overwrite, sources
                )
        self._parts = parts = self._output.parts
        names = (parts.scenario.model.name, parts.scenario.data.dataset)
        components = parts.get_pluggable().values()
        self._has_plugins = any(map(is_plugin, names)) or not all(c.is_builtin for c in components)
        self._thread_pools = ThreadpoolController().select(user_api="blas")
        self._report_progress()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._close(error, is_consistent=True)

    @property
    def scenario(self) -> Scenario:
        """The validated configuration."""
        return self._parts.scenario

    @property
    def progress(self) -> Progress:
        """The totals so far."""
        return self._parts.progress

    @property
    def finished(self) -> bool:
        """Whether the last round has run. `progress.end_reason` says why it was the last."""
        return self.progress.end_reason is not None

    def get_view(self) -> View:
        """Return what the next round's scheduler would see. Calling it changes no result."""
        if self.finished:  # of the round that would follow
            with self._run_code(START_PART):
                self._round = self._round or Round(self._parts)
            return self._round.get_view()
        return self._pause_at_selection().get_view()

    def ask_scheduler(self) -> Allocation:
        """Return the scheduler's decision for the next round, for `step`. It advances its state."""
        current = self._pause_at_selection()
        with self._run_code(RUN_PART):
            self._output.keep_state(self._parts.scheduling.scheduler)
            return self._parts.scheduling.ask_scheduler(current.get_view())

    def step(self, allocation: Allocation | DeviceIds | None = None) -> RoundResult:
        """Run one round, and return its rows.

        Parameters
        ----------
        allocation : Allocation or sequence of int, optional
            Replaces the scheduler's `select`. Its `admit` and the allocator still apply.

        Raises
        ------
        InputError
            For an impossible `allocation`. The round has then not run, and can be tried again.
        """
        selection: Selection | None = None
        if allocation is not None:
            current = self._pause_at_selection()
            with self._run_code(RUN_PART):
                selection = current.select(allocation)
        current = self._start_round()
        with self._closing_on_error():
            with self._run_code(RUN_PART):
                result = current.finish(selection or current.select())
            self._round = None
            self._output.append(result)
        self._report_progress()
        return result

    def get_trace(self) -> Trace:
        """Return the tables of all rounds so far. It also works after `close`."""
        if not self._is_closed:
            with self._closing_on_error():
                self._output.save()
        return self._output.get_trace()

    def close(self) -> None:
        """Write what is pending, and unlock `out`. An unfinished run can be resumed from there."""
        self._close(None, is_consistent=True)

    def _report_progress(self) -> None:
        if self._watch:
            with self._closing_on_error(is_consistent=True):
                self._watch(self.progress)
        if self.finished:
            self.close()

    def _pause_at_selection(self) -> Round:
        if self._round is None:
            self._require_open()
            self._output.mark_round_boundary()
        return self._start_round()

    def _start_round(self) -> Round:
        self._require_open()
        if self._round is None:
            with self._closing_on_error(), self._run_code(START_PART):
                self._round = Round(self._parts)
        return self._round

    def _require_open(self) -> None:
        if self._is_closed:
            state = f"has ended ({self.progress.end_reason})" if self.finished else "is closed"
            raise RunError(f"the simulation {state} after {self.progress.rounds} rounds")

    @contextmanager
    def _run_code(self, part: int) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self._parts.timer.measure("rounds"))
            # NumPy's products here are small: more threads would only spin, and reorder sums.
            stack.enter_context(self._thread_pools.limit(limits=1))
            if self._has_plugins:
                stack.enter_context(self._scope)
                number = self.progress.rounds + 1
                stack.enter_context(seed_global_rngs(self.scenario.seed, number, part))
            yield

    @contextmanager
    def _closing_on_error(self, is_consistent: bool = False) -> Iterator[None]:
        """An error inside a round leaves the components in no state that can be saved."""
        try:
            yield
        except BaseException as error:
            self._close(error, is_consistent)
            raise

    def _close(self, error: BaseException | None, is_consistent: bool) -> None:
        if not self._is_closed and error is None and isinstance(self._output, DirectoryOutput):
            with self._closing_on_error(), self._run_code(RUN_PART):
                self._parts.memoizer.execute_queue()  # the checkpoint needs the current model
        if not self._is_closed:
            self._is_closed = True
            self._parts.learner.close()
            with self._scope:
                self._output.close(error, is_consistent)
