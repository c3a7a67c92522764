"""The host's resources that are available to this process."""

import os

PROCESS_COUNT_VARIABLE = "NETSIM_TRAINING_PROCESSES"  # limits the devices that train at once


def count_cores() -> int:
    """Return the number of cores in this process's affinity mask, which a batch system may set."""
    return os.process_cpu_count() or 1
