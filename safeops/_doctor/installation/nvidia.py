"""NVIDIA's driver against the CUDA runtime against nvcc, and each GPU against each build."""

from __future__ import annotations

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from safeops._doctor.child import run_program
from safeops._doctor.installation import libraries
from safeops._doctor.installation.ask import ask
from safeops._doctor.installation.finding import Finding, error, note, warning
from safeops._doctor.installation.frameworks import Build
from safeops._doctor.installation.versions import Numbers, cuda_row, cuda_version, dotted, numbers

_Runtime = tuple[str, str, Numbers]  # whose it is, where, and its version

_NO_DEVICE = 100  # cuInit's answer on a machine without a GPU, and under CUDA_VISIBLE_DEVICES=""
_REINSTALL = "Reboot if the driver was just upgraded; otherwise install the NVIDIA driver again."


@dataclass
class _Driver:
    where: str = "libcuda"
    version: str = ""
    cuda: Numbers = ()  # the newest that it was written for
    capabilities: set[Numbers] = field(default_factory=set)

    def __str__(self) -> str:
        return f"driver {self.version}".strip() + (f" (CUDA {dotted(self.cuda)})" if self.cuda else "")


def check(builds: Sequence[Build]) -> Iterator[Finding]:
    driver = _Driver()
    yield from _ask_nvidia_smi(driver)
    yield from _ask_library(driver)
    cuda_builds = [build for build in builds if build.cuda]
    if driver.version or driver.capabilities:
        gpus = " and ".join(map(dotted, sorted(driver.capabilities))) or "unknown"
        yield note("nvidia", f"{driver}; compute capability {gpus}", driver.where)
    else:
        yield note("nvidia", "no NVIDIA GPU is available")

    runtimes = [(build.name, build.location, build.cuda) for build in cuda_builds]
    if not runtimes and sys.platform == "linux":
        yield from _ask_system_runtime(runtimes)
    for name, where, cuda in runtimes:
        yield from _check_driver(driver, name, where, cuda, needed=bool(cuda_builds))
    for build in cuda_builds:
        for capability in sorted(driver.capabilities):
            yield from _check_capability(build, capability)

    yield from _check_nvcc(driver, runtimes)


def _ask_nvidia_smi(driver: _Driver) -> Iterator[Finding]:
    tool = shutil.which("nvidia-smi")
    if not tool:
        return
    for fields in ("driver_version,compute_cap", "driver_version"):  # driver 470 refuses compute_cap
        command = [tool, f"--query-gpu={fields}", "--format=csv,noheader"]
        outcome = run_program(command, timeout=libraries.TIME_LIMIT)
        if outcome.ok or outcome.timed_out:
            break
    if outcome.ok:
        for version, capability in re.findall(r"(\d{3,}\.\d+(?:\.\d+)?)(?:, *(\d+\.\d+))?", outcome.stdout):
            driver.where, driver.version = tool, version
            driver.capabilities |= {numbers(capability)} - {()}
        return
    said = (outcome.stdout + outcome.stderr).strip()[:300]
    # Cloud images carry the tool onto machines that have no GPU.
    absent = "couldn't communicate" in said or "No devices were found" in said or "couldn't find" in said
    yield (warning if absent else error)(
        "nvidia",
        f"nvidia-smi {outcome.ending}" + (f": {said}" if said else ""),
        where=tool,
        expected="a list of GPUs, if this machine has any",
        fix=_REINSTALL,
    )


def _ask_library(driver: _Driver) -> Iterator[Finding]:
    answer = ask("driver", timeout=3 * libraries.TIME_LIMIT)  # waking eight cold GPUs is slow
    status = answer.facts.get("status", 0)
    if not status:
        driver.cuda = cuda_version(answer.facts.get("cuda", 0))
    # The library sees only the GPUs in CUDA_VISIBLE_DEVICES, which are the ones that matter.
    driver.capabilities = set(map(tuple, answer.facts.get("capabilities", ()))) or driver.capabilities
    problems = list(answer.failures.values())
    if status not in (0, _NO_DEVICE):
        problems.append(f"failed with CUDA error {status}")
    for problem in problems:
        file = libraries.search_path().resolve("libcuda.so.1") if sys.platform == "linux" else None
        yield (error if driver.version or answer.crashed else warning)(
            "nvidia",
            f"starting the CUDA driver {problem}",
            where=libraries.shown(file) if file else "the driver's library",
            expected="the library that came with the running driver",
            fix=f"Take `stubs` and `compat` folders off LD_LIBRARY_PATH. {_REINSTALL}",
        )


