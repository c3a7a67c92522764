"""The names of all built-in choices, and `Component`, which loads a built-in or a plug-in."""

import copy
import inspect
import pkgutil
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from netsim.core.plugins import (
    ObjectReference,
    create_object_reference,
    import_plugin,
    is_library,
    is_object_name,
    wrap_plugin_errors,
)
from netsim.errors import InputError

# By scenario key: each built-in's name, and its implementation, which is imported on first use.
BUILTINS: dict[str, dict[str, str]] = {
    "channel.model": {
        "rician": "netsim.channel.fading:RicianChannel",
        "umi": "netsim.channel.tr38901:UmiChannel",
        "uma": "netsim.channel.tr38901:UmaChannel",
        "rma": "netsim.channel.tr38901:RmaChannel",
    },
    "uplink.scheme": {
        "aircomp": "netsim.link.schemes:AirComp",
        "ideal": "netsim.link.schemes:IdealUplink",
        "one-bit": "netsim.link.one_bit:OneBitAirComp",
        "ofdma": "netsim.link.digital:Ofdma",
        "tdma": "netsim.link.digital:Tdma",
        "sdma": "netsim.link.sdma:Sdma",
    },
    "uplink.beamformer": {
        "bnb": "netsim.beamforming.bnb:solve_branch_and_bound",
        "bnb-textbook": "netsim.beamforming.textbook:solve_textbook",
        "sdr": "netsim.beamforming.baselines:solve_sdr",
        "sdr-eig": "netsim.beamforming.baselines:solve_sdr_eigenvector",
        "sca": "netsim.beamforming.baselines:solve_sca",
        "sdr-sca": "netsim.beamforming.baselines:solve_sdr_sca",
        "dc": "netsim.beamforming.baselines:solve_dc",
        "matched-filter": "netsim.beamforming.baselines:solve_matched_filter",
    },
    "ris.design": {
        "optimized": "netsim.link.surface_design:OptimizedPhases",
        "random": "netsim.link.surface_design:RandomPhases",
    },
    "scheduling.policy": {
        "all": "netsim.federated.schedulers:Scheduler",
        "random": "netsim.federated.schedulers:RandomScheduler",
        "round-robin": "netsim.federated.schedulers:RoundRobinScheduler",
        "best-channel": "netsim.federated.schedulers:BestChannelScheduler",
        "proportional-fair": "netsim.federated.schedulers:ProportionalFairScheduler",
        "most-battery": "netsim.federated.schedulers:MostBatteryScheduler",
        "largest-update": "netsim.federated.schedulers:LargestUpdateScheduler",
        "oort": "netsim.federated.utility_schedulers:OortScheduler",
        "lyapunov": "netsim.federated.utility_schedulers:LyapunovScheduler",
    },
    "scheduling.allocator": {
        "fixed": "netsim.federated.allocation:Allocator",
        "min-energy": "netsim.federated.optimal.allocators:MinEnergyAllocator",
        "min-latency": "netsim.federated.optimal.allocators:MinLatencyAllocator",
        "weighted": "netsim.federated.optimal.allocators:WeightedAllocator",
    },
    "training.algorithm": {
        "fedavg": "netsim.training.algorithms:ClientAlgorithm",
        "scaffold": "netsim.training.drift_correction:Scaffold",
        "fednova": "netsim.training.drift_correction:FedNova",
    },
    "aggregation.rule": {
        "mean": "netsim.federated.aggregators:Aggregator",
        "median": "netsim.federated.robust_rules:Median",
        "trimmed-mean": "netsim.federated.robust_rules:TrimmedMean",
        "krum": "netsim.federated.robust_rules:Krum",
        "geometric-median": "netsim.federated.robust_rules:GeometricMedian",
    },
    "aggregation.server_optimizer": {
        "sgd": "netsim.federated.optimizers:ServerOptimizer",
        "momentum": "netsim.federated.optimizers:MomentumOptimizer",
        "adam": "netsim.federated.optimizers:AdamOptimizer",
        "yogi": "netsim.federated.optimizers:YogiOptimizer",
    },
    "aggregation.transforms": {},
    "devices.attack": {
        "sign-flip": "netsim.federated.attacks:SignFlip",
        "gaussian": "netsim.federated.attacks:GaussianAttack",
        "label-flip": "netsim.federated.attacks:LabelFlip",
        "little-is-enough": "netsim.federated.attacks:LittleIsEnough",
    },
}

