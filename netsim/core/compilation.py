"""Observe Numba's compiler, which can stall a first run for many seconds."""

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)

# Each is called with the Python function that is about to be compiled.
compilation_callbacks: list[Callable[[Callable[..., Any]], None]] = []


def observe_compilation() -> None:
    """Log the process's first compilation, and call `compilation_callbacks` for every one."""
    from numba.core import event

    class Listener(event.Listener):
        has_logged = False

        def on_start(self, event: Any) -> None:  # fired only on a cache miss
            if not self.has_logged:
                self.has_logged = True
                logger.info("Compiling kernels with Numba. Later runs load them from its cache.")
            for callback in compilation_callbacks:
                callback(event.data["dispatcher"].py_func)

        def on_end(self, event: Any) -> None:
            pass

    event.register("numba:compile", Listener())
