"""Properties of the host."""

import os


def count_available_cpus() -> int:
    """Count the CPUs in this process's affinity mask, which Slurm or a container may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
