"""A whole run, from a scenario to its output directory."""

import os
import secrets
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from netsim.config import ScenarioLike
from netsim.simulation.progress import Progress
from netsim.simulation.reuse.sources import ReuseSources
from netsim.simulation.simulation import Simulation
from netsim.storage.reader import Trace


def create_run_path(scenario: ScenarioLike) -> Path:
    """Return a path under runs/ that no other run has, even one started in the same second."""
    name = Path(scenario).stem if isinstance(scenario, str | os.PathLike) else "run"
    return Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def run(
    scenario: ScenarioLike = None,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    reuse_training: ReuseSources = None,
    watch: Callable[[Progress], None] | None = None,
) -> Trace:
    """Run a scenario to its end, and return its trace.

    Parameters
    ----------
    scenario : path, bundled name, dict or Scenario, optional
    out : path, optional
        The output directory. Default: a new one under runs/.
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
        Called with the `Progress` before the first round and after each. An exception from it
        stops the run, which can then be resumed.

    Raises
    ------
    InputError
        For a fault in the scenario, its files or its plug-ins.
    RunError
        If the run cannot continue.
    """
    if out is None and not resume:
        out = create_run_path(scenario)
    with Simulation(
        scenario,
        out,
        overrides,
        resume=resume,
        overwrite=overwrite,
        reuse_training=reuse_training,
        watch=watch,
    ) as simulation:
        while not simulation.finished:
            simulation.step()
        return simulation.get_trace()
