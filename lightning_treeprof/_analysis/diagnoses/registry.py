"""Every rule: the function `diagnose` of each file in `rules`."""

import importlib
import pkgutil

from . import rules
from .diagnosis import Rule

RULES: tuple[Rule, ...] = tuple(
    importlib.import_module(f"{rules.__name__}.{found.name}").diagnose
    for found in pkgutil.iter_modules(rules.__path__)
)
