"""Latency and energy of federated spiking networks, aggregated over the air."""

import lazy_loader

from netsim.version import VERSION as __version__

# The names in __init__.pyi are imported on first use, so `import netsim` loads no heavy library.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__all__ += ["__version__"]
