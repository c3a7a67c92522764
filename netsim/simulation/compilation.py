"""Shorten a first run by compiling the beam solver in a second process."""

import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from netsim.config import Scenario
from netsim.core.compilation import compilation_callbacks
from netsim.core.host import count_cores
from netsim.core.plugins import is_plugin
from netsim.core.registry import get_builtin

SOLVER_PACKAGE = "netsim.beamforming"
# Several rounds, since one may be solved without reaching the tree search.
_WARM_UP_SOURCE = """
import sys, netsim
overrides = {"training.enabled": False, "rounds": 30, "uplink.beamformer": sys.argv[1]}
with netsim.Simulation("circle_120m", overrides=overrides) as simulation:
    while not simulation.finished:
        simulation.step()
"""


@contextmanager
def compile_solver_concurrently(scenario: Scenario) -> Iterator[None]:
    """When a training kernel must be compiled, let a child process fill the solver's disk cache."""
    config, process = scenario.uplink, None

    def handle_compilation(function: Callable[..., Any]) -> None:
        nonlocal process
        if function.__module__.startswith(SOLVER_PACKAGE):
            if process:
                process.wait()  # then only this first function is compiled twice
        elif function.__module__.startswith("netsim.training") and process is None:
            process = subprocess.Popen(
                [sys.executable, "-c", _WARM_UP_SOURCE, config.beamformer],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    designs_beams = getattr(get_builtin("uplink.scheme", config.scheme), "designs_beams", False)
    if not designs_beams or is_plugin(config.beamformer) or count_cores() == 1:
        yield
        return
    compilation_callbacks.append(handle_compilation)
    try:
        yield
    finally:
        compilation_callbacks.remove(handle_compilation)
        if process:
            process.kill()
            process.wait()
