"""Whether a scenario may continue from a checkpoint, and loading that checkpoint."""

from pathlib import Path
from typing import Any

from netsim.config import Scenario, load_scenario
from netsim.config.identity import flatten_config
from netsim.config.keys import validate_section
from netsim.errors import InputError
from netsim.federated.update_store import UPLINK_MEMORY
from netsim.simulation.components import Components
from netsim.storage.run_directory import RunDirectory
from netsim.storage.schemas import FORMAT_VERSION
from netsim.storage.state_migration import upgrade_state
from netsim.version import VERSION


def match_checkpoint(
    scenario: Scenario, digests: dict[str, str], stored: dict[str, Any], path: Path
) -> Scenario:
    """Return `scenario`, with each "auto" as the stored run resolved it.

    Raises InputError, naming each difference, unless only `rounds` has changed.
    """
    source = f"the checkpoint in {path}"
    previous = flatten_config(validate_section(Scenario, stored["scenario"], source))
    resolved = {
        key: previous[key]
        for key, value in flatten_config(scenario).items()
        if value == "auto" and key in stored["resolved"]
    }
    scenario = load_scenario(scenario, resolved)
    current = flatten_config(scenario)
    changes = [
        f"{key} was {previous.get(key, 'unset')!r} and is {current.get(key, 'unset')!r}"
        for key in previous | current
        if key != "rounds" and previous.get(key) != current.get(key)
    ]
    changes += [
        f"the file behind {key} has changed"
        for key, digest in stored["inputs"].items()
        if digests.get(key, digest) != digest
    ]
    round_count, end_reason = _get_stored_progress(stored)
    if scenario.rounds < round_count + (end_reason is None):
        changes.append(f"rounds is {scenario.rounds}, and {round_count} are already done")
    if changes:
        raise InputError(f"cannot resume {path}: " + "; ".join(changes))
    return scenario


def list_versions(stored: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return each netsim version that has run or will run rounds, with its first round."""
    current = {"netsim_version": VERSION, "format_version": FORMAT_VERSION}
    if stored is None:
        return [{"first_round": 1} | current]
    release = {"first_round": 1, "netsim_version": "0.1.0", "format_version": 1}
    versions = stored.get("versions", [release])
    if current.items() <= versions[-1].items():
        return versions
    return [*versions, {"first_round": _get_stored_progress(stored)[0] + 1} | current]


def restore_checkpoint(parts: Components, directory: RunDirectory, stored: dict[str, Any]) -> None:
    """Load `stored` into `parts`, and verify the files that it lists. Write nothing."""
    try:
        parts.load_state_dict(upgrade_state(stored, parts.state_dict()))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        cause = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"{directory.state_path} does not match the scenario: {cause}") from None
    sizes = parts.store.get_vector_sizes(parts.learner.parameter_count, parts.learner.buffer_count)
    if not parts.uplink.component.is_builtin:
        del sizes[UPLINK_MEMORY]  # a plug-in may keep vectors of any length
    directory.verify_checkpoint(stored, sizes)


def _get_stored_progress(stored: dict[str, Any]) -> tuple[int, str | None]:
    try:
        return stored["state"]["progress"]["rounds"], stored["state"]["progress"]["end_reason"]
    except KeyError as error:
        raise InputError(f"the checkpoint is damaged: its state has no {error}") from None
