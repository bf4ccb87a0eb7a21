"""Which cuDNN would load, whether it survives loading, and whether it is the one that the build needs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from safeops._doctor.installation import libraries
from safeops._doctor.installation.ask import Answer, ask
from safeops._doctor.installation.finding import Finding, error, note, warning
from safeops._doctor.installation.frameworks import Build
from safeops._doctor.installation.libraries import SearchPath, shown
from safeops._doctor.installation.versions import Numbers, cuda_row, cuda_version, dotted

_NAME = re.compile(r"libcudnn\.so(\.\d+)*")


@dataclass(frozen=True)
class _Copy:
    file: Path
    answer: Answer

    @property
    def version(self) -> Numbers:
        number = self.answer.facts.get("version", 0)
        major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)  # cuDNN 9 gained a digit
        return (major, *divmod(rest, 100)) if major > 0 else ()


def check(builds: Sequence[Build], path: SearchPath) -> Iterator[Finding]:
    users = [(build, _file_for(build, path)) for build in builds if build.cuda and build.cudnn]
    used = [file for _, file in users if file]
    on_path = [file for file in path.files() if _NAME.fullmatch(file.name) and libraries.is_native(file)]
    default = path.resolve("libcudnn.so", after=[libraries.CUDA_FOLDER])
    copies = {
        file.resolve(): _Copy(file, ask("cudnn", str(file), timeout=libraries.TIME_LIMIT))
        for file in libraries.once_each(filter(None, [*used, default, *on_path]))
    }

    for copy in copies.values():
        for failure in copy.answer.failures.values():
            yield (error if copy.answer.crashed or copy.file in used else warning)(
                "cudnn",
                f"loading {copy.file.name} and calling cudnnGetVersion {failure}",
                where=shown(copy.file),
                expected="a version number",
                fix="Delete this copy, install cuDNN from NVIDIA's package for your CUDA, and run ldconfig.",
            )
    for build, file in users:
        if file is None and build.name == "paddle":
            yield _missing(build, on_path)
        elif file is None:
            yield note("cudnn", f"{build.name} has cuDNN {dotted(build.cudnn)} linked in", build.location)
        elif copies[file.resolve()].version:
            yield _fit(build, copies[file.resolve()])
    spare = [copy for copy in copies.values() if copy.version and copy.file not in used]
    yield from _check_spare(spare, {build.cudnn[0] for build, _ in users})


def _check_spare(copies: Sequence[_Copy], majors: set[int]) -> Iterator[Finding]:
    """Where no build says which major it needs, the copy that loads first sets it."""
    if copies and not majors:
        first = copies[0]
        yield note("cudnn", f"{first.file.name} loads cuDNN {dotted(first.version)}", shown(first.file))
        majors = {first.version[0]}
    for copy in copies:
        if copy.version[0] not in majors:
            yield warning(
                "cudnn",
                f"a stray cuDNN {dotted(copy.version)} is on the library search path",
                where=shown(copy.file),
                expected=f"only cuDNN {' or '.join(map(str, sorted(majors)))}",
                fix="Unless another program needs it, delete it and run ldconfig.",
            )


def _paddle_name(build: Build) -> str:
    """The one name that Paddle opens, as in paddle/phi/backends/dynload/dynamic_loader.cc."""
    if not build.cudnn_bundled:
        return "libcudnn.so"
    return "libcudnn.so.9" if build.cuda >= (12, 3) else "libcudnn.so.8"


def _file_for(build: Build, path: SearchPath) -> Path | None:
    """None for a torch that has cuDNN linked in."""
    if build.name != "paddle":
        return Path(build.cudnn_file) if build.cudnn_file else None
    before = [Path(build.cudnn_folder)] if build.cudnn_folder else []
    return path.resolve(_paddle_name(build), before, after=[libraries.CUDA_FOLDER])


def _missing(build: Build, copies: Sequence[Path]) -> Finding:
    name = _paddle_name(build)
    others = f"; {', '.join(map(str, copies))} does not answer to that name" if copies else ""
    return error(
        "cudnn",
        f"paddle finds no {name}{others}",
        where=f"FLAGS_cudnn_dir ({build.cudnn_folder or 'unset'}), the search path, {libraries.CUDA_FOLDER}",
        expected=f"cuDNN {dotted(build.cudnn[:2])} for CUDA {dotted(build.cuda)}",
        fix=f"Install that cuDNN with its {name} link, and add its folder to LD_LIBRARY_PATH.",
    )


def _fit(build: Build, copy: _Copy) -> Finding:
    file, version, built_for = copy.file, copy.version, cuda_version(copy.answer.facts.get("cuda", 0))
    found = f"{build.name} loads cuDNN {dotted(version)}"
    found += f", built for CUDA {dotted(built_for)}" if built_for else ""
    row = cuda_row(build.cuda)
    other_cuda = built_for[0] != build.cuda[0] if built_for else row and version[0] not in row["cudnn"]
    if version[0] != build.cudnn[0]:
        level = error
    elif version[:2] < build.cudnn[:2]:
        level = error if build.name == "torch" else warning  # torch refuses it; Paddle only complains
    elif other_cuda:
        level = warning
    else:
        return note("cudnn", found, shown(file))
    return level(
        "cudnn",
        found,
        where=shown(file),
        expected=f"cuDNN {dotted(build.cudnn[:2])} or a later {build.cudnn[0]}.x, for CUDA {dotted(build.cuda)}",
        fix="Install that cuDNN, and take this file's folder off LD_LIBRARY_PATH or put the right one first.",
    )
