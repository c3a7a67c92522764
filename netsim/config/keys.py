"""Traversing the typed sections by key, and converting pydantic's errors to InputError."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from netsim.config.base import Section, suggest_nearest
from netsim.config.dotted import KeyPath, nest_keys, split_key
from netsim.errors import InputError

NAME_PLACEHOLDER = "NAME"  # in a path: the user-defined name of a group, cell or link


def get_nested_section(field: FieldInfo) -> tuple[type[Section] | None, bool]:
    """Return the section type that `field` holds, if any, and whether it holds several by name."""
    is_named = get_origin(field.annotation) is dict
    inner = get_args(field.annotation)[1] if is_named else field.annotation
    if isinstance(inner, type) and get_origin(inner) is None and issubclass(inner, Section):
        return inner, is_named
    return None, False


@cache
def _get_fields(section: type[Section]) -> dict[str, tuple[FieldInfo, type[Section] | None, bool]]:
    fields = section.model_fields.items()
    return {name: (field, *get_nested_section(field)) for name, field in fields}


def iter_sections(
    section: type[Section], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, type[Section]]]:
    """Yield the path and type of `section`, and of each section nested in it."""
    yield path, section
    for name, (_, nested, is_named) in _get_fields(section).items():
        if nested:
            yield from iter_sections(nested, (*path, name, *[NAME_PLACEHOLDER] * is_named))


def iter_leaves(
    section: type[Section], table: dict[str, Any], path: KeyPath = ()
) -> Iterator[tuple[KeyPath, dict[str, Any], FieldInfo]]:
    """Yield the path, parent table and field of each known key in the unvalidated `table`."""
    fields = _get_fields(section)
    for name, value in table.items():
        if name not in fields:
            continue
        field, nested, is_named = fields[name]
        if nested is None:
            yield (*path, name), table, field
        elif isinstance(value, dict) and not is_named:
            yield from iter_leaves(nested, value, (*path, name))
        elif isinstance(value, dict):
            for member_name, member in value.items():
                if isinstance(member, dict):
                    yield from iter_leaves(nested, member, (*path, name, member_name))


def get_field(section: type[Section], key: str) -> FieldInfo | None:
    """Return the field of the dotted `key`, or None for a table, an option or an unknown key."""
    leaves = iter_leaves(section, nest_keys({key: None}))
    return next((field for path, _, field in leaves if path == split_key(key)), None)


def validate_section[S: Section](
    section: type[S], table: dict[str, Any], source: str, origins: Mapping[KeyPath, str] = {}
) -> S:
    """Build `section` from `table`, or raise InputError with each error's origin, key and cause.

    `origins` maps a key to the file that set it, where that is not `source`.
    """
    try:
        return section.model_validate(table)
    except ValidationError as validation_error:
        lines: dict[KeyPath, str] = {}
        for error in validation_error.errors():
            path, owner, field = _locate_error(section, error["loc"])
            spans_keys = error["type"] == "value_error" and field is None
            origin = source if spans_keys else origins.get(path, source)
            lines.setdefault(path, f"{origin}: {_format_error(section, path, owner, field, error)}")
        raise InputError("\n".join(lines.values())) from None


def _locate_error(
    section: type[Section], location: Sequence[str | int]
) -> tuple[KeyPath, type[Section], FieldInfo | None]:
    """Reduce pydantic's `location` to a key path, without union members and list indices."""
    path: list[str] = []
    parts = [str(part) for part in location]
    while parts:
        path.append(parts.pop(0))
        field, nested, is_named = _get_fields(section).get(path[-1], (None, None, False))
        if nested is None:
            return tuple(path), section, field
        if is_named and parts:
            path.append(parts.pop(0))
        section = nested
    return tuple(path), section, None


def _format_error(
    root: type[Section],
    path: KeyPath,
    owner: type[Section],
    field: FieldInfo | None,
    error: Mapping[str, Any],
) -> str:
    key = ".".join(path)
    if error["type"] == "extra_forbidden":
        return f"{key} is not a key.{_suggest_key(root, path, owner)}"
    if error["type"] == "value_error":
        cause = str(error["ctx"]["error"])
        # A validator that spans keys names them in its own message.
        return f"{key}: {cause}" if field or (key and key not in cause) else cause
    if error["type"] == "missing":
        is_short_list = len(error["loc"]) > len(path)
        return (
            f"{key} has too few values: {error['input']!r}"
            if is_short_list
            else f"{key} is missing"
        )
    if error["type"] in ("model_type", "dict_type"):
        return f"{key} must be a table of keys, not {error['input']!r}"
    value = '"none"' if error["input"] is None else repr(error["input"])
    cause = error["msg"].replace("Input should", "it should").replace("tuple", "list")
    return f"{key} = {value[:80]}: {cause}"


def _suggest_key(root: type[Section], path: KeyPath, owner: type[Section]) -> str:
    """Suggest the same name in another section, then with a unit suffix, then a close spelling."""
    unknown = path[-1].lower()
    siblings = {name: ".".join((*path[:-1], name)) for name in owner.model_fields}
    matches = [siblings[unknown]] if unknown in siblings else []
    matches += [
        ".".join((*section_path, unknown))
        for section_path, section in iter_sections(root)
        if unknown in section.model_fields and NAME_PLACEHOLDER not in section_path
    ]
    matches += [key for name, key in siblings.items() if name.startswith(f"{unknown}_")]
    if matches:
        return f" Did you mean {matches[0]!r}?"
    if hint := suggest_nearest(unknown, siblings):
        return hint.replace("'", "'" + ".".join((*path[:-1], "")), 1)
    return f" Valid keys: {', '.join(siblings)}."
