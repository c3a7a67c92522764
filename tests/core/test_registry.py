"""Components: construction, error wrapping, state, and import scopes."""

import re
import sys

import numpy as np
import pytest

from netsim import InputError, beamforming
from netsim.core import registry
from netsim.core.plugins import PluginScope, load_plugin, unload_modules
from netsim.core.registry import Component, reference_object

KEY = "scheduling.policy"
SOURCE = """
import threading

calls = []

class Counter:
    def __init__(self, start=0):
        self.count = start

    def __call__(self):
        self.count += 1
        calls.append(self.count)
        return self.count

class Locked(Counter):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()

class Declared(Locked):
    STATE = ("count",)

class Explicit(Locked):
    def state_dict(self):
        return {"total": self.count}

    def load_state_dict(self, state):
        self.count = state["total"]

counter = Counter()

def divide(numerator, denominator=1):
    return numerator / denominator

divide.delay_s = 3
"""


@pytest.fixture
def create_component(write):
    path = write("own.py", SOURCE)
    return lambda name, **options: Component(KEY, f"{path}:{name}", options)


def test_class_is_instantiated_and_function_is_bound(create_component):
    counter, divide = (
        create_component("Counter", start=4),
        create_component("divide", denominator=4),
    )
    assert (counter(), counter.is_function, counter.is_builtin) == (5, False, False)
    assert (divide(2), divide.is_function, divide.get_attribute("delay_s")) == (0.5, True, 3)
    assert divide.get_attribute("missing") is None


def test_plugin_error_names_key_and_line(create_component):
    line = SOURCE.splitlines().index("    return numerator / denominator") + 1
    with pytest.raises(
        InputError, match=f"{KEY}: .*divide raised ZeroDivisionError at line {line}"
    ):
        create_component("divide", denominator=0)(1)


def test_builtin_errors_are_wrapped_only_during_construction(monkeypatch):
    monkeypatch.setitem(registry.BUILTINS[KEY], "queue", "collections:deque")
    with pytest.raises(InputError, match=r"scheduling\.options: queue raised TypeError"):
        Component(KEY, "queue", {"unknown": 1})
    component = Component(KEY, "queue", {"maxlen": 2})
    assert component.is_builtin
    with pytest.raises(IndexError), component.wrap_errors():
        component.instance.pop()


def test_instance_is_used_as_it_is_and_rejects_options():
    class Policy:
        def select(self, view):
            return view

        def __call__(self):
            raise NotImplementedError

    policy = Policy()
    component = Component(KEY, reference_object(KEY, policy), {})
    assert component.instance is policy
    assert not component.is_function
    with pytest.raises(InputError, match=r"scheduling\.options .* takes no options"):
        Component(KEY, reference_object(KEY, policy), {"size": 1})


@pytest.mark.parametrize("name", ["Counter", "Declared", "Explicit", "counter"])
def test_state_dict_restores_attributes_and_globals(create_component, name):
    original, restored = create_component(name), create_component(name)
    original()
    restored.load_state_dict(original.state_dict())
    assert restored() == 2
    assert restored.state_dict()["module"]["calls"] == [1, 2]


def test_load_state_dict_rejects_unsaved_attribute(create_component):
    component = create_component("Locked")
    assert component.state_dict()["unsaved"] == ["lock"]
    with pytest.raises(InputError, match=f"'lock' of {KEY} is not plain data"):
        component.load_state_dict(component.state_dict())


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({}, "missing ['count']"), ({"count": 1, "total": 1}, "unexpected ['total']")],
)
def test_load_state_dict_rejects_mismatched_names(create_component, attributes, message):
    with pytest.raises(InputError, match=re.escape(message)):
        create_component("Declared").load_state_dict(
            {"instance": attributes, "module": {}, "unsaved": []}
        )


def test_scope_imports_each_file_once(write):
    name = f"{write('own.py', SOURCE)}:calls"
    scope = PluginScope()
    with scope:
        calls = load_plugin(KEY, name)
        with PluginScope():
            assert load_plugin(KEY, name) is not calls
        with scope:
            assert load_plugin(KEY, name) is calls
    assert load_plugin(KEY, name) is not calls
    with scope:
        assert load_plugin(KEY, name) is calls


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1)])
def test_scope_shares_sibling_module_in_any_import_order(write, order):
    files = [write(f"{name}.py", "from shared_log import log") for name in ("first", "second")]
    files.append(write("shared_log.py", "log = []"))
    logs_by_run = []
    for _ in range(2):
        with PluginScope():
            logs_by_run.append([load_plugin(KEY, f"{files[index]}:log") for index in order])
    assert [len({id(log) for log in logs}) for logs in logs_by_run] == [1, 1]
    assert logs_by_run[0][0] is not logs_by_run[1][0]


def test_unload_modules_removes_only_user_modules(write, tmp_path, monkeypatch):
    write("unloaded_plugin.py", "log = []")
    monkeypatch.syspath_prepend(tmp_path)
    log = load_plugin(KEY, "unloaded_plugin:log")
    assert load_plugin(KEY, "unloaded_plugin:log") is log
    unload_modules([tmp_path / "unloaded_plugin.py", tmp_path.joinpath(np.__file__)])
    assert load_plugin(KEY, "unloaded_plugin:log") is not log
    assert sys.modules["numpy"] is np


def test_registry_lists_every_beamformer():
    assert set(registry.get_choice_names("uplink.beamformer")) == set(beamforming.METHODS)
    assert registry.get_builtin("uplink.beamformer", "own.py:solve") is None
