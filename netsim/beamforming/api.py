"""Arrays in, beams out: input validation, method dispatch and verification of the result."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netsim.beamforming.jit import ComplexArray, RealArray
from netsim.beamforming.problem import (
    MethodResult,
    Problem,
    SolverConfig,
    make_feasible,
    normalize_problem,
)
from netsim.beamforming.validation import (
    DEFAULT_GAP,
    create_config,
    validate_channels,
    validate_option,
)
from netsim.core import plugins, registry
from netsim.core.host import count_cores
from netsim.errors import InputError

Method = str | Callable[..., ArrayLike]
_Runner = Callable[[Problem, SolverConfig], MethodResult]

METHODS = registry.get_choice_names("uplink.beamformer")
_BUILT_IN = {name: registry.get_builtin("uplink.beamformer", name) for name in METHODS}

# Below this cosine between the beam and a channel, the response is mostly rounding.
_MIN_COSINE = 1e-13


@dataclass(frozen=True, eq=False)
class Beam:
    """A feasible beam and the proven bounds on the optimum.

    Attributes:
        m: The complex receive beam (N,).
        value: The objective at `m`. For `solve`, it is ‖m‖², in the inverse units of ‖h_k‖².
        lower_bound: A proven lower bound on the optimal value.
        certified: Whether value ≤ lower_bound · (1 + gap).
        nodes: The node count of "bnb", or the iteration count of another method.
        method: The method's name.
        hit_limit: Whether the method stopped, uncertified, at its node or iteration limit.
        history: If requested, the lower and upper bound after each node or iteration, (nodes, 2).
    """

    m: ComplexArray
    value: float
    lower_bound: float
    certified: bool
    nodes: int
    method: str
    hit_limit: bool
    history: RealArray | None = None


def solve(
    h: ArrayLike,
    method: Method = "bnb",
    *,
    gap: float = DEFAULT_GAP,
    max_nodes: int | None = None,
    history: bool = False,
    seed: int = 0,
    **options: Any,
) -> Beam:
    """Minimize ‖m‖² subject to |h_kᴴm| ≥ 1 for every device k.

    Args:
        h: Complex channels (K, N), in linear amplitude. Row k is h_k.
        method: One of METHODS, a function `f(h, **options)` that returns a direction (N,), or the
            name of such a function as "file.py:name" or "module:name".
        gap: The relative gap between the bounds that certifies a beam. Searches stop at 1e-8.
        max_nodes: The limit on nodes or iterations. The default depends on K and N.
        history: Whether to record both bounds after each node or iteration.
        seed: The seed of the randomized methods.
        **options: The method's options.

    Returns:
        A feasible beam, with min |h_kᴴm| = 1.

    Raises:
        InputError: A channel is zero or not finite, the method or an option is unknown, or a
            user's function returns an invalid direction or one orthogonal to a channel.
    """
    name, runner = _resolve_method(method, options)
    config = create_config(gap, max_nodes, history, seed)
    return _solve_and_verify(validate_channels(h), name, runner, config)


def solve_many(
    h: ArrayLike,
    method: Method = "bnb",
    *,
    threads: int | None = None,
    gap: float = DEFAULT_GAP,
    max_nodes: int | None = None,
    history: bool = False,
    seed: int = 0,
    **options: Any,
) -> list[Beam]:
    """Call `solve` on each matrix of a batch, in parallel.

    Args:
        h: Complex channels (B, K, N), in linear amplitude.
        method: As for `solve`. A user's function runs on the calling thread, in batch order.
        threads: The number of threads. Default: one per core. The results do not depend on it.
        gap: As for `solve`.
        max_nodes: As for `solve`, for each matrix.
        history: As for `solve`.
        seed: As for `solve`. Every matrix uses the same seed.
        **options: The method's options.

    Returns:
        B beams, in the order of `h`.
    """
    name, runner = _resolve_method(method, options)
    config = create_config(gap, max_nodes, history, seed)
    channels = validate_channels(h, ("B", "K", "N"))
    if threads is not None:
        validate_option("threads", threads)

    def solve_one(index: int) -> Beam:
        try:
            return _solve_and_verify(channels[index], name, runner, config)
        except InputError as error:
            if len(channels) > 1:
                error.args = (f"{error} (in matrix {index})",)
            raise

    def solve_chunk(chunk: range) -> list[Beam]:
        return [solve_one(index) for index in chunk if not config.stop[0]]

    indices = range(len(channels))
    threads = min(threads or count_cores(), len(channels))
    if threads <= 1 or method not in METHODS:
        return solve_chunk(indices)
    chunk_size = 1 + len(channels) // (16 * threads)
    chunks = [indices[start : start + chunk_size] for start in indices[::chunk_size]]
    with ThreadPoolExecutor(threads) as pool:
        try:
            return [beam for beams in pool.map(solve_chunk, chunks) for beam in beams]
        finally:
            config.stop[0] = True  # after Ctrl-C or an error, cancel the remaining solves


def _solve_and_verify(h: ComplexArray, name: str, runner: _Runner, config: SolverConfig) -> Beam:
    """Run a method, then scale and evaluate its beam on the caller's channels `h`."""
    problem = normalize_problem(h)
    result = runner(problem, config)
    m, value, weakest, cosine = make_feasible(h, result.direction)
    if not cosine > _MIN_COSINE:
        if name not in METHODS:
            raise InputError(f"{name} returned a direction that is orthogonal to channel {weakest}")
        # A top eigenvector can be orthogonal to a channel. A perturbation makes it feasible.
        perturbation = np.exp(1j * np.arange(1, len(m) + 1) ** 2)
        m, value, _, _ = make_feasible(h, result.direction + 1e-6 * perturbation)
    # The weakest device alone gives the bound 1. The margin covers the rounding in a bound.
    unit = problem.scale**-2
    lower = min(max(result.lower_bound, 1.0) * (1 - 1e-12) * unit, value)
    history = None
    if config.history:
        earlier = [] if result.history is None else result.history[:-1]
        history = np.vstack([np.reshape(earlier, (-1, 2)) * (1 - 1e-12, 1) * unit, (lower, value)])
    certified = value - lower <= config.gap * lower
    hit_limit = result.hit_limit and not certified
    return Beam(m, value, lower, certified, result.nodes, name, hit_limit, history)


