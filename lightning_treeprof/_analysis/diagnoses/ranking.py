"""Runs every rule, and keeps what is worth a person's time."""

from typing import NamedTuple

from ..._faults import must_raise
from ..metrics import Metrics
from .diagnosis import Diagnosis
from .registry import RULES

LEAST_GAIN_PCT = 5.0


class Verdict(NamedTuple):
    diagnoses: list[Diagnosis]  # Largest gain first, and then those that save no time.
    notes: list[str]  # One for each rule that failed.


def verdict_of(metrics: Metrics) -> Verdict:
    found: list[Diagnosis] = []
    notes = []
    for rule in RULES:
        try:
            found += [one for one in rule(metrics) if not one.gain or one.gain.pct >= LEAST_GAIN_PCT]
        except Exception as error:
            if must_raise(error):
                raise
            name = rule.__module__.rpartition(".")[2]
            notes.append(f"The rule {name!r} failed, and found nothing ({type(error).__name__}: {error}).")
    causes = [one for one in found if not any(_explains(other, one) for other in found if other is not one)]
    return Verdict(sorted(causes, key=lambda one: -one.gain.pct if one.gain else 0), notes)


def _explains(cause: Diagnosis, symptom: Diagnosis) -> bool:
    return symptom.cause in cause.explains and cause.place.contains(symptom.place)
