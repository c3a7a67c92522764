"""The interface that the local process pool and the Dask client share."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from netsim.config.sweep_file import Run
from netsim.sweeps.messages import Job, JobResult

GetRunPath = Callable[[Run], Path]
OnRound = Callable[[Run, int], None]  # receives the number of finished rounds


class Executor(Protocol):
    gpu_bytes: float  # see `Job.gpu_bytes`; set after the setup jobs

    def execute_runs(
        self, runs: Sequence[Run], setup_only: bool = False
    ) -> Iterator[tuple[Run, JobResult]]:
        """Yield each run with its result, in order of completion. See `Job.setup_only`."""

    def close(self) -> None:
        """Stop all jobs, and release the workers."""


def create_job(run: Run, output_directory: Path, setup_only: bool, gpu_bytes: float) -> Job:
    table = json.loads(run.setting.scenario_json) | {"seed": run.seed}
    return Job(
        run_id=run.id,
        scenario=table,
        output_directory=output_directory.absolute(),
        setup_only=setup_only,
        may_use_gpu=table["training"]["enabled"] and table["training"]["device"] != "cpu",
        gpu_bytes=gpu_bytes,
    )
