"""Generate the reference pages and the JSON schema from the code: `make docs`."""

import functools
import inspect
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import docstring_parser
from annotated_types import Ge, Gt, Le, Lt
from pydantic.fields import FieldInfo

import netsim
from netsim.config import Scenario
from netsim.config.base import Choice, Section
from netsim.config.devices import PROFILES, DeviceConfig, GroupConfig, HardwareProfile
from netsim.config.keys import get_nested_section, iter_sections
from netsim.config.profiles import load_profile
from netsim.core.plugins import get_signature
from netsim.simulation.summary import END_REASONS
from netsim.storage import schemas

GENERATED_NOTICE = "<!-- Written by docs/generate.py. Edit the code, then run `make docs`. -->"
SCENARIO_INTRODUCTION = """\
# Scenario keys

A scenario is a UTF-8 TOML file. Every key has a default, so a file states only what differs.

- `extends = "other.toml"` inherits from that file, or from a bundled scenario of that name.
- `--set KEY=VALUE` and `overrides={"KEY": value}` change any key, such as
  `devices.groups.slow.count`. The value is TOML, or else an unquoted string.
- `"none"` unsets an optional key, or removes an inherited table.
- A path is relative to the file that states it, or on the command line to the working directory.
- Choices may be in any letter case. `file.py:name` is [your own code](plugins.md).
- In Python, a scenario may be a dict with the same contents. A key that accepts `file.py:name` then
  also accepts the class, function or instance, which `scenario.toml` records as `"<object>:NAME"`.
- A key can have no effect, such as one of a scheme that is not selected. `netsim check`, the
  closing summary and `inert_keys` in `run.json` list such keys, and a
  [sweep over one](sweeps.md#checks-before-the-first-run) is rejected.
- A scenario outside the ranges below is rejected. So is one with over 1,000 cells, or with
  devices × antennas over 64,000,000.

[scenario.schema.json](scenario.schema.json) gives editors completion: start a file with
`#:schema path/to/scenario.schema.json`. [The model](model.md) explains the physics.
"""
TABLES_INTRODUCTION = f"""\
# Tables

Each table is a directory of Parquet parts. `pandas.read_parquet(DIR / "rounds.parquet")` reads it
without netsim. `netsim.load(DIR).rounds` is the same. Units are SI, and what was not
measured is null. Host time is never in a table. The format version, now {schemas.FORMAT_VERSION},
is in each part's metadata as `netsim.format_version`. A [sweep's](sweeps.md) tables have further
columns. [Runs](runs.md) describes the other files in the run directory.
"""
API_INTRODUCTION = """\
# API reference

Every public name of `netsim`. [Runs](runs.md), [plug-ins](plugins.md), [metrics](metrics.md) and
[beamforming](beamforming.md) have examples.
"""
ROW_DESCRIPTIONS = {
    "rounds": "One update of the global model.",
    "devices": "A device in a round, whether or not it took part.",
    "blocks": "A grant of resource blocks on the data uplink.",
    "designs": "A beam design.",
    "events": "An event, in time order.",
}


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |\n" for row in lines)


def format_constraints(field: FieldInfo) -> str:
    parts = []
    for marker in field.metadata:
        if isinstance(marker, Choice):
            user_values = ["file.py:name"] * marker.plugin + (
                [f"file{marker.suffix}"] if marker.suffix else []
            )
            number = ["a number"] * any(kind in str(field.annotation) for kind in ("int", "float"))
            parts += number + [f"`{name}`" for name in (*marker.names, *user_values)]
        for kind, sign in ((Ge, "≥"), (Gt, ">"), (Le, "≤"), (Lt, "<")):
            if isinstance(marker, kind):
                parts.append(f"{sign} {getattr(marker, kind.__name__.lower()):g}")
    return ", ".join(parts)


def format_keys(section: type[Section], excluded: tuple[str, ...] = ()) -> str:
    rows = []
    for name, field in section.model_fields.items():
        if name not in excluded and get_nested_section(field)[0] is None:
            default = "required" if field.is_required() else "unset"
            if not field.is_required() and field.default is not None:
                default = f"`{json.dumps(field.default)}`"
            rows.append([f"`{name}`", default, format_constraints(field), field.description or ""])
    return format_table(["Key", "Default", "Allowed", "Meaning"], rows)


