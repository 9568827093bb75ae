"""Runs every rule, and keeps what is worth a person's time."""

from ..metrics import Metrics
from .diagnosis import Diagnosis
from .registry import RULES

LEAST_GAIN_PCT = 5.0


def diagnoses_of(metrics: Metrics) -> list[Diagnosis]:
    """Largest gain first, and then those that save no time."""
    found = [one for rule in RULES for one in rule(metrics) if not one.gain or one.gain.pct >= LEAST_GAIN_PCT]
    causes = [one for one in found if not any(_explains(other, one) for other in found if other is not one)]
    return sorted(causes, key=lambda one: -one.gain.pct if one.gain else 0)


def _explains(cause: Diagnosis, symptom: Diagnosis) -> bool:
    return symptom.cause in cause.explains and cause.place.contains(symptom.place)
