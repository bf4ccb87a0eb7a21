"""Settings, from `SAFEOPS_` variables and from the keyword arguments and flags that mirror them."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, NamedTuple, TypedDict, Union

from safeops._core import catalog
from safeops._core.errors import ConfigError, SafeOpsWarning
from safeops._core.policy import devices
from safeops._core.runtime.modes import MODES
from safeops._core.terminal import inert

_PREFIX = "SAFEOPS_"
# `set` on Windows and Docker's `--env-file` keep the quotes that a shell would take off.
_QUOTED = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)')\s*""")
_Path = Union[str, "os.PathLike[str]"]


class Options(TypedDict, total=False):
    """The keywords of `enable`, `guard` and `safe_loss`. None leaves a setting as it is."""

    mode: str | None
    devices: str | Iterable[str] | None
    fallback: str | Iterable[str] | None
    disable: str | Iterable[str] | None
    schedule: str | None
    patches: _Path | Iterable[_Path] | None
    max_skips: int | None
    max_skipped: float | str | None
    report: _Path | None
    dump: _Path | None
    native: str | bool | None
    trace: str | None
    gradients: str | None


@dataclasses.dataclass(frozen=True)
class Settings:
    mode: str = "raise"
    devices: frozenset[str] = frozenset()  # empty means every readable device
    fallback: frozenset[str] = frozenset()
    disable: frozenset[str] = frozenset()
    schedule: str | None = None  # None lets a patch file decide
    patches: tuple[str, ...] = ()
    max_skips: int = 10
    max_skipped: float = 0.5
    report: str | None = None
    dump: str | None = None
    native: str = "auto"
    trace: str = "off"
    gradients: str = "any"


def _text(value: Any) -> str:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return ",".join(map(str, items))


def _words(value: Any) -> list[str]:
    return _text(value).replace(",", " ").lower().split()


def _devices(value: Any, source: str) -> frozenset[str]:
    return devices.parse(_text(value), source)


def _fallback(value: Any, source: str) -> frozenset[str]:
    ops = frozenset(catalog.op_name(word, source) for word in _words(value))
    if "schedule" in ops:
        raise ConfigError(f"{source}: a schedule has no fallback. To train past its end, set schedule to hold.")
    return ops


def _disable(value: Any, source: str) -> frozenset[str]:
    # Patch names are allowed here, so the policy validates these once it has read the patches.
    return frozenset(catalog.kernel_name(word) or inert(word) for word in _words(value))


def _path(value: Any, source: str) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise ConfigError(f"{source}: expected a path, got {value!r}.")
    # Absolute, so that a later change of directory does not move it.
    return os.path.abspath(os.path.expanduser(os.fspath(value).strip()))


def _paths(value: Any, source: str) -> tuple[str, ...]:
    if isinstance(value, str):
        value = [part for part in value.split(os.pathsep) if part.strip()]
    return tuple(_path(item, source) for item in (value if isinstance(value, Iterable) else [value]))


def _count(value: Any, source: str) -> int:
    text = str(value).strip()
    if not text.isdecimal():
        raise ConfigError(f"{source}: expected a whole number, 0 or more, got {value!r}.")
    return int(text)


def _share(value: Any, source: str) -> float:
    text = str(value).strip()
    with contextlib.suppress(ValueError):
        share = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= share <= 1:
            return share
    raise ConfigError(f"{source}: expected a share from 0 to 1, such as 0.05 or 5%, got {value!r}.")


def _native(value: Any, source: str) -> str:
    switches = {"1": "on", "true": "on", "yes": "on", "0": "off", "false": "off", "no": "off"}
    return switches.get(str(value).strip().lower()) or catalog.choice(str(value), ("auto", "on", "off"), source)


def _one_of(*allowed: str) -> Callable[[Any, str], str]:
    return lambda value, source: catalog.choice(str(value), allowed, source)


class Setting(NamedTuple):
    parse: Callable[[Any, str], Any]
    """From a value, and the name under which the user gave it."""
    placeholder: str
    help: str
    separator: str | None = None
    """What stands between its items, if it is a list."""


# Each of these is a keyword, a variable and a flag of `safeops run`.
TABLE = {
    "mode": Setting(_one_of(*MODES), "MODE", f"what bad input does: {', '.join(MODES)}"),
    "devices": Setting(_devices, "TYPES", "the device types to guard, such as cuda,npu", ","),
    "fallback": Setting(_fallback, "OPS", "ops to run on the CPU, such as index_put,nms", ","),
    "disable": Setting(_disable, "NAMES", "ops or patches to leave alone, or compiled", ","),
    "schedule": Setting(_one_of("raise", "hold"), "raise|hold", "what happens past a learning-rate list's end"),
    "patches": Setting(_paths, "PATH", "a patch file, or a folder of them", os.pathsep),
    "max_skips": Setting(_count, "N", "how many steps in a row mode skip may drop"),
    "max_skipped": Setting(_share, "SHARE", "the share of all steps that mode skip may drop, such as 5%"),
    "report": Setting(_path, "FILE", "write each event to this JSON Lines file"),
    "dump": Setting(_path, "FOLDER", "save the inputs of refused calls in this folder"),
    "native": Setting(_native, "auto|on|off", "whether torch's checks run in C++"),
    "trace": Setting(_one_of("nan", "off"), "nan|off", "nan finds the op that made the first NaN"),
    "gradients": Setting(_one_of("any", "finite"), "any|finite", "finite stops a step with a NaN or infinite gradient"),
}


def variable_of(name: str) -> str:
    return _PREFIX + name.upper()


_VARIABLES = {variable_of(name): name for name in TABLE}


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted[1] or quoted[2] or "" if quoted else text


def switched_off() -> bool:
    """Whether `SAFEOPS_MODE=off` is set, which overrides every argument and every other variable."""
    return _unquoted(os.environ.get("SAFEOPS_MODE", "")).strip().lower() == "off"


def variables() -> tuple[str, ...]:
    """The text of every variable: a cheap way to notice that one has changed."""
    return tuple([os.environ.get(variable, "") for variable in _VARIABLES])


def from_environment() -> Settings:
    if switched_off():
        return Settings(mode="off")
    for variable in os.environ:
        if variable.upper().startswith(_PREFIX) and variable not in _VARIABLES:
            near = catalog.suggestion(variable.upper(), _VARIABLES)
            warnings.warn(f"{inert(variable)} is not a safeops variable.{near}", SafeOpsWarning, stacklevel=2)
    return Settings(
        **{
            name: TABLE[name].parse(text, variable)
            for (variable, name), text in zip(_VARIABLES.items(), map(_unquoted, variables()))
            if text.strip()
        }
    )


def parse_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments as fields of `Settings`, without those that are unset."""
    for name in options:
        if name not in TABLE:
            near = catalog.suggestion(name, TABLE)
            raise ConfigError(f"unknown setting {name!r}.{near} Allowed: {', '.join(TABLE)}.")
    return {
        name: TABLE[name].parse(value, name)
        for name, value in options.items()
        if value is not None and not (isinstance(value, str) and not value.strip())
    }


def as_variable(name: str, texts: Sequence[str], flag: str) -> str:
    """What the setting's variable must hold, for a flag that was given once for each of `texts`.

    A list takes them all, and any other setting the last. Paths become absolute, since a worker may start elsewhere.
    """
    setting = TABLE[name]
    texts = [_unquoted(text) for text in texts]
    text = setting.separator.join(texts) if setting.separator else texts[-1]
    if not text.strip():
        return ""
    value = setting.parse(text, flag)
    return os.pathsep.join(value) if setting.parse is _paths else value if setting.parse is _path else text
