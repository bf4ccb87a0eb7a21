"""Which library a path in a log belongs to. libraries.toml only adds spellings and hints: any library is named."""

from __future__ import annotations

import re

from safeops._doctor.logs.faults import KnownLibrary, known_libraries

PYTHON, GENERATED, TRITON = "Python", "generated code", "Triton"
FRAMEWORKS = ("torch", "torch_npu", "paddle", "mindspore")
RUNTIMES = ("CANN", "TensorFlow", "XLA", "ROCm")
# These only pass a call on, or notice a fault.
PLUMBING = (PYTHON, GENERATED, TRITON, "safeops", "wrapt", "decorator", *FRAMEWORKS)

_INSTALLED = re.compile(r"(?:site|dist)-packages/(?:[^/]{1,200}\.egg/)?([\w-]{1,100})")
_PYTHON_PATHS = {
    GENERATED: re.compile(
        r"torchinductor|/_inductor/runtime/compile_tasks|inductor_cache|torch_compile_cache|^<(eval_with_key|string|decorator)"
    ),
    PYTHON: re.compile(r"/lib(64)?/python\d|/Lib/|^<frozen|/bin/[\w-]+$|\.exe/__main__\.py$"),
    "safeops": re.compile(r"/safeops/(_|testing/)"),
    "torch": re.compile(r"/pytorch/torch/"),
    TRITON: re.compile(r"/triton/(runtime|compiler|backends)/"),
}
_SOURCE_PATHS = {
    "torch": re.compile(r"(^|/)(aten/src|ATen|c10|torch/csrc|THC|THCUNN|torch-xpu-ops)/"),
    "torch_npu": re.compile(r"(^|/)(torch_npu|op-plugin|op_plugin)/"),
    "paddle": re.compile(r"(^|/)paddle/(phi|fluid|pten)/"),
    "mindspore": re.compile(r"(^|/)mindspore/(ccsrc|core|ops)/"),
    "TensorFlow": re.compile(r"(^|/)tensorflow/"),
    "XLA": re.compile(r"(^|/)xla/"),
    "ROCm": re.compile(r"(^|/)(clr|hipamd|rocclr)/"),
    "CANN": re.compile(r"(?i)/(ascend|opp|ascendc)/"),
}
# A project's own folder is the one above these.
_PROJECT = re.compile(r"(?<![^/])([A-Za-z][\w.+-]{1,100})/(?:_ext[\w-]{0,9}/)?(?:csrc|src|include|kernels?|cuda|ops)/")
_NO_PROJECT = {"workspace", "project", "usr", "local", "tmp", "root", "home", "app", "build", "work", "opt", "io"}


def _slashed(path: str) -> str:
    return re.sub(r"\\+", "/", path)


def is_installed(path: str) -> bool:
    return of_python(path) in PLUMBING or bool(_INSTALLED.search(_slashed(path)))


def listed(name: str | None) -> KnownLibrary | None:
    """The table's row for a library's name, its folder or its compiled module."""
    plain = re.sub(r"-(v?\d.*|main|master|src)$", "", (name or "").lower()).replace("-", "_")
    return next((row for row in known_libraries() if name == row.name or plain in row.folders), None)


def _listed_in(path: str) -> str | None:
    """The innermost that the table knows, since libraries carry copies of each other."""
    rows = (listed(folder) for folder in reversed(path.split("/")[:-1]))
    return next((row.name for row in rows if row), None)


def of_python(path: str) -> str | None:
    """None for the user's own file."""
    path = _slashed(path)
    if installed := _INSTALLED.search(path):
        package = TRITON if installed[1] == "triton" else installed[1]
        return package if package in PLUMBING else _listed_in(path[installed.start() :]) or package
    return next((name for name, form in _PYTHON_PATHS.items() if form.search(path)), None) or _listed_in(path)


def of_source(path: str) -> str | None:
    """For a kernel's source, which has the path of the machine that built it."""
    path = _slashed(path)
    if path.endswith(".py"):
        return of_python(path)
    if name := next((name for name, form in _SOURCE_PATHS.items() if form.search(path)), None) or _listed_in(path):
        return name
    project = _INSTALLED.search(path) or _PROJECT.search(path)
    return project[1] if project and project[1] not in _NO_PROJECT else None
