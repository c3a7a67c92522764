"""Loading plug-ins: user code named as "file.py:name" or "module:name", or passed as an object."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import sys
import sysconfig
import traceback
from annotationlib import Format
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from netsim.errors import InputError, RunError

OBJECT_LOCATION = "<object>"


class ObjectReference(str):
    """The plug-in name "<object>:NAME", which also holds the object. Files store only the name."""

    target: Any

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def create_object_reference(target: Any, name: str) -> ObjectReference:
    reference = ObjectReference(f"{OBJECT_LOCATION}:{name}")
    reference.target = target
    return reference


class PluginScope:
    """A re-entrant context, one per run, inside which each plug-in file is imported once.

    Components that name the same file therefore share its globals. Another scope imports the file
    again, so no global outlives its run and no edit is missed.
    """

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}
        self._unloaded_files: set[Path] = set()
        self._tokens: list[Token[PluginScope | None]] = []

    def __enter__(self) -> Self:
        self._tokens.append(_active_scope.set(self))
        # Another scope may have imported the same files since this one was last entered.
        sys.modules.update({module.__name__: module for module in self._modules.values()})
        return self

    def __exit__(self, *exception_info: object) -> None:
        _active_scope.reset(self._tokens.pop())

    def import_file(self, file: Path) -> ModuleType:
        """Return the module of the plug-in `file`, and execute it if this scope has not yet."""
        if file in self._modules:
            return self._modules[file]
        module = sys.modules.get(file.stem)
        if module and file in self._unloaded_files and module.__file__ == str(file):
            self._modules[file] = module  # another plug-in of this scope has imported it
            return module
        siblings = set(list_source_files(f"{file}:")[1:])
        unload_modules(siblings - self._unloaded_files - self._modules.keys(), file.parent)
        self._unloaded_files |= siblings
        for sibling in siblings & self._modules.keys():
            sys.modules[_get_import_name(sibling, file.parent)] = self._modules[sibling]
        self._modules[file] = _execute_file(file)
        return self._modules[file]


_active_scope: ContextVar[PluginScope | None] = ContextVar("plugin_scope", default=None)


def is_plugin(name: str) -> bool:
    """Return whether `name` refers to user code rather than to a built-in choice."""
    return ":" in name


def is_object_name(name: str) -> bool:
    """Return whether `name` stands for a Python object, with or without that object attached."""
    return name.startswith(f"{OBJECT_LOCATION}:")


def is_library(file: Path) -> bool:
    """Return whether `file` belongs to the standard library, netsim or an installed package."""
    library_directories = sysconfig.get_path("stdlib"), Path(__file__).parents[1]
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
    return is_installed or any(file.is_relative_to(root) for root in library_directories)


@contextmanager
def wrap_plugin_errors(key: str, name: str) -> Iterator[None]:
    """Convert an exception into an InputError that names `key`, the plug-in and its line number."""
    try:
        yield
    except InputError, RunError, MemoryError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        if is_object_name(name):
            user_frames = [frame for frame in frames if not is_library(Path(frame.filename))]
        else:
            file_name = Path(name.rpartition(":")[0]).name
            user_frames = [frame for frame in frames if Path(frame.filename).name == file_name]
        line = f" at line {user_frames[-1].lineno}" if user_frames else ""
        raise InputError(f"{key}: {name} raised {type(error).__name__}{line}: {error}") from error


def load_plugin(key: str, name: str) -> Any:
    """Return the object that `name` refers to. Raise InputError, naming `key`, on failure."""
    return import_plugin(key, name)[0]


def import_plugin(key: str, name: str) -> tuple[Any, ModuleType | None]:
    """Return `load_plugin(key, name)`, and the module whose globals are part of the run's state.

    The module is None for a library, for `__main__` and for an object: the caller owns those.
    """
    if isinstance(name, ObjectReference):
        return name.target, None
    location, _, attribute = name.rpartition(":")
    if is_object_name(name):
        raise InputError(
            f"{key} is {name!r}, a Python object that a file cannot store. Pass it again with "
            f'overrides={{"{key}": …}}, or name it as "file.py:name".'
        )
    with wrap_plugin_errors(key, name):
        if location.endswith(".py"):
            if not Path(location).is_file():
                raise InputError(f"{key}: there is no file {location}")
            module = (_active_scope.get() or PluginScope()).import_file(Path(location))
            return getattr(module, attribute), module
        module = importlib.import_module(location)
        file = getattr(module, "__file__", None)
        is_user_module = file and location != "__main__" and not is_library(Path(file))
        return getattr(module, attribute), module if is_user_module else None


def unload_modules(files: Collection[Path], root: Path | None = None) -> None:
    """Remove the user's modules among `files` from `sys.modules`, so that they are imported again.

    With `root`, also remove other modules that hold the import names of `files` under `root`.
    """
    user_files = [file for file in files if file.suffix == ".py" and not is_library(file)]
    if not user_files:
        return
    paths = {str(file) for file in user_files}
    names = {_get_import_name(file, root) for file in user_files} if root else set()
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")  # triggers no lazy import
        if (name in names or path in paths) and name.partition(".")[0] not in (
            "__main__",
            "netsim",
        ):
            del sys.modules[name]


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may be undefined at run time."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def list_source_files(name: str) -> list[Path]:
    """Return the plug-in's file, then the sibling modules that it imports, transitively.

    An object has no files.
    """
    if is_object_name(name):
        return []
    location = name.rpartition(":")[0]
    if not location.endswith(".py"):
        spec = importlib.util.find_spec(location)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"No module named {location!r}")
        location = spec.origin
    files = [Path(location)]
    for file in files:  # grows as imports are found
        if file.suffix != ".py":
            continue
        for module_name in _list_imported_names(file):
            sibling = files[0].parent / module_name
            candidates = [sibling.with_suffix(".py"), *sorted(sibling.rglob("*.py"))]
            files += [path for path in candidates if path.is_file() and path not in files]
    return files


def _list_imported_names(file: Path) -> list[str]:
    names = []
    for node in ast.walk(ast.parse(file.read_bytes(), str(file))):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [node.module] if node.module else [alias.name for alias in node.names]
    return [name.partition(".")[0] for name in names]


def _get_import_name(file: Path, root: Path) -> str:
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")


def _execute_file(file: Path) -> ModuleType:
    module = ModuleType(f"netsim_plugin_{hashlib.sha256(bytes(file)).hexdigest()[:12]}")
    module.__file__ = str(file)
    sys.modules[module.__name__] = module
    if str(file.parent) in sys.path:
        sys.path.remove(str(file.parent))
    sys.path.insert(0, str(file.parent))
    importlib.invalidate_caches()
    # Cached bytecode is validated by size and mtime in seconds, which can miss an edit.
    previous_flag, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(file.read_bytes(), str(file), "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = previous_flag
    return module
