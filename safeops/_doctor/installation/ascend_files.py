"""Find Ascend's toolkit (CANN) and driver, and read their versions from the files that they install."""

from __future__ import annotations

import json
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path

from safeops._doctor.installation.versions import ascend_release, dotted, numbers, tables

MAX_BYTES = 1 << 20  # real version files have one or two thousand
INSTALL_INFO = Path("/etc/ascend_install.info")
DEFAULT_ROOT = Path("/usr/local/Ascend")

_GENERATION = re.compile(r"V\d{3}R\d{3}C\d\d")


class VersionFileError(Exception):
    """Its arguments are the file, and what completes "the file ..."."""


@dataclass(frozen=True)
class Package:
    file: Path
    version: str
    generation: str | None = None  # such as V100R001C18
    compatible: frozenset[str] = frozenset()  # the generations that it works with


def read_pairs(file: Path) -> dict[str, str]:
    """The `key=value` lines of a version file, keys in lower case; nothing if there is no such file."""
    try:
        if not stat.S_ISREG(file.stat().st_mode):  # opening a FIFO would block
            raise VersionFileError(file, "is not a regular file")
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as failure:
        raise VersionFileError(file, f"cannot be read: {failure.strerror}") from None
    if len(data) > MAX_BYTES:
        raise VersionFileError(file, f"is larger than {MAX_BYTES >> 20} MiB, so it is no version file")
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\0", "")
    pairs = (line.partition("=") for line in text.splitlines())
    return {key.strip().lower(): value.strip().strip("\"'") for key, equals, value in pairs if equals}


def roots() -> list[Path]:
    recorded = read_pairs(INSTALL_INFO).get("driver_install_path_param")
    return [Path(recorded), DEFAULT_ROOT] if recorded else [DEFAULT_ROOT]


def default_home() -> Path | None:
    homes = (root / name for root in roots() for name in ("cann", "ascend-toolkit/latest"))
    return next(filter(os.path.isdir, homes), None)


def toolkit(home: Path) -> Package | None:
    for file in (*sorted(home.glob("*-linux/ascend_*_install.info")), home / "ascend_toolkit_install.info"):
        pairs = read_pairs(file)
        if ascend_release(pairs.get("version")):
            return _package(file, pairs)
    file = home / "version.cfg"
    for key, value in read_pairs(file).items():
        release = value.strip("[]").rpartition(":")[2]  # [7.6.0.1.220:8.0.0]
        if key.endswith("_running_version") and ascend_release(release):
            return Package(file, release)
    file = home / "compiler" / "version.info"
    pairs = read_pairs(file)
    for release in (pairs.get("version_dir", ""), _release_of_component(pairs.get("version", ""))):
        if ascend_release(release):
            return Package(file, release)
    return None


def driver(home: Path | None) -> Package | None:
    """The installed driver. A container often has it beside the toolkit, with no record in /etc."""
    for root in (*roots(), *(list(home.parents)[:2] if home else ())):
        file = root / "driver" / "version.info"
        pairs = read_pairs(file)
        if pairs.get("version"):
            return _package(file, pairs)
    return None


def _package(file: Path, pairs: dict[str, str]) -> Package:
    generation = _GENERATION.match(pairs.get("innerversion", ""))
    compatible = frozenset(_GENERATION.findall(pairs.get("compatible_version", "")))
    return Package(file, pairs["version"], generation[0] if generation else None, compatible)


def _release_of_component(version: str) -> str:
    """Five numbers are a component's version, which names the release's line only from 8.2 on."""
    parts = numbers(version)
    if len(parts) < 5:
        return version
    line = dotted(parts[:2])
    return line if parts >= (8, 2) else tables()["cann_component"].get(line, "")
