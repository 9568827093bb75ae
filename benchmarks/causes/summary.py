"""Results against the targets: the planted cause comes first, and its gain is predicted."""

from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import Any

# What these gain depends on the kernels that take their place, so a range is promised and not a figure.
_RANGED = ("float32_matmul", "unfused_optimizer", "launch_bound")
_SAVES_NO_TIME = ("memory_growth",)
_POINTS, _WIDEST_RANGE = 5, 25


def is_right(cause: str, gain: dict[str, Any]) -> bool:
    if gain["predicted_pct"] is None:
        return False
    if cause not in _RANGED:
        return abs(gain["predicted_pct"] - gain["measured_pct"]) <= _POINTS
    low, high = gain["range_pct"]
    return low <= gain["measured_pct"] <= high and high - low <= _WIDEST_RANGE


def case_lines(name: str, result: dict[str, Any]) -> Iterator[str]:
    if "error" in result:
        yield f"{name}: FAILED\n{result['error']}"
        return
    mark = "" if _comes_first(result) else "  WRONG"
    peer = f"; TraceML: {result['traceml']['kind']}" if "traceml" in result else ""
    times = ", ".join(f"{seconds:.2f}" for seconds in result["seconds"])
    yield f"{name} ({times} s): found {', '.join(result['found']) or 'nothing'}{mark}{peer}"
    for cause, gain in result["gains"].items():
        predicted = "none"
        if gain["predicted_pct"] is not None:
            predicted = "{:.1f} ({:.0f} to {:.0f})".format(gain["predicted_pct"], *gain["range_pct"])
        mark = "" if cause in _SAVES_NO_TIME or is_right(cause, gain) else "  MISSED"
        left = ", ".join(gain["left"]) or "nothing"
        yield f"  {cause}: predicted {predicted}, measured {gain['measured_pct']:.1f}{mark}; twin has {left}"


def _comes_first(result: dict[str, Any]) -> bool:
    return list(result["found"][:1]) == list(result["planted"][:1])


def summary_lines(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    ran = {name: result for name, result in results.items() if "error" not in result}
    slow = {name: result for name, result in ran.items() if result["planted"]}
    gains = [(name, *pair) for name, result in slow.items() for pair in result["gains"].items()]
    timed = [entry for entry in gains if entry[1] not in _SAVES_NO_TIME]
    checks = {
        "Ran": [(name, name in ran) for name in results],
        "The costliest planted cause comes first": [(name, _comes_first(r)) for name, r in slow.items()],
        "A planted cause is named": [(name, cause in slow[name]["found"]) for name, cause, _ in gains],
        f"The gain is within {_POINTS} points": [
            (name, is_right(cause, gain)) for name, cause, gain in timed if cause not in _RANGED
        ],
        f"The gain is in a range of at most {_WIDEST_RANGE} points": [
            (name, is_right(cause, gain)) for name, cause, gain in timed if cause in _RANGED
        ],
        "The twin loses the diagnosis": [(name, cause not in gain["left"]) for name, cause, gain in gains],
        "A healthy job has none": [(name, not r["found"]) for name, r in ran.items() if not r["planted"]],
    }
    for title, outcomes in checks.items():
        if outcomes:
            missed = [name for name, is_met in outcomes if not is_met]
            names = f" (not {', '.join(dict.fromkeys(missed))})" if missed else ""
            yield f"{title}: {len(outcomes) - len(missed)} of {len(outcomes)}{names}"
    pairs = [pair for result in slow.values() for pair in pairwise(result["seconds"])]
    if apart := [100 * abs(first / second - 1) for first, second in pairs]:
        yield f"Noise: two runs of a job differ by {median(apart):.1f}% (median), and up to {max(apart):.0f}%"


def traceml_lines(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """A Markdown table of what TraceML said, by the job's costliest cause."""
    jobs: dict[str, list[dict[str, Any]]] = {}
    for result in results.values():
        if "traceml" in result:
            jobs.setdefault(next(iter(result["planted"]), "none"), []).append(result)
    if jobs:
        yield "| Planted cause | Jobs | First here | TraceML's main diagnosis |\n|---|---|---|---|"
    for cause, found in sorted(jobs.items()):
        kinds = [result["traceml"]["kind"] for result in found]
        said = ", ".join(f"`{kind}` {kinds.count(kind)}" for kind in dict.fromkeys(kinds))
        yield f"| `{cause}` | {len(found)} | {sum(map(_comes_first, found))} | {said} |"
