"""Where a run's rows and state go: into memory, or into a directory with checkpoints."""

import copy
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from netsim.config import Scenario, ScenarioLike, load_scenario
from netsim.config.identity import compute_input_digests, list_input_files
from netsim.config.loading import to_table, to_toml
from netsim.core.registry import Component
from netsim.core.rng import seed_global_rngs
from netsim.errors import InputError, RunError
from netsim.simulation.components import Components, build_components
from netsim.simulation.resuming import list_versions, match_checkpoint, restore_checkpoint
from netsim.simulation.reuse.sources import enable_reuse
from netsim.simulation.rows import RoundResult, RowBuffer
from netsim.simulation.summary import build_run_info
from netsim.storage.files import write_atomically, write_text
from netsim.storage.migrations import get_format_1_defaults
from netsim.storage.reader import Trace
from netsim.storage.run_directory import RunDirectory
from netsim.storage.training_record import CHECKPOINT_KEY
from netsim.storage.vector_store import VectorStore

FLUSH_INTERVAL_S = 1.5  # of host time; a kill loses at most this and the round in progress
# A checkpoint follows each flush, unless that would take over this fraction of the run. Rounds that
# are in the tables and not in the checkpoint are repeated on resuming, with the same result.
MAX_CHECKPOINT_FRACTION = 0.04
MAX_CHECKPOINT_INTERVAL_S = 30.0
EVALUATION_COLUMNS = ("accuracy", "loss", "inference_s", "inference_j")


class MemoryOutput:
    def __init__(self, scenario: Scenario, reuse_sources: list[Path]) -> None:
        list_input_files(scenario)
        vectors = VectorStore(None, scenario.storage.update_budget_mb * 1e6)
        self.parts = _build(scenario, vectors)
        enable_reuse(self.parts, vectors, reuse_sources, None)
        self.buffer = RowBuffer()
        self.batches: dict[str, list[pa.RecordBatch]] = {}
        self.status = "running"

    def append(self, result: RoundResult) -> None:
        self.buffer.append(result)
        if self.buffer.is_full:
            self._drain_buffer()

    def mark_round_boundary(self) -> None:
        pass

    def keep_state(self, component: Component) -> None:
        pass

    def save(self) -> None:
        pass

    def get_trace(self) -> Trace:
        self._drain_buffer()
        parts = self.parts
        tables = {name: pa.Table.from_batches(batches) for name, batches in self.batches.items()}
        info = build_run_info(parts, self.status, list_versions(None))
        resolved = load_scenario(parts.scenario, parts.learner.resolved)
        info["inputs"] = compute_input_digests(parts.scenario)
        return Trace.from_tables(tables, info, to_table(resolved))

    def close(self, error: BaseException | None, is_consistent: bool) -> None:
        self.status = _get_status(self.parts, error)

    def _drain_buffer(self) -> None:
        for name, batch in self.buffer.drain().items():
            self.batches.setdefault(name, []).append(batch)