def _resolve_method(method: Method, options: dict[str, Any]) -> tuple[str, _Runner]:
    """Return the method's name, and the method with its options bound."""
    if callable(method):
        name, function = getattr(method, "__name__", type(method).__name__), method
        name += "()" if name in METHODS else ""
    elif method in METHODS:
        runner = _BUILT_IN[method]
        defaults = runner.__kwdefaults__ or {}
        for key, value in options.items():
            if key not in defaults:
                hint = f"its options are {', '.join(defaults)}" if defaults else "it has none"
                raise InputError(f"{method} has no option {key!r}: {hint}")
            validate_option(key, value)
        return method, partial(runner, **options) if options else runner
    elif isinstance(method, str) and plugins.is_plugin(method):
        name, function = method, plugins.load_plugin("method", method)
    else:
        raise InputError(
            f"method: {method!r} is not one of {', '.join(METHODS)}, a function, "
            '"file.py:name" or "module:name"'
        )
    try:
        plugins.get_signature(function).bind(None, **options)
    except TypeError as error:
        raise InputError(f"{name} cannot be called with h and {options}: {error}") from error
    except ValueError:
        pass  # a compiled function may have no signature to check
    return name, partial(_run_user_method, name, partial(function, **options))


def _run_user_method(
    name: str, function: Callable[..., Any], problem: Problem, _: SolverConfig
) -> MethodResult:
    h = problem.channels.copy()
    if plugins.is_plugin(name):
        with plugins.wrap_plugin_errors("method", name):
            result = function(h)
    else:
        result = function(h)
    antenna_count = problem.channels.shape[1]
    try:
        direction = np.array(result, dtype=np.complex128)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} returned a {type(result).__name__}, not an array") from error
    if direction.shape != (antenna_count,):
        raise InputError(f"{name} returned shape {direction.shape}, not ({antenna_count},)")
    if not (np.isfinite(direction).all() and direction.any()):
        raise InputError(f"{name} returned a direction that is zero or not finite")
    return MethodResult(direction / np.abs(direction).max(), 0.0, 1)
