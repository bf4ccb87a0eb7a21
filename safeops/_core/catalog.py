"""The names that settings, patch files, errors and events share, and how to read them as people type them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from typing import Any

from safeops._core.checks.descriptions import Description, RoleCheck
from safeops._core.errors import ConfigError

FRAMEWORKS = ("torch", "mindspore", "paddle")

OPS: dict[str, Description] = {}
"""Every op by its name. Importing safeops fills it from `safeops._ops`."""

DECLARED: dict[str, Description] = {}
"""The functions, kernels and ops with checks from `safeops.checked` or a patch file, by name."""
PATCH_OF: dict[str, str] = {}
"""For each of those that a patch file declared, the name of that patch."""

NATIVE = "native checks"
READS = "host reads"
COMPILED = "compiled"  # code and captured graphs; `disable` takes this name too
"""These three are installed like an op's guard, and have a status under these names."""

# These devices hold no values, or would compile a graph for each read of one.
UNREADABLE_DEVICES = frozenset({"meta", "xla", "lazy"})

_DEVICE_ALIASES = {"gpu": "cuda", "ascend": "npu"}
_KERNEL_NAME = re.compile(r"(\w+::\w+)(\.\w+)?")


def describe(name: str, *checks: RoleCheck, **fields: Any) -> None:
    """Add an op. `fields` are those of `Description`."""
    if name in OPS:
        raise ConfigError(f"There is an op called {name!r} already.")
    OPS[name] = Description(name, checks, **fields)


def declare(described: Description, patch: str | None) -> None:
    """Add a user's op. Two of one name, as from two modules, share their settings."""
    earlier = DECLARED.get(described.name, described)
    DECLARED[described.name] = described._replace(aliases=tuple(dict.fromkeys(earlier.aliases + described.aliases)))
    if patch is None:
        PATCH_OF.pop(described.name, None)
    else:
        PATCH_OF[described.name] = patch


def declared_names() -> set[str]:
    """Every name by which a setting can reach one of those."""
    return {name for described in list(DECLARED.values()) for name in described.aliases}


def description(name: str) -> Description:
    """A blank one for a name that only errors and remedies use, such as `safe_loss` or `aten::cumsum`."""
    return OPS.get(name) or DECLARED.get(name) or Description(name)


def names_of(op: str) -> tuple[str, ...]:
    """Every name by which a setting can reach `op`."""
    return (op, *filter(None, [description(op).family]), *(DECLARED[op].aliases if op in DECLARED else ()))


def suggestion(word: str, allowed: Iterable[str]) -> str:
    """A sentence that names the nearest allowed word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(allowed), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def choice(word: str, allowed: Iterable[str], source: str) -> str:
    """`word` as one of `allowed`, whatever its case and spacing; `source` says where it was written."""
    allowed = list(allowed)
    plain = word.strip().lower()
    if plain not in allowed:
        raise ConfigError(
            f"{source}: unknown value {word!r}.{suggestion(plain, allowed)} Allowed: {', '.join(allowed)}."
        )
    return plain


def device_type(name: str) -> str:
    """The type of a device named in any framework's way: `GPU`, `cuda:0` and `cuda` are all `cuda`."""
    plain = name.partition(":")[0].strip().lower()
    return _DEVICE_ALIASES.get(plain, plain)


def kernel_name(name: str) -> str | None:
    """`aten::cumsum` for any form of it, such as `aten::cumsum_` or `aten::cumsum.out`; None for other text."""
    match = _KERNEL_NAME.fullmatch(name.strip().lower())
    if match is None:
        return None
    return match[1] if match[1].endswith("__") else match[1].removesuffix("_")


def op_name(word: str, source: str) -> str:
    """`word` as a safeops op, or as a torch op written `namespace::name`."""
    return kernel_name(word) or choice(word, (*OPS, "aten::NAME"), source)
