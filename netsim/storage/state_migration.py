"""The upgrade of a format-1 checkpoint's state."""

from typing import Any

import numpy as np

# Today's key, and that of format 1.
PART_KEYS = {
    "progress": "progress",
    "devices": "fleet",
    "energy": "ledger",
    "availability": "presence",
    "mobility": "mobility",
    "scheduler_state": "knowledge",
}
JOB_FIELDS = {"version": "model_version", "stop": "end_tick", "leaves": "offline_tick"}
PLUGIN_KEYS = ("scheduling.policy", "channel.model", "uplink.scheme", "uplink.beamformer")
# What format 1 lacked in those parts starts from its initial value.
ADDED_KEYS = {
    "progress": ("silent_rounds", "test_loss", "previous_evaluation"),
    "devices": ("settings",),
    "energy": ("total_j",),
    "scheduler_state": ("correlation", "std_per_step", "loss"),
}


def upgrade_state(stored: dict[str, Any], initial: dict[str, Any]) -> dict[str, Any]:
    """Return the state of the checkpoint `stored`, laid out as the `initial` state of its run."""
    if stored["format_version"] > 1:
        return stored["state"]
    old, state = stored["state"], dict(initial)
    for key, old_key in PART_KEYS.items():
        state[key] = {name: initial[key][name] for name in ADDED_KEYS.get(key, ())} | old[old_key]
    old_jobs, jobs = old["fleet"]["jobs"], np.zeros_like(initial["devices"]["jobs"])
    for name in old_jobs.dtype.names:
        jobs[JOB_FIELDS.get(name, name)] = old_jobs[name]
    state["devices"]["jobs"], state["host_s"] = jobs, stored["host_s"]
    state["reuse"] = initial["reuse"] | {"training_hash": ""}  # its training was not hashed
    if model := stored["model"]:
        state["server"] = {"parameters": model["weights"], "buffers": model["statistics"]}
    for key in old.keys() & PLUGIN_KEYS:
        # Format 1 listed each attribute that it could not save as "'name' of key".
        unsaved = [text.split("'")[1] for text in stored["unsaved"] if text.endswith(key)]
        module = old.get(f"{key}'s file", {})
        state[key] = {"instance": old[key], "module": module, "unsaved": unsaved}
    return state