def _ask_system_runtime(runtimes: list[_Runtime]) -> Iterator[Finding]:
    file = libraries.search_path().resolve("libcudart.so", after=[libraries.CUDA_FOLDER])
    if not file:
        return
    answer = ask("runtime", str(file), timeout=libraries.TIME_LIMIT)
    if answer.facts.get("cuda"):
        runtimes.append(("the runtime library", str(file), cuda_version(answer.facts["cuda"])))
    for failure in answer.failures.values():
        yield (error if answer.crashed else warning)(
            "nvidia",
            f"loading the CUDA runtime {failure}",
            where=libraries.shown(file),
            expected="a version number",
            fix="Install the CUDA toolkit again.",
        )


def _check_nvcc(driver: _Driver, runtimes: Sequence[_Runtime]) -> Iterator[Finding]:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")  # where extension builds look first
    nvcc = (home and shutil.which("nvcc", path=os.path.join(home, "bin"))) or shutil.which("nvcc")
    if not nvcc:
        return
    outcome = run_program([nvcc, "--version"], timeout=libraries.TIME_LIMIT)
    compiler = numbers(outcome.stdout.partition("release ")[2])
    if not compiler:
        found = f"nvcc {outcome.ending} and gave no version"
        yield warning("nvidia", found, where=nvcc, expected="a version", fix="Install the CUDA toolkit again.")
        return
    yield note("nvidia", f"nvcc is CUDA {dotted(compiler)}", nvcc)
    yield from _check_driver(driver, "nvcc", nvcc, compiler, needed=False)
    for name, _, cuda in runtimes:
        if cuda != compiler:
            yield warning(
                "nvidia",
                f"nvcc is CUDA {dotted(compiler)}, but {name} is CUDA {dotted(cuda)}",
                where=nvcc,
                expected="one version, if you compile the framework or extensions for it",
                fix=f"Point CUDA_HOME and PATH at a CUDA {dotted(cuda)} toolkit before compiling.",
            )


def _check_driver(driver: _Driver, name: str, where: str, cuda: Numbers, needed: bool) -> Iterator[Finding]:
    row = cuda_row(cuda)
    if driver.cuda:
        # From CUDA 11 on, any driver of a major runs all of that major.
        too_old = driver.cuda < (cuda[:1] if cuda >= (11,) else cuda)
    else:
        too_old = bool(row and driver.version and numbers(driver.version) < numbers(row["driver"]))
    if too_old:
        yield (error if needed else warning)(
            "nvidia",
            f"{driver} is too old for {name}, which is CUDA {dotted(cuda)}",
            where=where,
            expected=f"driver {row['driver']} or later" if row else f"a driver for CUDA {cuda[0]}",
            fix=f"Upgrade the driver, or install {name} for an older CUDA.",
        )
    elif name == "nvcc" and driver.cuda and driver.cuda < cuda:
        yield warning(
            "nvidia",
            f"{driver} cannot compile the PTX that nvcc {dotted(cuda)} writes (CUDA error 222)",
            where=where,
            expected=f"a driver for CUDA {dotted(cuda)}",
            fix="Upgrade the driver, or compile extensions to machine code for your GPU.",
        )


def _check_capability(build: Build, gpu: Numbers) -> Iterator[Finding]:
    row = cuda_row(build.cuda)
    if build.architectures:
        if any(_runs_on(architecture, gpu) for architecture in build.architectures):
            return
        # Paddle lists only its machine code, and may hold PTX for newer GPUs too.
        newer = all(_target(architecture) < gpu for architecture in build.architectures)
        level = warning if newer and build.name == "paddle" else error
        expected = f"a GPU for one of {', '.join(build.architectures)}"
    elif row:
        oldest, newest = map(numbers, row["capability"])
        if oldest <= gpu and gpu[0] <= newest[0]:
            return
        level, expected = error if gpu < oldest else warning, f"{dotted(oldest)} to {dotted(newest)}"
    else:
        return
    yield level(
        "nvidia",
        f"{build.name} for CUDA {dotted(build.cuda)} has no kernels for compute capability {dotted(gpu)}",
        where=build.location,
        expected=expected,
        fix=f"Install a build of {build.name} whose CUDA covers this GPU.",
    )


def _target(architecture: str) -> Numbers:
    return divmod(int(re.sub(r"\D", "", architecture) or 0), 10)


def _runs_on(architecture: str, gpu: Numbers) -> bool:
    """Machine code runs on later GPUs of its major, PTX on all later ones, and `sm_90a` on its own alone."""
    target = _target(architecture)
    if architecture.endswith("a"):
        return target == gpu
    return target <= gpu and (architecture.startswith("compute_") or target[0] == gpu[0])
