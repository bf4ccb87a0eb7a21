"""`safeops probe`: test a device's kernels, and write patches for the bad ones."""

from __future__ import annotations

import argparse
import importlib.util
import os
import re
import sys
from pathlib import Path

from safeops._core import catalog
from safeops._core.catalog import names_of
from safeops._core.errors import ConfigError
from safeops._core.evidence import console
from safeops._core.policy.policy import Policy
from safeops._core.settings import Settings
from safeops._core.terminal import excerpt, inert
from safeops._doctor.probe import patch_files, session
from safeops._doctor.probe.inquiry import Defect, Verdict
from safeops._doctor.text import paragraph

_SUMMARIES = {"missing": "has no kernel", "faulting": "fails on valid input", "wrong": "gives wrong results"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", metavar="D", help="such as cuda, npu:1 or cpu (default: the accelerator)")
    parser.add_argument(
        "--import",
        dest="imports",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module or .py file to import first, such as a vendor's plug-in; may be repeated",
    )
    parser.add_argument("--write", metavar="DIR", type=Path, help="save a patch file for each defect in this folder")


def run(arguments: argparse.Namespace) -> int:
    device = None if arguments.device is None else _device(arguments.device)
    frameworks = [name for name in catalog.FRAMEWORKS if _is_installed(name)]
    if not frameworks:
        raise ConfigError("probe needs torch, MindSpore or Paddle, and none is installed.")
    folder = None if arguments.write is None else _folder(arguments.write)
    reports = []
    for framework in frameworks:
        report = session.probe(framework, device, arguments.imports, _show_progress)
        _show_progress("")
        reports.append(report)
        if report.verdict is not None:
            _show_verdict(framework, report, report.verdict, folder)
        elif report.trouble is not None:
            print(paragraph("", f"{framework}: {report.trouble}. Run `safeops doctor` to check the installation."))
        elif device is None:
            print(f"{framework} sees only the CPU, so nothing was probed.")
        elif len(frameworks) > 1:
            print(f"{framework} has no device {device}.")
    if not any(report.verdict or report.trouble for report in reports):
        advice = "If a plug-in adds the device, name it with --import. If it should be there, run `safeops doctor`."
        if device is not None:
            raise ConfigError(f"--device: there is no {device} in {' or '.join(frameworks)}. {advice}")
        print(f"{advice}\nTo test the CPU's own kernels, pass --device cpu.")
    defects = [defect for report in reports if report.verdict for defect in report.verdict.defects]
    if any(defect.remedy for defect in defects):
        variable = f"To use the patches, set SAFEOPS_PATCHES={inert(str(folder))}"
        print(variable if folder else "To save the remedies as patch files, run this again with --write DIR.")
    return 1 if defects or any(report.trouble for report in reports) else 0


def _is_installed(framework: str) -> bool:
    spec = importlib.util.find_spec(framework)
    return spec is not None and spec.origin is not None  # a mere folder of that name has no origin


def _device(name: str) -> str:
    match = re.fullmatch(r"\s*(\w+)(:[0-9]+)?\s*", name)
    if match is None:
        raise ConfigError(f"--device: expected a name such as cuda, npu:1 or cpu, got {name!r}.")
    return catalog.device_type(match[1]) + (match[2] or "")


def _folder(path: Path) -> Path:
    """Made first, so that a bad path costs no time, and so that SAFEOPS_PATCHES can name it even if it stays empty."""
    folder = Path(os.path.abspath(os.path.expanduser(path)))
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"--write: cannot make the folder {path}: {error.strerror}.") from None
    return folder


def _show_progress(text: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        print(f"\r{text:<79.79}\r", end="", file=sys.stderr, flush=True)
    elif text:
        console.say(text)


def _show_verdict(framework: str, report: session.Report, verdict: Verdict, folder: Path | None) -> None:
    kind = catalog.device_type(str(report.device))
    for defect in verdict.defects:
        print(paragraph(f"{defect.kind:<10}", f"{defect.op} {_SUMMARIES[defect.kind]} on {report.device}"))
        _detail("case", defect.case)
        _detail("found", excerpt(defect.detail, 300))
        if defect.also:
            _detail("affects", f"{', '.join(defect.also)}, which {'need' if defect.also[1:] else 'needs'} no patch")
        _detail("remedy", _remedy(framework, kind, defect))
        if folder is not None and defect.remedy is not None:
            _detail("patch", _save(folder, framework, kind, defect, report.pins))
    for quirk in verdict.quirks:
        print(paragraph(f"{'warning':<10}", f"{quirk.case} fails on the CPU, so no fallback helps: {quirk.detail}"))
    if verdict.unsupported:
        print(paragraph(f"{'skipped':<10}", f"not supported here: {', '.join(verdict.unsupported)}"))
    count = len(verdict.defects)
    found = f"{count} {'defect' if count == 1 else 'defects'} found" if count else "no defect found"
    print(f"{framework} on {report.device}: {found}; {len(verdict.sound)} ops are sound, {verdict.cases} cases passed.")


def _detail(name: str, text: str) -> None:
    print(paragraph(f"{'':<10}{name + ':':<9}", text))


def _remedy(framework: str, device: str, defect: Defect) -> str:
    if defect.remedy is None:
        return "none works, so there is no patch. Run `safeops doctor`, then report the case to the vendor."
    built_in = Policy(Settings()).remedy(framework, names_of(defect.op), device)
    if built_in is not None and built_in.kind == defect.remedy:
        limit = ", to the calls that may reach the AI CPU" if built_in.when else ""
        return f"{defect.remedy} works, and safeops already applies it because of {built_in.cause}{limit}"
    return f"cpu works (SAFEOPS_FALLBACK={defect.op})" if defect.remedy == "cpu" else f"{defect.remedy} works"


def _save(folder: Path, framework: str, device: str, defect: Defect, pins: dict[str, str]) -> str:
    op, requires = defect.op, patch_files.requirements(pins, defect.op)
    summary = f"{op} {_SUMMARIES[defect.kind]} on {device}; safeops probe found it with {defect.case}"
    content = patch_files.text(framework, device, op, str(defect.remedy), summary, requires)
    try:
        path, action = patch_files.save(folder, f"{framework}-{device}-{op}", content)
    except OSError as error:
        raise ConfigError(f"--write: cannot save a patch in {folder}: {error.strerror}.") from None
    return f"{path} ({action}), for {', '.join(requires) or 'any version'}"