# The choices that their own package interprets, without a `Component`.
CHOICES: dict[str, tuple[str, ...]] = {
    "uplink.power_control": (
        "zero-forcing",
        "truncated",
        "threshold",
        "back-off",
        "min-mse",
        "alternating",
    ),
    "data.dataset": (
        "digits",
        "cifar10",
        "mnist",
        "fashion-mnist",
        "n-mnist",
        "shd",
        "parquet",
        "images",
    ),
    "model.name": ("convnet", "mlp", "resnet18", "sew-resnet18", "vgg9"),
}

# Each key that accepts a plug-in, and the key of its keyword arguments.
OPTIONS_KEYS = {
    "channel.model": "channel.options",
    "uplink.scheme": "uplink.options",
    "uplink.beamformer": "uplink.beamformer_options",
    "ris.design": "ris.options",
    "scheduling.policy": "scheduling.options",
    "scheduling.allocator": "scheduling.allocator_options",
    "training.algorithm": "training.algorithm_options",
    "aggregation.rule": "aggregation.rule_options",
    "aggregation.server_optimizer": "aggregation.server_optimizer_options",
    "aggregation.transforms": "aggregation.transform_options",
    "devices.attack": "devices.attack_options",
    "data.dataset": "data.options",
    "model.name": "model.options",
}
STATE_PARTS = {"instance", "module", "unsaved"}


def get_choice_names(key: str) -> tuple[str, ...]:
    """Return the built-in names that the scenario key `key` accepts."""
    return CHOICES[key] if key in CHOICES else tuple(BUILTINS[key])


def get_builtin(key: str, name: str) -> Any:
    """Import and return the built-in `name` of `key`, or return None if there is none."""
    location = BUILTINS.get(key, {}).get(name)
    return location and pkgutil.resolve_name(location)


def reference_object(key: str, target: Any) -> ObjectReference:
    """Return the scenario value for a class, function or instance that is passed for `key`."""
    source = target.func if isinstance(target, partial) else target
    name = getattr(source, "__name__", type(source).__name__)
    # These two keys name factories. A run must not train the caller's own module.
    if key == "model.name" and not isinstance(target, type) and hasattr(target, "parameters"):
        return create_object_reference(lambda input_shape, classes: copy.deepcopy(target), name)
    if key == "data.dataset" and not callable(target):
        return create_object_reference(lambda: target, name)
    return create_object_reference(target, name)


