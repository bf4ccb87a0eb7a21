"""CANN against Ascend's driver, and against torch_npu and MindSpore. None of this needs a device."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from importlib.metadata import Distribution
from pathlib import Path

from packaging.version import InvalidVersion, Version

from safeops._doctor.installation import ascend_files
from safeops._doctor.installation.ascend_files import Package
from safeops._doctor.installation.finding import Finding, error, note, warning
from safeops._doctor.installation.versions import ascend_release, dotted, numbers, same_release, tables

_SOURCE = "Source the set_env.sh of the CANN that you mean to use."
# table: the distributions that it covers
_FRAMEWORKS = {"torch_npu": ("torch-npu",), "mindspore": ("mindspore", "mindspore-ascend")}


def check(installed: Mapping[str, Distribution]) -> Iterator[Finding]:
    if "torch-npu" in installed and "torch" in installed:
        yield from _check_torch(installed["torch-npu"], installed["torch"])
    try:
        yield from _check_toolkit(installed)
    except ascend_files.VersionFileError as failure:
        file, problem = failure.args
        yield warning(
            "ascend",
            f"{file.name} {problem}",
            where=file,
            expected="a small, readable file of key=value lines",
            fix="Check its permissions, or install its package again.",
        )


def _check_toolkit(installed: Mapping[str, Distribution]) -> Iterator[Finding]:
    chosen = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    home = Path(chosen).absolute() if chosen else ascend_files.default_home()
    toolkit = ascend_files.toolkit(home) if home else None
    if home and not os.path.isdir(home):
        found = "the folder that should hold CANN does not exist"
        yield error("ascend", found, where=home, expected="CANN in ASCEND_HOME_PATH", fix=_SOURCE)
    elif home and not toolkit:
        found = "no file in this folder gives CANN's version, so it is unknown"
        yield warning("ascend", found, where=home, expected="CANN in ASCEND_HOME_PATH", fix=_SOURCE)
    elif home and not chosen:
        found = "CANN is installed, but ASCEND_HOME_PATH is not set"
        yield warning("ascend", found, where=home, expected="CANN's variables in this shell", fix=_SOURCE)

    if toolkit:
        fitting = [f"{table} {', '.join(fit)}" for table in _FRAMEWORKS if (fit := _fitting(table, toolkit))]
        fitting += [f"driver {driver}" for driver in _paired_driver(toolkit)]
        pairs = f"pairs with {'; '.join(fitting)}" if fitting else "is unknown to this version of safeops"
        yield note("ascend", f"CANN {toolkit.version} {pairs}", toolkit.file)
        for table, names in _FRAMEWORKS.items():
            for name in installed.keys() & names:
                yield _check_framework(table, installed[name].version, toolkit)

    driver = ascend_files.driver(home)
    if driver and toolkit:
        yield _check_driver(driver, toolkit)
    elif driver and not home:
        found = f"driver {driver.version} is installed, but no CANN was found"
        yield warning("ascend", found, where=driver.file, expected="CANN in ASCEND_HOME_PATH", fix=_SOURCE)
    elif not driver:
        yield note("ascend", "no Ascend driver is installed")


def _fitting(table: str, toolkit: Package) -> list[str]:
    rows = tables()[table].items()
    return [version for cann, versions in rows if same_release(cann, toolkit.version) for version in versions]


def _paired_driver(toolkit: Package) -> list[str]:
    return [driver for cann, driver in tables()["ascend_driver"].items() if same_release(cann, toolkit.version)]


def _check_framework(table: str, version: str, toolkit: Package) -> Finding:
    try:
        public = Version(version).public
    except InvalidVersion:
        public = version
    wanted = sorted((cann for cann, versions in tables()[table].items() if public in versions), key=ascend_release)
    if not wanted:
        return note("ascend", f"the CANN that {table} {version} needs is unknown to this version of safeops")
    if any(same_release(cann, toolkit.version) for cann in wanted):
        return note("ascend", f"{table} {version} fits CANN {toolkit.version}")
    expected = f"CANN {' or '.join(wanted)}"
    if not _known_to_differ(toolkit.version, wanted):
        return note("ascend", f"{table} {version} pairs with {expected}; whether {toolkit.version} fits is unknown")
    others = _fitting(table, toolkit)
    return warning(
        "ascend",
        f"{table} {version} does not pair with CANN {toolkit.version}",
        where=toolkit.file,
        expected=expected,
        fix=f"Install {expected}" + (f", or {table} {' or '.join(others)}." if others else "."),
    )


def _known_to_differ(version: str, wanted: list[str]) -> bool:
    """A release that the tables lack may still fit, if it is in a wanted line or newer than they know."""
    releases = {ascend_release(cann) for table in _FRAMEWORKS for cann in tables()[table]}
    release = ascend_release(version)
    other_line = all(release[:2] != ascend_release(cann)[:2] for cann in wanted)
    return release in releases or (other_line and release[:2] <= max(releases)[:2])


def _check_driver(driver: Package, toolkit: Package) -> Finding:
    paired = _paired_driver(toolkit)
    # Inferred, as Ascend publishes no table: each lists the generations of the other that it knows to work.
    if driver.generation and toolkit.generation and (driver.compatible or toolkit.compatible):
        fits = driver.generation in {toolkit.generation, *toolkit.compatible} or toolkit.generation in driver.compatible
        reason = f"neither lists the other's generation ({driver.generation}, {toolkit.generation})"
    elif paired and ascend_release(driver.version):
        fits = ascend_release(driver.version) >= ascend_release(paired[0])
        reason = "the driver is the older release"
    else:
        found = f"whether driver {driver.version} fits CANN {toolkit.version} is unknown"
        return note("ascend", found, driver.file)
    if fits:
        return note("ascend", f"driver {driver.version} fits CANN {toolkit.version}", driver.file)
    expected = f"driver {paired[0]}" if paired else f"the driver released with CANN {toolkit.version}"
    rows = tables()["ascend_driver"].items()
    others = [f"CANN {cann}" for cann, version in rows if same_release(version, driver.version)]
    return warning(
        "ascend",
        f"driver {driver.version} probably does not fit CANN {toolkit.version}: {reason}",
        where=driver.file,
        expected=expected,
        fix=f"Install {', or '.join([f'{expected} and its firmware', *others])}.",
    )


def _check_torch(adapter: Distribution, torch: Distribution) -> Iterator[Finding]:
    needed, found = numbers(adapter.version)[:3], numbers(torch.version)[:3]
    if needed != found:
        yield (warning if needed[:2] == found[:2] else error)(
            "ascend",
            f"torch_npu {adapter.version} was not built for torch {torch.version}",
            where=adapter.locate_file("torch_npu"),
            expected=f"torch {dotted(needed)}",
            fix=f"pip install torch=={dotted(needed)}",
        )