def build_scenario_page() -> str:
    parts = [SCENARIO_INTRODUCTION]
    for path, section in iter_sections(Scenario):
        title = f"`[{'.'.join(path)}]`" if path else "Top level"
        text, excluded = (section.__doc__ or "").strip(), ()
        if section is GroupConfig:
            excluded = tuple(DeviceConfig.model_fields)
            text += f" It can set those from `{excluded[0]}` to `{excluded[-1]}`."
        parts.append(f"## {title}\n\n{text}\n\n{format_keys(section, excluded)}")
    return "\n".join(parts)


def build_hardware_page() -> str:
    profiles = {name: load_profile(name) for name in PROFILES}
    names = [
        name for name in HardwareProfile.model_fields if name not in ("source", "voltage_curve")
    ]

    def format_value(value: object) -> str:
        return f"{value:g}" if isinstance(value, float) else "" if value is None else str(value)

    rows = [
        [f"`{key}`", *(format_value(getattr(p, key)) for p in profiles.values())] for key in names
    ]
    sources = "".join(f"- **{name}.** {profile.source}\n" for name, profile in profiles.items())
    curves = [
        [name, ", ".join(f"{ghz:g} GHz: {volts:g} V" for ghz, volts in profile.operating_points)]
        for name, profile in profiles.items()
    ]
    return (
        "# Hardware\n\n`devices.hardware` names a profile, and [one formula](model.md#compute) "
        "turns counted work into\nseconds and joules. The built-in profiles stand for classes of "
        "processor. Each says which of its\nfigures are published and which are estimates: for "
        "absolute figures, state your own.\n\n"
        f"{format_table(['Key', *profiles], rows)}\n{sources}\n"
        "## Voltage curves\n\nThe energy of arithmetic follows the square of the core's voltage. "
        "Below a curve's first point the\nvoltage is at its minimum, so a lower clock saves "
        "nothing and adds static energy. Memory energy and\nstatic power do not depend on the "
        "clock. `voltage_curve = [[0, 0], [MAX_GHZ, 1]]` gives the f² law.\n\n"
        f"{format_table(['Profile', '`voltage_curve`'], curves)}\n"
        '## Your own\n\nWrite a TOML file of these keys, and set `devices.hardware = "chip.toml"`.'
        f"\n\n{format_keys(HardwareProfile)}"
    )


def build_tables_page() -> str:
    def format_meanings(title: str, values: dict[str, str]) -> str:
        return format_table(
            [title, "Meaning"], [[f"`{name}`", text] for name, text in values.items()]
        )

    parts = [TABLES_INTRODUCTION]
    for name, columns in schemas.TABLES.items():
        rows = [[f"`{column}`", kind, text] for column, (kind, text) in columns.items()]
        column_table = format_table(["Column", "Type", "Meaning"], rows)
        parts.append(f"## `{name}`\n\n{ROW_DESCRIPTIONS[name]}\n\n{column_table}")
        if name == "devices":
            parts.append(
                format_meanings("`status`", {s.label: t for s, t in schemas.STATUSES.items()})
            )
        if name == "events":
            parts.append(format_meanings("`kind`", schemas.EVENT_KINDS))
    parts.append(
        f"## Why a run ended\n\n{format_meanings('`end_reason` in run.json', END_REASONS)}"
    )
    return "\n".join(parts)


