"""Patch files. Each says where a device's defect needs a remedy, or what is valid input for a library's kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safeops._core import catalog, toml
from safeops._core.errors import ConfigError
from safeops._core.policy import declarations
from safeops._core.terminal import inert

if TYPE_CHECKING:
    from packaging.markers import Marker
    from packaging.requirements import Requirement

FORMAT = 2
MAX_BYTES = 64 * 1024
AI_CPU = "ai-cpu"
_REMEDIES = ("rewrite", "cpu", "hold")
_REQUIRED = {
    "summary": "one line of text",
    "framework": f"one of {', '.join(catalog.FRAMEWORKS)}",
    "ops": 'a list of op names, such as ["index_put"]',
    "devices": 'a list of device types, such as ["npu"]',
    "remedy": f"one of {', '.join(_REMEDIES)}",
}
_KEYS = {
    **_REQUIRED,
    "requires": 'a list of PEP 508 requirements and markers, such as ["torch<2"]',
    "chips": 'a list of patterns for the device\'s name, such as ["Ascend310P*"]',
    "when": f'"{AI_CPU}", for torch\'s index_put on npu',
    "symptoms": "a list of texts that a log shows",
    "sources": "a list of links",
    "format": f"the number 1, or {FORMAT} for a file with declarations",
    "declare": "tables that each begin with [[declare]]",
}
_FOR_CHECKS = ("summary", "framework", "declare", "requires", "sources", "format")
"""The keys of a file with declarations, of which the first three are required."""


@dataclass(frozen=True)
class Patch:
    name: str
    path: Path
    summary: str
    framework: str
    ops: tuple[str, ...]
    devices: tuple[str, ...]
    remedy: str
    requires: tuple[str, ...]
    symptoms: tuple[str, ...]
    sources: tuple[str, ...]
    chips: tuple[str, ...] = ()
    when: str | None = None

    @functools.cached_property
    def unmet(self) -> str | None:
        """The first entry of `requires` that this installation fails, with what it has instead."""
        return next(filter(None, map(_unmet, self.requires)), None)


@dataclass(frozen=True)
class ChecksPatch(Patch):
    """It asks for no remedy on any device. Its `ops` are the names of what it declares."""

    targets: tuple[declarations.Target, ...] = ()
    is_built_in: bool = False


def load(paths: Iterable[str] = ()) -> tuple[Patch, ...]:
    """The patches in these files and folders, then the built-in ones. The first of each name wins."""
    found: dict[str, Patch] = {}
    own = [read(file) for path in paths for file in _files(Path(path))]
    # A copy looks at the installed packages again.
    for patch in (*own, *map(replace, _built_in(_built_in_folder()))):
        found.setdefault(patch.name, patch)
    return tuple(found.values())


@functools.cache
def _built_in(folder: Path) -> list[Patch]:
    return [read(file, trusted=True) for file in _files(folder)]


def _built_in_folder() -> Path:
    package = Path(__file__).resolve().parents[2]
    installed = package / "_patches"
    return installed if installed.is_dir() else package.parent / "patches"


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        # Hidden files are editors' backups and the `._` companions that macOS leaves.
        return sorted(f for f in path.iterdir() if f.suffix.lower() == ".toml" and not f.name.startswith("."))
    except OSError as error:
        raise ConfigError(f"{inert(str(path))}: cannot read this patch folder: {error.strerror}.") from None


def read(path: Path, trusted: bool = False) -> Patch:
    """A `trusted` file's requirements are parsed only when they matter, which spares every start-up an import."""
    try:
        return _patch(path, trusted)
    except ConfigError as error:  # it names the file, and may quote from it
        raise ConfigError(inert(str(error))) from None


def _patch(path: Path, trusted: bool) -> Patch:
    table = _Table(path, _parse(path, trusted))
    framework = catalog.choice(table.text("framework"), catalog.FRAMEWORKS, table.source("framework"))
    name = inert("-".join(path.stem.lower().split()))
    for requirement in () if trusted else table.texts("requires"):
        if _requirement(requirement) is None:
            raise table.wrong("requires", f"cannot read {requirement!r}")
    if "declare" in table.values:
        targets = declarations.read(table.values["declare"], name, framework, table.source("declare"))
        ops = tuple(dict.fromkeys(str(target.declaration.name) for target in targets))
        common = (name, path, table.text("summary"), framework, ops, (), "check", table.texts("requires"))
        return ChecksPatch(*common, (), table.texts("sources"), targets=targets, is_built_in=trusted)
    remedy = catalog.choice(table.text("remedy"), _REMEDIES, table.source("remedy"))
    ops = tuple(catalog.op_name(op, table.source("ops")) for op in table.texts("ops"))
    for op in ops:
        if "::" in op and framework != "torch":
            raise ConfigError(f"{table.source('ops')}: {op} is a torch op. Allowed: {', '.join(catalog.OPS)}.")
        allowed = remedies_for(framework, op)
        if remedy not in allowed:
            raise ConfigError(
                f"{table.source('remedy')}: {framework}'s {op} has no {remedy}. Allowed: {', '.join(allowed)}."
            )
    devices = tuple(inert(catalog.device_type(name)) for name in table.texts("devices"))
    when = table.text("when") if "when" in table.values else None
    if when is not None and (when, framework, {*ops}, {*devices}) != (AI_CPU, "torch", {"index_put"}, {"npu"}):
        raise table.wrong("when", f"got {when!r} for {framework}'s {', '.join(ops)} on {', '.join(devices)}")
    if remedy == "hold" and table.texts("chips"):
        raise ConfigError(f"{table.source('chips')}: a schedule ends alike on every chip, so hold takes no chips.")
    return Patch(
        name=name,
        path=path,
        summary=table.text("summary"),
        framework=framework,
        ops=ops,
        devices=devices,
        remedy=remedy,
        requires=table.texts("requires"),
        symptoms=table.texts("symptoms"),
        sources=table.texts("sources"),
        chips=table.texts("chips"),
        when=when,
    )


