"""The sections [scheduling], [aggregation], [stop] and [storage]."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from netsim.config.base import Choice, Section, define_key, suggest_nearest
from netsim.core.plugins import is_plugin

SECONDS: dict[str, Any] = {"ge": 1e-9, "le": 1e9}
ADAPTIVE_LEARNING_RATE = 0.01


class SchedulingConfig(Section):
    """Device selection and resource allocation."""

    policy: Annotated[str, Choice.from_registry("scheduling.policy")] = define_key(
        "all", "The scheduler."
    )
    options: dict[str, Any] = define_key({}, "Keyword arguments for the scheduler.")
    devices_per_round: int = define_key(
        10,
        "Devices that a policy selects, over all cells. Asynchronous modes: the concurrency.",
        ge=1,
    )
    allocator: Annotated[str, Choice.from_registry("scheduling.allocator")] = define_key(
        "fixed",
        "Sets each selected device's frequency, power and bandwidth. fixed: as configured.",
    )
    allocator_options: dict[str, Any] = define_key({}, "Keyword arguments for the allocator.")
    time_weight_w: float = define_key(
        1.0, "The weighted allocator's κ, in joules + κ × seconds.", ge=1e-9, le=1e9
    )
    deadline_s: float | None = define_key(
        None, "Time from a round's start to the end of local training. Unset: no limit.", **SECONDS
    )
    round_deadline_s: float | None = define_key(
        None,
        "Synchronous mode: time from a round's start to the end of its upload. Unset: no limit.",
        **SECONDS,
    )
    probe: bool | None = define_key(
        None,
        "Whether all candidates send pilots before selection. Unset: if a policy needs CSI.",
    )
    retry_s: float = define_key(1.0, "Wait after a round that selects no device.", **SECONDS)

    @property
    def has_optimal_allocator(self) -> bool:
        """Whether `allocator` is a built-in other than `fixed`."""
        return self.allocator != "fixed" and not is_plugin(self.allocator)


class AggregationConfig(Section):
    """When and how the server updates the global model."""

    mode: Annotated[str, Choice("synchronous", "buffered", "periodic")] = define_key(
        "synchronous", "Wait for all updates, for buffer_size updates, or for the next period."
    )
    buffer_size: int = define_key(5, "Buffered mode: the number of updates M per round.", ge=1)
    period_s: float = define_key(1.0, "Periodic mode: the aggregation interval.", **SECONDS)
    staleness_exponent: float = define_key(
        0.5,
        "The weight of an update of staleness s is divided by (1 + s) to this power.",
        ge=0,
        le=20,
    )
    damp_stale: bool = define_key(
        True, "Whether the staleness discount scales the step, as in FedBuff, or only the weights."
    )
    transforms: Annotated[
        tuple[str, ...], Choice.from_registry("aggregation.transforms", is_list=True)
    ] = define_key((), "Plug-ins that are applied in order to each update, on its device.")
    transform_options: dict[str, dict[str, Any]] = define_key(
        {}, "Keyword arguments for each transform, in a table named after its class or function."
    )
    rule: Annotated[str, Choice.from_registry("aggregation.rule")] = define_key(
        "mean", "The aggregator, which combines the received updates."
    )
    rule_options: dict[str, Any] = define_key({}, "Keyword arguments for the aggregator.")
    group_count: int | None = define_key(
        None,
        "Separate sums per cell for the rule. Unset: one on AirComp, and otherwise each update.",
        ge=1,
        le=10_000,
    )
    edge_rounds: int = define_key(1, "Rounds of the cells for each round of the cloud.", ge=1)
    server_optimizer: Annotated[str, Choice.from_registry("aggregation.server_optimizer")] = (
        define_key("sgd", "The optimizer that applies the aggregate to the global model.")
    )
    server_optimizer_options: dict[str, Any] = define_key(
        {}, "Keyword arguments for the server optimizer."
    )
    server_learning_rate: float = define_key(
        1.0,
        "The server optimizer's learning rate. For adam and yogi, the default is 0.01.",
        gt=0,
        le=1e6,
    )

    def get_transform_options(self, name: str) -> dict[str, Any]:
        """Return the keyword arguments for `name`, an item of `transforms`."""
        return self.transform_options.get(name.rpartition(":")[2], {})

    @model_validator(mode="after")
    def _set_adaptive_learning_rate(self) -> Self:
        """An adaptive optimizer moves each parameter by about its rate, so 1 would diverge."""
        is_adaptive = self.server_optimizer in ("adam", "yogi")
        if is_adaptive and "server_learning_rate" not in self.model_fields_set:
            object.__setattr__(self, "server_learning_rate", ADAPTIVE_LEARNING_RATE)
        return self

    @model_validator(mode="after")
    def _validate_transform_options(self) -> Self:
        names = [transform.rpartition(":")[2] for transform in self.transforms]
        for name in self.transform_options:
            if name not in names:
                raise ValueError(
                    f"aggregation.transform_options.{name} matches none of "
                    f"aggregation.transforms, {names}.{suggest_nearest(name, names)}"
                )
        return self


class StopConfig(Section):
    """Stop conditions other than `rounds`, which are tested after each round."""

    accuracy: float | None = define_key(None, "Stop at this test accuracy (0–1).", gt=0, le=1)
    time_s: float | None = define_key(None, "Stop at this simulated time.", gt=0)
    energy_j: float | None = define_key(None, "Stop at this total energy use of the devices.", gt=0)


class StorageConfig(Section):
    """Limits on host memory and disk space. They change no result."""

    update_budget_mb: float = define_key(
        1000.0, "Pending updates beyond this size spill to disk.", ge=0
    )
    reuse_budget_mb: float = define_key(
        100.0, "Disk space for model snapshots, from which other runs reuse training.", ge=0
    )
    memory_limit_mb: float = define_key(
        6000.0, "A run whose estimated memory exceeds this, or the machine's, is rejected.", gt=0
    )