class Component:
    """A built-in or a plug-in, constructed with its options.

    A class is instantiated with `options`, a function is bound to them, and any other object is
    used as it is.

    Parameters
    ----------
    key : str
        The scenario key, such as "scheduling.policy".
    name : str
        Its value: a built-in's name, "file.py:name", "module:name" or an `ObjectReference`.
    options : Mapping
        Keyword arguments.
    """

    def __init__(self, key: str, name: str, options: Mapping[str, Any]) -> None:
        self.key, self.name = key, name
        builtin = get_builtin(key, name)
        self.is_builtin = builtin is not None
        source, self._module = (builtin, None) if self.is_builtin else import_plugin(key, name)
        self.is_function = _is_function(source)
        self.instance: Any = source
        with wrap_plugin_errors(OPTIONS_KEYS[key] if self.is_builtin else key, name):
            if isinstance(source, type):
                self.instance = source = source(**options)
            elif self.is_function:
                self.instance = partial(source, **options)
            elif options:
                raise InputError(
                    f"{OPTIONS_KEYS[key]} is {dict(options)}, but {key} = {name} is an instance, "
                    "which takes no options. Pass its class, or remove the options."
                )
        self._owner = source  # of the attributes

    def wrap_errors(self) -> AbstractContextManager[None]:
        """Return a context that converts a plug-in's exceptions into InputError."""
        return nullcontext() if self.is_builtin else wrap_plugin_errors(self.key, self.name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.wrap_errors():
            return self.instance(*args, **kwargs)

    def get_attribute(self, name: str) -> Any:
        """Return the attribute `name` of the object or of the unbound function, or None."""
        return getattr(self._owner, name, None)

    def copy(self) -> Self:
        """Return a copy whose calls leave the attributes of this component's object unchanged."""
        duplicate = copy.copy(self)
        with self.wrap_errors():
            duplicate.instance, duplicate._owner = copy.deepcopy((self.instance, self._owner))
        return duplicate

    def state_dict(self) -> dict[str, Any]:
        """Return the "instance" attributes, the "module" globals, and the "unsaved" names.

        An attribute is unsaved if a checkpoint cannot store its type.
        """
        from netsim.core.serialization import is_plain  # validating a scenario must not load NumPy

        attributes = self._get_instance_state()
        saved = {name: value for name, value in attributes.items() if is_plain(value)}
        module_globals = {
            name: value
            for name, value in (vars(self._module) if self._module else {}).items()
            if not name.startswith("__") and is_plain(value)
        }
        unsaved = [name for name in attributes if name not in saved]
        return {"instance": saved, "module": module_globals, "unsaved": unsaved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a result of `state_dict`. Raise InputError if it is incomplete or mismatched."""
        self._validate_names(state.keys() - STATE_PARTS, STATE_PARTS - state.keys())
        if state["unsaved"]:
            raise InputError(
                f"cannot resume: the attribute {state['unsaved'][0]!r} of {self.key} is not plain "
                "data, so the checkpoint lacks it. Give the class a tuple STATE that names only "
                "the attributes which change during a run."
            )
        attributes = state["instance"]
        if self._has_state_methods():
            with self.wrap_errors():
                self._owner.load_state_dict(attributes)
        else:
            declared = getattr(self._owner, "STATE", None)
            # A named plug-in's source is verified by its hash, and it may delete attributes.
            is_verified = not (self.is_builtin or is_object_name(self.name) or declared)
            self._validate_names(
                set() if declared is None else attributes.keys() - declared,
                set() if is_verified else self._get_instance_state().keys() - attributes.keys(),
            )
            for name, value in attributes.items():
                object.__setattr__(self._owner, name, value)  # also for a frozen dataclass
        if self._module:
            vars(self._module).update(state["module"])

    def _validate_names(self, unexpected: set[str], missing: set[str]) -> None:
        if unexpected or missing:
            raise InputError(
                f"cannot resume: the checkpoint does not match {self.key} = {self.name}: "
                f"missing {sorted(missing)}, unexpected {sorted(unexpected)}"
            )

    def _has_state_methods(self) -> bool:
        return hasattr(self._owner, "state_dict") and hasattr(self._owner, "load_state_dict")

    def _get_instance_state(self) -> Mapping[str, Any]:
        import numpy as np

        owner = self._owner
        if self._has_state_methods():
            with self.wrap_errors():
                return dict(owner.state_dict())
        if hasattr(owner, "STATE"):
            return {name: getattr(owner, name) for name in owner.STATE if hasattr(owner, name)}
        if self.is_function and not _has_user_type(owner):
            return {}
        constant_types = type | partial | Path | ModuleType | np.dtype | np.ufunc
        return {
            name: value
            for name, value in getattr(owner, "__dict__", {}).items()
            if not (inspect.isroutine(value) or isinstance(value, constant_types))
        }


def _is_function(source: Any) -> bool:
    """Return whether `source` is a callable that is neither a class nor a protocol's instance."""
    if isinstance(source, type) or not callable(source):
        return False
    is_scheduler = hasattr(source, "select") or hasattr(source, "admit")
    bases = type(source).__mro__
    return not (is_scheduler or any(base.__module__.startswith("netsim.") for base in bases))


def _has_user_type(function: Any) -> bool:
    """Return False for a plain function and for a library's wrapper, such as Numba's."""
    code = getattr(type(function).__call__, "__code__", None)
    return code is not None and not is_library(Path(code.co_filename))
