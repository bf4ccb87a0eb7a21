"""Whether each framework starts, and whether its companions' versions fit it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.metadata import Distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from safeops._doctor.installation.ask import ask
from safeops._doctor.installation.finding import Finding, error, note, warning
from safeops._doctor.installation.interpreter import Interpreter
from safeops._doctor.installation.versions import Numbers, dotted, numbers, tables

TIME_LIMIT = 180  # seconds; a first import from a network disk takes minutes

_NAMES = ("torch", "mindspore", "paddle")
_SEE_BELOW = "Repair any library, driver or version named below first."
# step: what it does, and what to do when it fails
_STEPS = {
    "start": ("starting Python for {name}", "Check LD_PRELOAD, PYTHONPATH and any sitecustomize module."),
    "import": ("importing {name}", f"{_SEE_BELOW} Otherwise install {{name}} again."),
    "numpy": ("computing with a NumPy array in {name}", "Install a NumPy that {name} was built for."),
    "cudnn": ("asking cuDNN for its version in {name}", f"{_SEE_BELOW} Otherwise install cuDNN again."),
    "device": ("a first addition on the device in {name}", f"{_SEE_BELOW} Check that the device is free."),
    "torch_npu": ("importing torch_npu", f"Source CANN's set_env.sh. {_SEE_BELOW}"),
    "torchvision": ("running torchvision's nms", "Install torch and torchvision together, from one index."),
    "exit": ("exiting Python after using {name}", f"{_SEE_BELOW} Otherwise install {{name}} again."),
}


@dataclass(frozen=True)
class Build:
    """What a framework said about itself. What it did not live to say is empty."""

    name: str
    location: str = ""
    version: str = ""
    cuda: Numbers = ()
    architectures: Sequence[str] = ()  # sm_86 is machine code, compute_86 is PTX
    cudnn: Numbers = ()  # the one it was compiled against
    cudnn_file: str | None = None  # torch: the one it loaded
    cudnn_folder: str | None = None  # Paddle: where it looks first
    cudnn_bundled: bool = False  # Paddle: whether it was built for NVIDIA's wheels
    failures: Mapping[str, str] = field(default_factory=dict)


def present(python: Interpreter) -> dict[str, str]:
    """Each installed framework's folder. Only the interpreter itself knows of its editable installs."""
    answer = ask("locate", *_NAMES, timeout=TIME_LIMIT, python=python)
    if answer.failures:  # no child lives, so go by the files, and let starting each framework say why
        specs = filter(None, (PathFinder.find_spec(name, python.path) for name in _NAMES))
        return {spec.name: str(Path(spec.origin).parent) for spec in specs if spec.origin}
    return answer.facts


def start(name: str, location: str, python: Interpreter) -> Build:
    answer = ask("framework", name, timeout=TIME_LIMIT, python=python)
    facts = {key: value for key, value in answer.facts.items() if key != "step"}
    facts.update(cuda=numbers(facts.get("cuda"))[:2], cudnn=numbers(facts.get("cudnn")))
    return Build(name, location, failures=answer.failures, **facts)


def check(build: Build) -> Iterator[Finding]:
    if not build.failures:
        kind = f", built for CUDA {dotted(build.cuda)}," if build.cuda else ""
        yield note(build.name, f"{build.name} {build.version}{kind} imports and computes", build.location)
    for step, failure in build.failures.items():
        action, fix = (text.format(name=build.name) for text in _STEPS[step])
        yield error(build.name, f"{action} {failure}", where=build.location, expected="no failure", fix=fix)


def check_versions(
    builds: Sequence[Build], installed: Mapping[str, Distribution], python: Interpreter
) -> Iterator[Finding]:
    if not builds:
        yield note("versions", "none of torch, mindspore and paddle is installed in this Python")
    for name in ("torch", "mindspore", "paddlepaddle", "paddlepaddle-gpu"):
        if name in installed and "numpy" in installed:
            yield from _check_numpy(name, installed[name], installed["numpy"], python)
    if "torch" in installed and "torchvision" in installed:
        yield from _check_torchvision(installed["torch"], installed["torchvision"])


def _check_numpy(name: str, framework: Distribution, numpy: Distribution, python: Interpreter) -> Iterator[Finding]:
    markers = {**python.markers, "extra": ""}
    needs = SpecifierSet()
    for row in tables()["numpy"]:
        if row["framework"] == name and dotted(numbers(framework.version)) in SpecifierSet(row["versions"]):
            needs &= row["needs"]
    for line in framework.requires or ():
        with contextlib.suppress(ValueError):  # old wheels have requirements that no longer parse
            wanted = Requirement(line)
            if wanted.name.lower() == "numpy" and (not wanted.marker or wanted.marker.evaluate(markers)):
                needs &= wanted.specifier
    if dotted(numbers(numpy.version)) not in needs:
        yield warning(
            "numpy",
            f"NumPy {numpy.version} does not fit {name} {framework.version}",
            where=numpy.locate_file("numpy"),
            expected=f"numpy{needs}",
            fix=f'pip install "numpy{needs}"',
        )


def _check_torchvision(torch: Distribution, vision: Distribution) -> Iterator[Finding]:
    major, minor = (*numbers(torch.version), 0, 0)[:2]
    offset = tables()["torchvision_offset"].get(str(major))
    if offset is not None and numbers(vision.version)[:2] != (0, minor + offset):
        yield warning(
            "torchvision",
            f"torchvision {vision.version} was not built for torch {torch.version}",
            where=vision.locate_file("torchvision"),
            expected=f"torchvision 0.{minor + offset}",
            fix=f'pip install "torch=={torch.version}" "torchvision==0.{minor + offset}.*", from the index '
            "that torch came from",
        )
