"""Continue a sweep that netsim 0.1.0 began, in format 1.

Its study keeps format 1's defaults, and its stored runs keep their ids. Those ids hash the keys
and the version of that release, so they are computed again here.
"""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from netsim.config import load_scenario
from netsim.config.format_1 import FORMAT_1_KEYS
from netsim.config.identity import compute_input_digests, flatten_config
from netsim.config.sweep_file import Run, Study

MARKER_NAME = "format-1.marker"  # still identifies the sweep after all of its runs are upgraded


def is_format_1_sweep(directory: Path) -> bool:
    """Return whether `directory` holds a sweep that began in format 1."""
    with suppress(OSError):
        if (directory / MARKER_NAME).exists():
            return True
        for path in directory.glob("runs/*/run.json"):
            with suppress(OSError, ValueError, AttributeError):
                if json.loads(path.read_bytes()).get("format_version") == 1:
                    return True
    return False


def find_format_1_ids(directory: Path, study: Study) -> dict[str, str]:
    """Map the id of each run of `study` that is stored under its format-1 id to that id."""
    defaults = flatten_config(load_scenario())
    new_defaults = {key: value for key, value in defaults.items() if key not in FORMAT_1_KEYS}
    stored_ids = {}
    for run in study.runs:
        stored_id = _compute_format_1_id(run, new_defaults)
        if (directory / "runs" / stored_id).is_dir():
            stored_ids[run.id] = stored_id
    return stored_ids


def _compute_format_1_id(run: Run, new_defaults: dict[str, object]) -> str:
    """A new key that differs from its default stays in the hash, so no stored run matches."""
    scenario = run.setting.build_scenario(run.seed)
    settings = {
        key: value
        for key, value in flatten_config(scenario).items()
        if key not in new_defaults or value != new_defaults[key]
    }
    text = json.dumps(["0.1.0", settings, compute_input_digests(scenario)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
