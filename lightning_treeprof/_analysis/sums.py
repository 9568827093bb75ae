"""A step's costs, added up by what a person would change: one place in every block, or all recomputation."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .._figures import spoken
from .._record.model import Key
from .costs import CUDA, Cost
from .findings import Finding, paced_ms
from .metrics import Metrics
from .repeats import Repeat, repeats_of

RECOMPUTATION = ("recompute",)

_ROWS, _LEAST_SHARE = 5, 0.02
_PASSES = ("forward", "backward")


class Group(NamedTuple):
    name: str
    keys: list[Key]
    layers: int
    class_name: str | None = None

    @property
    def title(self) -> str:
        return self.name + f", {self.layers} layers" * (self.layers > 1)


class Sum(NamedTuple):
    title: str
    class_name: str | None
    ms: float
    pct: float
    largest: Cost
    finding: Finding | None  # if the sum is of that row alone
    limit_pct: float | None

    @property
    def is_flagged(self) -> bool:
        return self.finding is not None and self.finding.is_flagged


def groups_of(costs: Iterable[Cost], repeats: Mapping[str, Repeat]) -> dict[Key, Group]:
    """Each cost is in one group."""
    members: dict[Key, list[Cost]] = defaultdict(list)
    for cost in costs:
        members[_group_key(cost.key, repeats)].append(cost)
    return {key: _group(key, found, repeats) for key, found in members.items()}


def _group_key(key: Key, repeats: Mapping[str, Repeat]) -> Key:
    if key[0] == "recompute" or (key[0] == "step" and "recompute" in key):
        return RECOMPUTATION
    if key[0] not in _PASSES:
        return key
    if (repeat := repeats.get(key[1])) is None:
        return "model", *key[2:]
    return "module", repeat.pattern, repeat.class_name or "", *key[2:] * repeat.is_self


def _group(key: Key, costs: list[Cost], repeats: Mapping[str, Repeat]) -> Group:
    keys = [cost.key for cost in costs]
    if key == RECOMPUTATION:
        return Group("recomputation", keys, 1)
    if key[0] != "module":
        name = costs[0].name
        if key[0] == "model":
            name = name.rpartition(" ")[0] + " [self]" * (len(key) == 1)
        return Group(name, keys, 1)
    layers = {repeats[cost.key[1]].layer for cost in costs}
    repeat = repeats[keys[0][1]]
    name = spoken(repeat.pattern if len(layers) > 1 else repeat.layer)
    name = f"{key[3]} in {name}" if key[3:] else name + " [self]" * repeat.is_self
    return Group(name, keys, len(layers), repeat.class_name)


def sums_of(metrics: Metrics, findings: list[Finding]) -> list[Sum]:
    """The largest, on the clock that sets the pace. A row that is unlike its siblings stands alone."""
    costs, whole_ms = metrics.costs(metrics.clock), paced_ms(metrics)
    if not whole_ms:
        return []
    found = {finding.cost.key: finding for finding in findings}
    alone = {key for key, finding in found.items() if finding.is_flagged and key[0] in _PASSES}
    repeats = repeats_of(metrics.sampled) if metrics.sampled else {}
    groups = list(groups_of((cost for key, cost in costs.items() if key not in alone), repeats).values())
    groups += [Group(costs[key].name, [key], 1, costs[key].row.class_name) for key in found if key in alone]
    timed = sorted(((sum(costs[key].ms for key in g.keys), g) for g in groups), key=lambda pair: -pair[0])
    sums = []
    for rank, (ms, group) in enumerate(timed):
        largest = costs[group.keys[0]]
        finding = found.get(largest.key) if largest.ms > 0.9 * ms else None
        if (rank < _ROWS and ms >= _LEAST_SHARE * whole_ms) or (finding and finding.is_flagged):
            share, limit_pct = min(100.0, 100 * ms / whole_ms), _limit_pct(metrics, group.keys, ms)
            sums.append(Sum(group.title, group.class_name, ms, share, largest, finding, limit_pct))
    return sums


def _limit_pct(metrics: Metrics, keys: list[Key], ms: float) -> float | None:
    """How near these rows come to the device's peak rates, if their time is the device's."""
    tree, wanted = metrics.sampled, set(keys)
    if (
        tree is None
        or "self_limit_ns" not in tree.columns
        or (metrics.record.device and metrics.clock != CUDA)
    ):
        return None
    limits = zip(tree.keys, tree.columns["self_limit_ns"], strict=True)
    limit_ms = tree.ms(sum(ns or 0 for key, ns in limits if key in wanted))
    return min(100.0, 100 * limit_ms / ms) if limit_ms else None
