"""Argument checks whose errors name the option, the value and what is allowed."""

import operator
from collections.abc import Collection
from numbers import Real
from typing import Any


def complaint(name: str, value: object, allowed: str) -> str:
    return f"{name} must be {allowed}, got {value!r}"


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    allowed = f"an integer of {low} or more" if high is None else f"an integer from {low} to {high}"
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(complaint(name, value, allowed))
    if value < low or (high is not None and value > high):
        raise ValueError(complaint(name, value, allowed))
    return operator.index(value)


def number(name: str, value: Any, low: float, high: float, *, above_low: bool = False) -> float:
    start = f"above {low:g} and at most" if above_low else f"from {low:g} to"
    allowed = f"a number {start} {high:g}"
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(complaint(name, value, allowed))
    if not low <= float(value) <= high or (above_low and float(value) == low):
        raise ValueError(complaint(name, value, allowed))
    return float(value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(complaint(name, value, "True or False"))
    return value


def choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(complaint(name, value, "one of " + ", ".join(map(repr, choices))))
    return value


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(complaint(name, value, "a string"))
    if not value:
        raise ValueError(complaint(name, value, "a string that is not empty"))
    return value
