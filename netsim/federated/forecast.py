"""A cost prediction with the details that netsim's own policies optimize over."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from netsim.core.records import Floats

if TYPE_CHECKING:
    from netsim.channel.channels import Channels
    from netsim.devices.processor import ComputeDemand
    from netsim.devices.table import DeviceTable
    from netsim.federated.view import Cost
    from netsim.link.radio import Radio
    from netsim.link.schemes import Uplink
    from netsim.link.uplink import Plan, Request


@dataclass(frozen=True)
class Forecast:
    """A round without deadlines and with unlimited batteries. Arrays follow the allocation."""

    cost: Cost
    radio: Radio
    devices: DeviceTable  # a copy, at the round's end
    channels: Channels  # as the server knows them
    channels_known: bool  # whether all these devices' estimates are current
    uplink: Uplink
    uploads: list[tuple[Request, Plan]]  # by cell
    demand: ComputeDemand  # with the mean slowdown
    start_s: Floats  # of each device's training, from the round's start
    tail_s: float  # from the end of training to the end of the upload
    upload_s: float
    report_bits: int
    margin_s: float  # by which training must end earlier, for the server to wait for it


class Predictor(Protocol):
    def predict_cost(self, allocation: Any) -> Cost: ...

    def forecast(self, allocation: Any) -> Forecast: ...
