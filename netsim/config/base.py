"""The base class of all scenario sections, and the annotations of choice and path keys."""

import difflib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import core_schema

from netsim.core import registry
from netsim.core.plugins import ObjectReference, is_plugin

UNSET = "none"  # stands for None, since TOML has no null


def suggest_nearest(name: str, valid_names: Iterable[str]) -> str:
    """Return " Did you mean …?" for the valid name closest to `name`, or "" if none is close."""
    matches = difflib.get_close_matches(name.lower(), list(valid_names), n=1, cutoff=0.6)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def is_unset(value: Any) -> bool:
    """Return whether `value` is the string "none", in any letter case."""
    return isinstance(value, str) and value.strip().lower() == UNSET


class Choice:
    """An annotation that restricts a key's strings to `names`, ignoring letter case.

    With `plugin`, plug-in names are valid too, and with `suffix`, files with that suffix. With
    `is_list`, the key holds a list of such strings. Other types are left to the field's own type.
    """

    def __init__(
        self, *names: str, plugin: bool = False, suffix: str | None = None, is_list: bool = False
    ) -> None:
        self.names, self.plugin, self.suffix, self.is_list = names, plugin, suffix, is_list

    @classmethod
    def from_registry(cls, key: str, *, is_list: bool = False) -> Self:
        """Return the choices that the registry lists for the dotted `key`."""
        accepts_plugin = key in registry.OPTIONS_KEYS
        return cls(*registry.get_choice_names(key), plugin=accepts_plugin, is_list=is_list)

    def _normalize_name(self, value: Any) -> Any:
        if not isinstance(value, str) or isinstance(value, ObjectReference):
            return value
        stripped = value.strip()
        if self.plugin and is_plugin(stripped):
            return stripped
        if self.suffix and stripped.endswith(self.suffix):
            return stripped
        if (name := stripped.lower().replace("_", "-")) in self.names:
            return name
        expected = [*self.names]
        expected += ['"file.py:name"'] * self.plugin + [f"a {self.suffix} file"] * bool(self.suffix)
        hint = suggest_nearest(name, self.names)
        raise ValueError(f"{value!r} is not one of {', '.join(expected)}.{hint}")

    def _validate(self, value: Any, validate_type: Callable[[Any], Any]) -> Any:
        if not self.is_list:
            name = self._normalize_name(value)
            return name if isinstance(name, ObjectReference) else validate_type(name)
        items = value if isinstance(value, list | tuple) else [] if value is None else [value]
        names = tuple(map(self._normalize_name, items))
        validate_type(names)
        return names  # pydantic's result is plain `str`, without an ObjectReference's object

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_wrap_validator_function(self._validate, handler(source))

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {**handler(schema), "examples": list(self.names)}


def get_choice(field: FieldInfo) -> Choice | None:
    return next((marker for marker in field.metadata if isinstance(marker, Choice)), None)


@dataclass(frozen=True)
class PathMarker:
    """An annotation for a key that holds a path, which the loader makes absolute."""

    is_input: bool  # whether the contents are part of a run's identity


CACHE_PATH_MARKER = PathMarker(is_input=False)
InputPath = Annotated[str | None, PathMarker(is_input=True)]
CachePath = Annotated[str | None, CACHE_PATH_MARKER]


def define_key(default: Any, description: str, **limits: Any) -> Any:
    """Return the field of a key. `description` is its row in docs/scenario.md."""
    return Field(default, description=description, **limits)


class Section(BaseModel):
    """An immutable table of keys that rejects unknown keys, NaN and infinities."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _convert_toml_value(cls, value: Any, info: ValidationInfo) -> Any:
        """Convert "none" to None, and reject a boolean that pydantic would coerce to a number."""
        if is_unset(value):
            choice = get_choice(cls.model_fields[str(info.field_name)])
            return value if choice and UNSET in choice.names else None
        items = value if isinstance(value, list | tuple) else (value,)
        if bool in map(type, items):
            annotation = cls.model_fields[str(info.field_name)].annotation
            if "bool" not in str(annotation):
                raise ValueError("expected a number or a string, not a boolean")
        return value
