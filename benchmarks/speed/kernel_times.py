"""The total time of each GPU kernel in a profiler trace."""

import collections
import re

CATEGORIES = {"attention": "attention|fmha|sdpa|cudnn", "matmul": "nvjet|gemm|cutlass|cublas|splitK|_mlp_", "other": ""}


def read_kernel_times(profile_directory):
    """Return milliseconds by kernel name, without the suffix that numbers XLA's fusions."""
    from jax.profiler import ProfileData

    milliseconds = collections.Counter()
    profile = ProfileData.from_file(str(next(profile_directory.rglob("*.xplane.pb"))))
    for line in profile.find_plane_with_name("/device:GPU:0").lines:
        for event in line.events if line.name.startswith("Stream") else ():
            milliseconds[re.sub(r"[_.]\d+(__\d+)?$", "", event.name)] += event.duration_ns / 1e6
    return milliseconds


def sum_by_category(milliseconds):
    totals = dict.fromkeys(CATEGORIES, 0.0)
    for name, duration in milliseconds.items():
        totals[next(category for category, pattern in CATEGORIES.items() if re.search(pattern, name))] += duration
    return totals
