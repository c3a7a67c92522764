"""The messages between a sweep and its worker processes. Each is one line of JSON."""

import json
import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Job(_Message):
    """A request to simulate one run, or to resume it from its checkpoint."""

    run_id: str  # the worker computes it again, to detect changed inputs
    scenario: dict[str, Any]  # as `to_table` returns it
    output_directory: Path
    setup_only: bool = False  # build the simulation to find bad input, and write nothing
    time_slice_s: float | None = None  # pause at the first checkpoint after this wall-clock time
    reuse_directories: list[Path] = []  # finished runs whose training it may reuse
    may_use_gpu: bool = False
    gpu_bytes: float = math.inf  # the peak GPU memory of the sweep's largest job, if known
    import_paths: list[str] = []  # prepended to sys.path


class JobResult(_Message):
    """The last message of a job."""

    type: Literal["result"] = "result"
    status: Literal["finished", "paused", "rejected", "failed"]  # "rejected": an InputError
    error: str | None = None
    round_count: int = 0  # of a paused job's checkpoint
    gpu_bytes: float = 0.0  # of a setup job: its peak GPU memory, or infinity if that is unknown


class ProgressMessage(_Message):
    """The number of rounds that the job's run has finished."""

    type: Literal["progress"] = "progress"
    round_count: int


class LogMessage(_Message):
    """A record of the worker's "netsim" logger."""

    type: Literal["log"] = "log"
    level: int
    text: str


WorkerMessage = JobResult | ProgressMessage | LogMessage
_WORKER_MESSAGE_ADAPTER: TypeAdapter[WorkerMessage] = TypeAdapter(
    Annotated[WorkerMessage, Field(discriminator="type")]
)


def encode_message(message: Job | WorkerMessage) -> str:
    # json, unlike pydantic's encoder, accepts the surrogates of a path that is not valid Unicode.
    return json.dumps(message.model_dump(), default=os.fspath)


def decode_job(line: str) -> Job:
    return Job.model_validate(json.loads(line))


def decode_worker_message(line: str) -> WorkerMessage:
    return _WORKER_MESSAGE_ADAPTER.validate_python(json.loads(line))