def format_docstring(value: Any) -> str:
    """Convert the NumPy-style docstring of `value` to Markdown, with a table for each section."""
    source = inspect.getdoc(value) or ""
    docstring = docstring_parser.parse(source, docstring_parser.DocstringStyle.NUMPYDOC)
    parts = [(docstring.description or "").strip()]
    rows_by_section: dict[str, list[list[str]]] = {}
    for entry in docstring.meta:
        section = {"param": "Parameter", "attribute": "Attribute"}.get(entry.args[0])
        section = section or entry.args[0].replace("_", " ").capitalize()
        if isinstance(entry, docstring_parser.common.DocstringExample):
            parts.append(f"```pycon\n{entry.snippet or ''}\n{entry.description or ''}\n```")
        elif not hasattr(entry, "type_name"):  # free text, such as Notes
            parts.append(f"**{section}.** {entry.description}")
        else:
            name = getattr(entry, "arg_name", None) or getattr(entry, "return_name", None)
            description = " ".join((entry.description or "").split())
            row = [f"`{name}`" if name else "", entry.type_name or "", description]
            rows_by_section.setdefault(section, []).append(row)
    for section, rows in rows_by_section.items():
        columns = [column for column in range(3) if any(row[column] for row in rows)]
        header = [section, *(("Type", "Description")[column - 1] for column in columns[1:])]
        parts.append(format_table(header, [[row[i] for i in columns] for row in rows]).strip())
    return "\n\n".join(filter(None, parts))


def format_signature(name: str, function: Any) -> str:
    """Return the call signature without `self` and annotations, since docstrings give the types."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in get_signature(function).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    signature = re.sub(r"\w+Path\(", "Path(", str(inspect.Signature(parameters)))
    return name + re.sub(r"=<[^>]*>+", "=…", signature)  # a repr with an address is not repeatable


def format_api_entry(name: str, value: Any, level: int = 3) -> str:
    """Return the section on a public function, constant or class, with the class's own members."""
    heading = f"{'#' * level} `{name}`"
    if isinstance(value, property | functools.cached_property):
        return f"{heading}\n\n{format_docstring(value)}".strip() + "\n"
    if not callable(value):
        return f"{heading}\n\n`{value!r}`\n"
    parts = [heading]
    is_class = isinstance(value, type)
    if not is_class or inspect.isfunction(value.__init__):
        parts.append(f"```python\n{format_signature(name.rpartition('.')[2], value)}\n```")
    if bases := [base.__name__ for base in getattr(value, "__bases__", ()) if base is not object]:
        parts.append(f"Subclass of `{'`, `'.join(bases)}`.")
    entries = ["\n\n".join(filter(None, [*parts, format_docstring(value)])) + "\n"]
    for member_name in vars(value) if is_class else ():
        member = getattr(value, member_name, None)
        is_property = isinstance(member, property | functools.cached_property)
        is_public = not member_name.startswith("_") or member_name == "__call__"
        if is_public and (is_property or inspect.isroutine(member)) and member.__doc__:
            entries.append(format_api_entry(f"{name}.{member_name}", member, level + 1))
    return "\n".join(entries)


def build_api_page() -> str:
    parts, modules = [API_INTRODUCTION], [("netsim", netsim)]
    for module_name, module in modules:  # grows as public submodules are found
        parts.append(f"## `{module_name}`\n\n{format_docstring(module)}\n")
        for name in module.__all__:
            value = getattr(module, name)
            if isinstance(value, ModuleType):
                modules.append((f"{module_name}.{name}", value))
            elif name != "__version__":
                parts.append(format_api_entry(name, value))
    return "\n".join(parts)


def build_json_schema() -> str:
    schema = Scenario.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A scenario to inherit."}

    def convert_nulls(node: object) -> object:
        """TOML has no null: a key is unset by "none", or by omitting it."""
        if node == {"type": "null"}:
            return {"const": "none"}
        if isinstance(node, dict):
            return {name: convert_nulls(value) for name, value in node.items() if value is not None}
        return [convert_nulls(item) for item in node] if isinstance(node, list) else node

    return json.dumps(convert_nulls(schema), ensure_ascii=False, separators=(",", ":")) + "\n"


def build_pages() -> dict[str, str]:
    markdown = {
        "scenario.md": build_scenario_page(),
        "hardware.md": build_hardware_page(),
        "api.md": build_api_page(),
        "tables.md": build_tables_page(),
    }
    annotated = {name: f"{GENERATED_NOTICE}\n{text}" for name, text in markdown.items()}
    return annotated | {"scenario.schema.json": build_json_schema()}


if __name__ == "__main__":
    for name, text in build_pages().items():
        (Path(__file__).parent / name).write_text(text, encoding="utf-8")