def remedies_for(framework: str, op: str) -> tuple[str, ...]:
    if op == "schedule":
        return ("hold",)
    return ("rewrite", "cpu") if (framework, op) == ("torch", "index_put") else ("cpu",)


def _parse(path: Path, trusted: bool) -> dict[str, Any]:
    try:
        if not path.is_file():  # opening a pipe would wait for ever
            raise ConfigError(f"{path}: no such patch file or folder.")
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read this patch file: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path}: a patch file may hold at most {MAX_BYTES // 1024} KiB.")
    try:
        return _built_in_table(data) if trusted else toml.loads(_decoded(data))
    except UnicodeError:
        raise ConfigError(f"{path}: a patch file must be saved as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: not valid TOML: {error}.") from None


@functools.cache
def _built_in_table(data: bytes) -> dict[str, Any]:
    """Every `enable` loads the built-in patches, and parsing them would be most of its time."""
    return toml.loads(data.decode())


def _decoded(data: bytes) -> str:
    """Windows PowerShell's `>` writes UTF-16."""
    import json  # here, since the built-in patches are read at every start-up

    return data.decode(json.detect_encoding(data))


class _Table:
    """A patch file's keys, with errors that name the file, the key and what is allowed."""

    def __init__(self, path: Path, values: dict[str, Any]) -> None:
        self.path, self.values = path, values
        version = values.get("format", FORMAT)
        if type(version) is not int or not 1 <= version <= FORMAT:
            advice = "; a newer format needs a newer safeops" if type(version) is int and version > FORMAT else ""
            raise self.wrong("format", f"got {version!r}{advice}")
        for key in values:
            if key not in _KEYS:
                near = catalog.suggestion(key.lower(), _KEYS)
                raise ConfigError(f"{path}: unknown key {key!r}.{near} Allowed: {', '.join(_KEYS)}.")
        declares = "declare" in values
        if declares and version == 1:
            raise self.wrong("format", "got 1, which has no declarations")
        for key in values if declares else ():
            if key not in _FOR_CHECKS:
                raise ConfigError(
                    f"{self.source(key)} is for a remedy. Keep remedies and declarations in separate files."
                )
        for key in _FOR_CHECKS[:3] if declares else _REQUIRED:
            if not values.get(key):
                raise self.wrong(key, "missing or empty")

    def source(self, key: str) -> str:
        return f"{self.path}: key {key!r}"

    def wrong(self, key: str, problem: str) -> ConfigError:
        return ConfigError(f"{self.source(key)}: {problem}. Allowed: {_KEYS[key]}.")

    def text(self, key: str) -> str:
        value = self.values[key]
        if not isinstance(value, str):
            raise self.wrong(key, f"got {value!r}")
        return value

    def texts(self, key: str) -> tuple[str, ...]:
        value = self.values.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) and item.strip() for item in value):
            raise self.wrong(key, f"got {value!r}")
        return tuple(value)


def _requirement(text: str) -> Requirement | Marker | None:
    from packaging.markers import Marker  # slow to import
    from packaging.requirements import Requirement

    try:
        try:
            marker = Marker(text)
        except ValueError:
            requirement = Requirement(text)
            if requirement.marker is not None:
                requirement.marker.evaluate()
            return requirement
        marker.evaluate()  # some markers parse, yet compare things that cannot be compared
    except Exception:  # packaging raises several unrelated types, which differ between its releases
        return None
    return marker


def _unmet(text: str) -> str | None:
    from importlib import metadata

    from packaging.requirements import Requirement
    from packaging.version import InvalidVersion, Version

    entry = _requirement(text)
    marker = entry.marker if isinstance(entry, Requirement) else entry
    if marker is not None and not marker.evaluate():
        return f"requires {marker}, which is false here"
    if not isinstance(entry, Requirement):
        return None
    try:
        version = metadata.version(entry.name)
    except metadata.PackageNotFoundError:
        return f"requires {entry.name}{entry.specifier}, which is not installed"
    try:
        matches = not entry.specifier or entry.specifier.contains(Version(version), prereleases=True)
    except InvalidVersion:
        matches = False
    return None if matches else f"requires {entry.name}{entry.specifier}, found {version}"
