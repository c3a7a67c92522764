"""Metrics, plots and the HTML report, computed from stored or in-memory traces."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, submodules=["metrics", "plots"])
