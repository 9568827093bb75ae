"""How many cores this process may use."""

import math

from .. import cgroup


def usable_cores() -> int:
    cores, quota = cgroup.allowed_cores(), cgroup.cpu_quota()
    return min(cores, math.ceil(quota.cores)) if quota else cores
