"""Base classes that both `lightning.pytorch` and `pytorch_lightning` accept."""

import contextlib
from typing import TYPE_CHECKING

from lightning_utilities.core import rank_zero

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Callback
    from lightning.pytorch.profilers import Profiler
else:
    # Importing either package points Lightning's messages at that package's logger. The user's stays.
    _log = getattr(rank_zero, "log", None)

    import lightning.pytorch as _new

    _log = _log or rank_zero.log
    _packages = [_new]
    with contextlib.suppress(ImportError):
        import pytorch_lightning as _old

        _packages.append(_old)
    rank_zero.log = _log

    class Callback(*(package.Callback for package in _packages)):
        pass

    class Profiler(*(package.profilers.Profiler for package in _packages)):
        pass


__all__ = ["Callback", "Profiler"]
