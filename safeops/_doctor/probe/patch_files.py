"""Write a defect as a patch file that applies to this installation's versions alone."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from packaging.version import InvalidVersion, Version

from safeops._backends import EXTENSIONS
from safeops._core.policy import patches

# The distributions of each framework and of the vendors' plug-ins for it.
_DISTRIBUTIONS = {
    "torch": r"torch|torch-({device}|npu)|intel-extension-for-pytorch|habana-torch-plugin",
    "mindspore": r"mindspore(-(gpu|ascend|cuda\d+|dev))?",
    "paddle": r"paddlepaddle(-\w+)?|paddle-(custom-.+|{device})",
}


def pins(framework: str, device: str, modules: Sequence[str]) -> dict[str, str]:
    """By distribution, a requirement for its installed version. `modules` are the ones that the user named."""
    pattern = re.compile(_DISTRIBUTIONS[framework].format(device=re.escape(_normal(device))))
    # Since Python 3.10. Before it, a package is taken to be named as its distribution is.
    owners: dict[str, list[str]] = getattr(metadata, "packages_distributions", dict)() if modules else {}
    packages = [module.partition(".")[0] for module in modules]
    named = {_normal(name) for package in packages for name in owners.get(package, [package])} - {"safeops"}
    named |= {name for name, extension in EXTENSIONS.items() if extension.framework == framework}
    found: dict[str, str] = {}
    for distribution in metadata.distributions():
        name = _normal(distribution.metadata["Name"] or "")
        is_plug_in = framework == "torch" and any(
            entry.group == "torch.backends" for entry in distribution.entry_points
        )
        if name in named or is_plug_in or pattern.fullmatch(name):
            try:
                found.setdefault(name, f"{name}=={Version(distribution.version)}")
            except InvalidVersion:  # no requirement could match it
                found.setdefault(name, name)
    return found


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def requirements(pinned: dict[str, str], op: str) -> list[str]:
    """A library such as torchvision matters only to its own ops."""
    return sorted(pin for name, pin in pinned.items() if name not in EXTENSIONS or op in EXTENSIONS[name].ops)


def text(framework: str, device: str, op: str, remedy: str, summary: str, requires: Sequence[str]) -> str:
    table = {
        "format": patches.FORMAT,
        "summary": summary,
        "framework": framework,
        "ops": [op],
        "devices": [device],
        "remedy": remedy,
        "requires": list(requires),
    }
    return "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())  # this much JSON is TOML too


def save(folder: Path, name: str, content: str) -> tuple[Path, str]:
    """The file that holds `content`, and what was done. A different file keeps its name and its content."""
    first = folder / f"{_normal(name)}.toml"
    path, number = first, 1
    while True:
        try:
            with path.open("xb") as file:
                file.write(content.encode())
            return path, "written" if path == first else f"written beside {first.name}, which is different"
        except FileExistsError:
            if path.is_file() and path.read_bytes() == content.encode():
                return path, "already there"
        number += 1
        path = first.with_name(f"{first.stem}-{number}.toml")
