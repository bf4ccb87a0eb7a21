"""The device types to guard, as people write them. A name that matches nothing would turn the guards off."""

from __future__ import annotations

import re
import unicodedata

from safeops._core import catalog
from safeops._core.errors import ConfigError

KNOWN = (
    *("cpu", "cuda", "npu", "xpu", "mps", "hpu", "ipu", "mtia", "maia", "hip", "ve", "vulkan", "privateuseone"),
    *("mlu", "musa", "gcu", "sdaa", "supa", "dcu", "intel_gpu", "intel_hpu", "iluvatar_gpu", "metax_gpu"),
    *("biren_gpu", "custom_cpu", "gpu_pinned", "xpu_pinned"),
    *sorted(catalog.UNREADABLE_DEVICES),
)
"""Those of the frameworks and of vendors' plug-ins. A plug-in may choose any name, so others are allowed too."""

_EVERY = frozenset({"all", "any", "*"})
# These look like names, but ask for something that the setting cannot do.
_NO_NAMES = frozenset({"auto", "default", "none", "null", "no", "off", "false", "yes", "on", "true"})
_NAME = re.compile(r"[a-z][a-z0-9_-]*")
_NUMBERS = re.compile(r":\s*\d+(\s*,\s*\d+\b)*")  # as in `cuda:0,1`
_WORD = re.compile(r"""[^\s,;\u3001"'\u2018\u2019\u201c\u201d\[\](){}]+""")


def parse(text: str, source: str) -> frozenset[str]:
    """Empty for every readable device. NFKC gives a Chinese keyboard's punctuation its ASCII form."""
    words = _WORD.findall(_NUMBERS.sub("", unicodedata.normalize("NFKC", text)))
    names = frozenset(map(catalog.device_type, words))
    for word in words:
        name = catalog.device_type(word)
        if name in _NO_NAMES or not (name in _EVERY or _NAME.fullmatch(name)):
            numbered = " Devices are chosen by type, not by number." if re.fullmatch(r"-?\d+", name) else ""
            raise ConfigError(
                f"{source}: {word!r} is not a device type.{numbered} Allowed: all, or types such as cuda, npu and "
                "cpu, with commas between them. To guard nothing, set SAFEOPS_MODE=off."
            )
    if names.isdisjoint(_EVERY):
        return names
    if unreadable := names & catalog.UNREADABLE_DEVICES:
        raise ConfigError(f"{source}: all leaves out {min(unreadable)}. To guard that too, name each device type.")
    return frozenset()


def doubt(name: str, source: str) -> str | None:
    """What to tell the user of a name that no known device has."""
    if name in KNOWN:
        return None
    return (
        f"safeops: {source} names {name!r}, which is no device type that safeops knows, so it matches nothing "
        f"unless a plug-in adds that device.{catalog.suggestion(name, (*KNOWN, 'ascend'))}"
    )
