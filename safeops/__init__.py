"""Precise errors and safe fallbacks for fragile accelerator ops, in PyTorch, MindSpore and Paddle.

`import safeops.auto` guards the whole process. `guard` and `safe_loss` guard one function, and `checked`
declares what is valid input for a function, op or kernel of your own.

PYTEST_DONT_REWRITE: pytest would otherwise warn that its plug-in's package is imported already, under `safeops run`.
"""

import importlib as _importlib
import typing as _typing

from safeops import _ops, checks  # noqa: F401 - the first fills the catalog of ops
from safeops._core.errors import (
    BadIndexError,
    BadInputError,
    BadValueError,
    ConfigError,
    DeviceFaultError,
    SafeOpsError,
    SafeOpsWarning,
    ScheduleError,
)
from safeops._decorators import guard, safe_loss
from safeops._decorators import libraries as _libraries  # noqa: F401 - it applies the checks in patch files
from safeops._decorators.declaring import checked
from safeops._process import check, disable, enable, events, step_was_dropped
from safeops._scanning import scan, without

__version__ = "0.2.0"

__all__ = [
    "BadIndexError",
    "BadInputError",
    "BadValueError",
    "ConfigError",
    "DeviceFaultError",
    "SafeOpsError",
    "SafeOpsWarning",
    "ScheduleError",
    "check",
    "checked",
    "disable",
    "enable",
    "events",
    "guard",
    "safe_loss",
    "scan",
    "step_was_dropped",
    "without",
]

if _typing.TYPE_CHECKING:
    from . import ops as ops
    from . import testing as testing
else:

    def __getattr__(name: str) -> object:
        # These import NumPy, which reads its thread settings once: the user's script must get there first.
        if name in ("ops", "testing"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