class DirectoryOutput:
    """Nothing is written before all input is validated, so a fault costs no earlier result."""

    def __init__(
        self,
        source: ScenarioLike,
        overrides: Mapping[str, Any] | None,
        path: Path | None,
        resume: bool,
        overwrite: bool,
        reuse_sources: list[Path],
    ) -> None:
        start_s = time.perf_counter()
        if path is None or (resume and overwrite):
            raise InputError("--resume needs --out, the run's directory, and excludes --overwrite")
        scenario = load_scenario(source, overrides)
        self.directory = directory = RunDirectory(path, scenario.storage.update_budget_mb * 1e6)
        files = [file for found in list_input_files(scenario).values() for file in found]
        directory.check_writable(resume, overwrite, files)
        digests = compute_input_digests(scenario)

        with ExitStack() as stack:
            if has_checkpoint := directory.state_path.exists():
                stack.enter_context(directory.lock())
            stored = directory.load_checkpoint() if resume and has_checkpoint else None
            self.versions = list_versions(stored)
            if stored:
                if self.versions[0]["format_version"] == 1:
                    defaults = get_format_1_defaults(bool(scenario.devices.positions_file))
                    scenario = load_scenario(source, overrides, defaults=defaults)
                scenario = match_checkpoint(scenario, digests, stored, path)
            self.parts = parts = _build(scenario, directory.store)
            if stored:
                restore_checkpoint(parts, directory, stored)
            enable_reuse(parts, directory.store, reuse_sources, path)
            if parts.memoizer.writer:
                stack.callback(parts.memoizer.writer.close)
            if not has_checkpoint:
                stack.enter_context(directory.lock())
                directory.check_writable(
                    False, overwrite, files
                )  # another run may have written meanwhile

            resolved = load_scenario(scenario, parts.learner.resolved)
            self.identity = {
                "scenario": to_table(resolved),
                "inputs": digests,
                "resolved": stored["resolved"] if stored else list(parts.learner.resolved),
                "versions": self.versions,
            }
            self.boundary_state: dict[str, Any] = {}
            self.buffer = RowBuffer()
            with self._wrap_write_errors():
                self._open(stored)
                write_text(path / "scenario.toml", to_toml(resolved))
                parts.timer.seconds["setup"] += time.perf_counter() - start_s
                self._write_info("running")
            self.lock = stack.pop_all()
        self.flush_due_s = self.checkpoint_due_s = time.perf_counter() + FLUSH_INTERVAL_S

    def append(self, result: RoundResult) -> None:
        self.boundary_state = {}
        self.buffer.append(result)
        if self.buffer.is_full:
            self.directory.append_rows(self.buffer.drain())
        if time.perf_counter() >= self.flush_due_s:
            self.save(checkpoint=time.perf_counter() >= self.checkpoint_due_s)

    def mark_round_boundary(self) -> None:
        """Keep the state that starting a round changes, in case that round is never run."""
        self.boundary_state = self.parts.copy_network_state()

    def keep_state(self, component: Component) -> None:
        """Add `component` to that state, before it decides for such a round."""
        self.boundary_state.setdefault(component.key, copy.deepcopy(component.state_dict()))

    def save(self, checkpoint: bool = True) -> None:
        timer, memoizer = self.parts.timer, self.parts.memoizer
        with self._wrap_write_errors():
            with timer.measure("tables"):
                self.directory.append_rows(self.buffer.drain())
                self.directory.flush()
            if checkpoint and memoizer.is_current:  # reused rounds are repeated at little cost
                start_s = time.perf_counter()
                with timer.measure("checkpoints"):
                    if memoizer.writer:
                        memoizer.writer.commit()
                    self.directory.save_checkpoint(self._build_checkpoint())
                    self._write_info("running")
                interval_s = (time.perf_counter() - start_s) / MAX_CHECKPOINT_FRACTION
                self.checkpoint_due_s = start_s + min(interval_s, MAX_CHECKPOINT_INTERVAL_S)
        self.flush_due_s = time.perf_counter() + FLUSH_INTERVAL_S

    def get_trace(self) -> Trace:
        return Trace(self.directory.path)

    def close(self, error: BaseException | None, is_consistent: bool) -> None:
        """Save the state if it `is_consistent`, record the status, and release the lock."""
        with self.lock:
            try:
                if is_consistent:
                    self.save()
                    if self.parts.progress.end_reason:
                        self._write_model()
                        self._write_info("finished")
                        return
            except BaseException as save_error:
                self._write_failure(error or save_error)
                if error is None:
                    raise
            else:
                self._write_failure(error)

    def _open(self, stored: dict[str, Any] | None) -> None:
        progress = self.parts.progress
        if stored is None:
            self.directory.initialize(self._build_checkpoint())
            return
        extends = progress.end_reason == "rounds" and progress.rounds < self.parts.scenario.rounds
        # An unbroken run would not have evaluated at the round that was then the last.
        null_columns = EVALUATION_COLUMNS if extends and progress.has_final_evaluation else ()
        self.directory.roll_back(stored, null_columns)
        if extends:
            progress.end_reason = None
            if progress.has_final_evaluation:
                progress.accuracy, progress.test_loss = progress.previous_evaluation
            self.directory.save_checkpoint(self._build_checkpoint())

    def _build_checkpoint(self) -> dict[str, Any]:
        return self.identity | {
            "state": self.parts.state_dict() | self.boundary_state,
            CHECKPOINT_KEY: self.parts.memoizer.training_hash,
        }

    def _write_model(self) -> None:
        if server := self.parts.server:
            with self._wrap_write_errors(), write_atomically(self.directory.model_path) as path:
                self.parts.learner.save(server.model, path)

    def _write_info(self, status: str) -> None:
        self.info = build_run_info(self.parts, status, self.versions) | {
            "inputs": self.identity["inputs"],
            "part_rows": self.directory.get_part_rows(),
        }
        self.directory.write_info(self.info)

    def _write_failure(self, error: BaseException | None) -> None:
        """Keep the totals of the last checkpoint in run.json, with the cause of the stop."""
        message = None if error is None else str(error) or None
        status = "interrupted" if isinstance(error, KeyboardInterrupt | None) else "failed"
        with suppress(RunError):  # the disk may be full
            self.directory.write_info(self.info | {"status": status, "message": message})

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"cannot write to {self.directory.path}: {error}") from error


def _build(scenario: Scenario, store: VectorStore) -> Components:
    with seed_global_rngs(scenario.seed, 0):
        return build_components(scenario, store)


def _get_status(parts: Components, error: BaseException | None) -> str:
    if isinstance(error, KeyboardInterrupt | None):
        return "finished" if parts.progress.end_reason else "interrupted"
    return "failed"
