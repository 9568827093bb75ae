"""A progress bar for post-processing that turns out slow."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

_T = TypeVar("_T")

# Below this, the bar would never show, and tqdm's import and monitor thread are not worth having.
_MANY = 20_000
_DELAY_S = 1.0


def progress(items: Sequence[_T], what: str) -> Iterable[_T]:
    if len(items) < _MANY:
        return items
    from tqdm import tqdm

    return tqdm(items, desc=f"treeprof: {what}", delay=_DELAY_S, leave=False)
