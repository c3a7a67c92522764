"""Unit conversions. Simulated time is integer nanoseconds, so sums and ties are exact."""

from typing import Any

from netsim.errors import RunError

TICKS_PER_S = 10**9
MAX_TICK = 50 * 365 * 86_400 * TICKS_PER_S
NEVER = 2**62  # the tick of an event that does not happen


def seconds_to_ticks(duration_s: float) -> int:
    """Round `duration_s` to ticks. Raise RunError if it exceeds the clock's range."""
    if not 0 <= duration_s * TICKS_PER_S <= MAX_TICK:
        raise RunError(f"a step would take {duration_s:.3g} s, and the clock ends after 50 years")
    return round(duration_s * TICKS_PER_S)


def ticks_to_seconds(ticks: Any) -> Any:
    """Convert an integer or an integer array."""
    return ticks / TICKS_PER_S


def db_to_linear(db: Any) -> Any:
    return 10 ** (db / 10)


def dbm_to_watts(dbm: Any) -> Any:
    return db_to_linear(dbm - 30)
