"""The worker process: it reads jobs from stdin, and writes messages to stdout.

End of file on stdin means that the sweep has stopped or was killed, so the worker exits.
"""

import _thread
import logging
import math
import os
import queue
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock, Timeout

from netsim.config import Scenario
from netsim.config.identity import compute_run_id, list_input_files
from netsim.config.keys import validate_section
from netsim.core.plugins import PluginScope, unload_modules
from netsim.errors import InputError, RunError
from netsim.sweeps.messages import (
    Job,
    JobResult,
    LogMessage,
    ProgressMessage,
    WorkerMessage,
    decode_job,
    encode_message,
)

SHUTDOWN_TIMEOUT_S = 2.0  # for a run to record that it was interrupted
LOCK_TIMEOUT_S = 60.0  # a killed sweep's worker keeps its lock until it leaves compiled code
PROGRESS_INTERVAL_S = 0.5
SendMessage = Callable[[WorkerMessage], None]


class _TimeSliceExpired(Exception):
    """Stops a run at a checkpoint. The argument is the checkpoint's round count."""


class _ForwardingHandler(logging.Handler):
    def __init__(self, send_message: SendMessage) -> None:
        super().__init__()
        self.send_message = send_message

    def emit(self, record: logging.LogRecord) -> None:
        self.send_message(LogMessage(level=record.levelno, text=record.getMessage()))


def serve_jobs() -> None:
    """Execute jobs until stdin is closed."""
    # Move the protocol off descriptors 0 and 1, which a plug-in may read or write.
    input_stream, output_stream = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
    lines: queue.SimpleQueue[str] = queue.SimpleQueue()

    def send_message(message: WorkerMessage) -> None:
        print(encode_message(message), file=output_stream, flush=True)

    logger = logging.getLogger("netsim")
    logger.setLevel(logging.INFO)
    logger.addHandler(_ForwardingHandler(send_message))
    logger.propagate = False
    try:
        threading.Thread(target=_read_lines, args=(input_stream, lines), daemon=True).start()
        while line := lines.get():
            send_message(execute_job(decode_job(line), send_message))
    except KeyboardInterrupt, BrokenPipeError:
        pass
    finally:
        if error := sys.exception():
            traceback.print_exception(error)
        sys.stdout.flush()
        os._exit(1 if error else 0)  # all results are on disk, and unloading torch takes a second


def _read_lines(input_stream: TextIO, lines: queue.SimpleQueue[str]) -> None:
    for line in input_stream:
        if line.endswith("\n"):
            lines.put(line)
    _thread.interrupt_main()
    lines.put("")  # wakes the main thread if it is idle
    time.sleep(SHUTDOWN_TIMEOUT_S)
    os._exit(1)


def execute_job(job: Job, send_message: SendMessage) -> JobResult:
    """Execute `job`, and convert any error to its result."""
    original_path = list(sys.path)
    sys.path[:0] = job.import_paths
    try:
        scenario = validate_section(Scenario, job.scenario, "the study")
        # Otherwise the globals of a "module:name" plug-in would carry over from the previous job.
        unload_modules({file for files in list_input_files(scenario).values() for file in files})
        if job.setup_only:
            return JobResult(status="finished", gpu_bytes=_validate_setup(scenario))
        _simulate_run(scenario, job, send_message)
    except _TimeSliceExpired as pause:
        return JobResult(status="paused", round_count=pause.args[0])
    except InputError as error:
        return JobResult(status="rejected", error=str(error))
    except (RunError, MemoryError) as error:
        return JobResult(status="failed", error=str(error) or "out of memory")
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}\n{traceback.format_exc()}"
        return JobResult(status="failed", error=cause.strip())
    finally:
        sys.path[:] = original_path
    return JobResult(status="finished")


def _validate_setup(scenario: Scenario) -> float:
    """Build the run's components, and return `JobResult.gpu_bytes`."""
    from netsim.simulation.components import build_components
    from netsim.storage.vector_store import VectorStore

    with PluginScope():
        learner = build_components(scenario, VectorStore(None, math.inf)).learner
    uses_gpu = learner.resolved.get("training.device") == "cuda"
    return (learner.gpu_bytes or math.inf) if uses_gpu else 0.0


def _simulate_run(scenario: Scenario, job: Job, send_message: SendMessage) -> None:
    from netsim.simulation.runner import run
    from netsim.storage.integrity import read_run_info
    from netsim.storage.run_directory import RunDirectory
    from netsim.storage.training_record import RECORD_PATH

    path = job.output_directory
    if compute_run_id(scenario) != job.run_id:
        raise RunError("a plug-in, an input file or netsim's version changed after the sweep began")
    if path.exists():
        try:
            with FileLock(RunDirectory(path, 0).lock_path, timeout=LOCK_TIMEOUT_S):
                pass
        except Timeout:
            raise RunError(f"another run is writing to {path}") from None
        if not _is_resumable(path):
            shutil.rmtree(path)
    pause_time = math.inf if job.time_slice_s is None else time.monotonic() + job.time_slice_s
    next_progress_time, initial_round_count = 0.0, None

    def handle_progress(progress: Any) -> None:
        nonlocal next_progress_time, pause_time, initial_round_count
        now = time.monotonic()
        if initial_round_count is None:
            initial_round_count = progress.rounds
        if now >= next_progress_time:
            next_progress_time = now + PROGRESS_INTERVAL_S
            send_message(ProgressMessage(round_count=progress.rounds))
        if now < pause_time or progress.end_reason:
            return
        # Pause only at a new checkpoint, so that each time slice advances and no round is repeated.
        if initial_round_count < read_run_info(path)["rounds"] == progress.rounds:
            if _is_resumable(path):
                raise _TimeSliceExpired(progress.rounds)
            pause_time = math.inf

    sources = [source for source in job.reuse_directories if (source / RECORD_PATH).exists()]
    run(scenario, path, resume=True, reuse_training=sources, watch=handle_progress)


def _is_resumable(path: Path) -> bool:
    """False if the checkpoint lacks a plug-in's state, or it or a file that it lists is damaged."""
    from netsim.storage.run_directory import RunDirectory

    directory = RunDirectory(path, 0)
    try:
        stored = directory.load_checkpoint()
        if stored is None:
            return False
        # Format 1 lists the unsaved attributes once, and later formats with each component.
        if any(part.get("unsaved") for part in (stored, *stored["state"].values())):
            return False
        directory.verify_checkpoint(stored, {})
    except InputError:
        return False
    return True


if __name__ == "__main__":
    serve_jobs()
