"""Connect a run to the earlier runs that it may reuse, and to its own training record."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path

from netsim.errors import InputError
from netsim.simulation.components import Components
from netsim.simulation.reuse.identity import compute_base_hash, find_reuse_obstacle
from netsim.simulation.reuse.memoizer import LearningState
from netsim.storage.training_record import RECORD_PATH, TrainingRecordReader, TrainingRecordWriter
from netsim.storage.vector_store import VectorStore

logger = logging.getLogger(__name__)

type ReuseSources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]] | None


def find_sources(reuse_training: ReuseSources) -> list[Path]:
    """Return the run directories with a training record, given directories of runs or sweeps."""
    if isinstance(reuse_training, str | os.PathLike):
        reuse_training = [reuse_training]
    sources = []
    for name in reuse_training or ():
        path = Path(name).expanduser()
        if not ((path / "rounds.parquet").exists() or (path / RECORD_PATH).exists()):
            raise InputError(f"--reuse-training {path}: expected the directory of a run or a sweep")
        recorded = [p for p in (path, *sorted(path.glob("runs/*"))) if (p / RECORD_PATH).exists()]
        if not recorded:
            logger.warning("%s has no %s, so none of its training is reused.", path, RECORD_PATH)
        sources += recorded
    return sources


def enable_reuse(
    parts: Components, vectors: VectorStore, sources: list[Path], output_directory: Path | None
) -> None:
    """Let the run read from `sources`, and record its training in `output_directory`."""
    if not (sources or output_directory):
        return
    if obstacle := find_reuse_obstacle(parts):
        if sources:
            logger.info("Training is not reused, since %s.", obstacle)
        return
    assert parts.server
    components = {
        key: component
        for key, component in parts.get_pluggable().items()
        if key.startswith(("training.", "aggregation."))
    }
    parts.memoizer.enable(
        compute_base_hash(parts),
        LearningState(parts.server, components, vectors),
        list(map(TrainingRecordReader, sources)),
        TrainingRecordWriter(output_directory) if output_directory else None,
        parts.scenario.storage.reuse_budget_mb * 1e6,
        parts.scenario.rounds,
    )
