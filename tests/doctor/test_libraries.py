"""Libraries on the search path and in wheels, and the ELF reader."""

import os
import random
import signal
import struct

import pytest

from safeops._doctor.installation import cudnn, elf, libraries, wheels
from safeops._doctor.installation.frameworks import Build
from safeops._doctor.installation.interpreter import Interpreter
from safeops._doctor.installation.libraries import SearchPath
from tests.doctor import stand_ins
from tests.doctor.stand_ins import problems
from tests.process import run_python

PADDLE = Build("paddle", cuda=(11, 2), cudnn=(8, 1, 0))


@pytest.fixture(autouse=True)
def no_system_toolkit(monkeypatch, tmp_path):
    monkeypatch.setattr(libraries, "CUDA_FOLDER", tmp_path / "cuda")


def search(*folders):
    return SearchPath(folders, (), ())


def test_a_truncated_library_is_found_without_loading_it(tmp_path):
    file = stand_ins.truncated_cudnn(tmp_path / "libcudnn.so.8")
    (problem,) = problems(libraries.check(search(tmp_path)))
    assert problem.startswith("error: libcudnn.so.8 is truncated: it has 100,000 bytes") and str(file) in problem


def test_the_sigbus_of_a_truncated_cudnn_is_a_finding(tmp_path):
    file = stand_ins.truncated_cudnn(tmp_path / "libcudnn.so")
    unguarded = run_python("-c", f"import ctypes; ctypes.CDLL({str(file)!r}).cudnnGetVersion()", cwd=tmp_path)
    assert unguarded.returncode == -signal.SIGBUS
    (problem,) = problems(cudnn.check([PADDLE], search(tmp_path)))
    assert problem.startswith("error") and f"was killed by SIGBUS | {file}" in problem


def test_a_library_that_hangs_is_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "TIME_LIMIT", 1)
    stand_ins.library(tmp_path / "libcudnn.so.8", "int cudnnGetVersion(void) { for (;;); }")
    (problem,) = problems(cudnn.check([], search(tmp_path)))
    assert problem.startswith("error") and "did not finish in 1 seconds" in problem


def test_each_kind_of_unloadable_file_is_named(tmp_path):
    stand_ins.for_another_machine(tmp_path / "libascendcl.so")
    (tmp_path / "libcublas.so").symlink_to("libcublas.so.11")
    (tmp_path / "libcuda.so.1").touch()
    (tmp_path / "libcudnn.so").write_text("libcudnn.so.8")  # a link, unpacked on Windows
    (tmp_path / "libhccl.so").symlink_to("libhccl.so")
    os.mkfifo(tmp_path / "libnccl.so.2")
    (tmp_path / "libcurl.so").touch()  # not an accelerator's, nor is the next
    (tmp_path / "libacl.so.1").touch()
    assert [problem.partition(" |")[0] for problem in problems(libraries.check(search(tmp_path)))] == [
        "error: libascendcl.so is built for 64-bit s390",
        "error: libcublas.so is a dangling link",
        "error: libcuda.so.1 is empty",
        "error: libcudnn.so is not a shared library: it has no ELF header",
        "error: libhccl.so is a dangling link",
        "error: libnccl.so.2 is not a regular file",
    ]


def test_the_file_that_is_said_to_load_is_the_one_that_the_loader_takes(tmp_path, monkeypatch):
    stand_ins.for_another_machine(tmp_path / "a" / "libcudnn.so")
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "libcudnn.so").symlink_to("gone")
    chosen = stand_ins.cudnn(tmp_path / "c" / "libcudnn.so", 8204)
    stand_ins.cudnn(tmp_path / "d" / "libcudnn.so", 8907)
    monkeypatch.setenv("LD_LIBRARY_PATH", ":".join(str(tmp_path / name) for name in "abcd"))
    assert run_python("-c", "import ctypes; print(ctypes.CDLL('libcudnn.so').cudnnGetVersion())").stdout == "8204\n"

    path = search(*libraries.search_path().folders)
    (finding,) = cudnn.check([PADDLE], path)
    assert (finding.level, finding.found, finding.where) == ("info", "paddle loads cuDNN 8.2.4", str(chosen))
    passed_over = problems(libraries.check(path))
    assert len(passed_over) == 2
    assert all(text.startswith("warning") and f"{chosen} loads in its place" in text for text in passed_over)


def test_the_systems_cache_is_part_of_the_search_path():
    assert libraries.search_path().resolve("libc.so.6").is_file()


def test_a_lone_libcudnn_so_7_does_not_satisfy_paddle(tmp_path):
    file = stand_ins.cudnn(tmp_path / "libcudnn.so.7", 7605, cuda=10000)
    missing, stray = problems(cudnn.check([PADDLE], search(tmp_path)))
    assert missing.startswith(f"error: paddle finds no libcudnn.so; {file} does not answer to that name")
    assert stray.startswith("warning: a stray cuDNN 7.6.5") and "only cuDNN 8" in stray


def test_paddle_looks_in_its_flags_folder_first_and_by_its_builds_name(tmp_path):
    stand_ins.cudnn(tmp_path / "path" / "libcudnn.so.9", 90100)
    stand_ins.cudnn(tmp_path / "flag" / "libcudnn.so.9", 90501)
    build = Build("paddle", cuda=(12, 6), cudnn=(9, 5), cudnn_bundled=True, cudnn_folder=str(tmp_path / "flag"))
    (finding,) = cudnn.check([build], search(tmp_path / "path"))
    assert finding.found == "paddle loads cuDNN 9.5.1"


@pytest.mark.parametrize(
    ("name", "version", "cuda", "level"),
    [
        ("torch", 8500, 11080, "info"),
        ("torch", 8100, 11020, "error"),
        ("paddle", 8100, 11020, "warning"),
        ("paddle", 7605, 10000, "error"),
        ("paddle", 8500, 10020, "warning"),
    ],
)
def test_cudnn_must_have_the_builds_major_minor_and_cuda(tmp_path, name, version, cuda, level):
    file = stand_ins.cudnn(tmp_path / "libcudnn.so", version, cuda)
    build = Build(name, cuda=(11, 6), cudnn=(8, 4, 0), cudnn_file=str(file))
    assert [finding.level for finding in cudnn.check([build], search(tmp_path))] == [level]


def test_strays_are_found_without_a_framework(tmp_path):
    (tmp_path / "libcudnn.so").symlink_to(stand_ins.cudnn(tmp_path / "libcudnn.so.8", 8100))
    stand_ins.cudnn(tmp_path / "libcudnn.so.7", 7605)
    loads, stray = cudnn.check([], search(tmp_path))
    assert (loads.found, stray.level) == ("libcudnn.so loads cuDNN 8.1.0", "warning")
    assert stray.where == str(tmp_path / "libcudnn.so.7")


def two_wheels(site, soname, sources, names=("left", "right"), file="libx.so"):
    return {
        name: stand_ins.wheel(site, name, "1", [stand_ins.library(site / name / file, source, soname)])
        for name, source in zip(names, sources)
    }


def test_two_builds_of_one_soname_are_an_error_once_importing_both_fails(tmp_path, monkeypatch):
    installed = two_wheels(tmp_path, "libdnnl.so.3", ["int left;", "int right;"])
    for name in installed:
        load = f"import ctypes; ctypes.CDLL({str(tmp_path / name / 'libx.so')!r}); ctypes.CDLL('libdnnl.so.3').{name}"
        (tmp_path / name / "__init__.py").write_text(load)
    monkeypatch.syspath_prepend(tmp_path)
    (unconfirmed,) = problems(wheels.check(installed, [], Interpreter()))
    assert unconfirmed.startswith("warning: left and right ship different builds of libdnnl.so.3")
    (confirmed,) = problems(wheels.check(installed, [Build("left"), Build("right")], Interpreter()))
    assert confirmed.startswith("error") and "undefined symbol: right" in confirmed


@pytest.mark.parametrize(
    ("soname", "sources", "names"),
    [
        ("libdnnl.so.3", ["int same;", "int same;"], ["left", "right"]),
        ("libgomp.so.1", ["int left;", "int right;"], ["left", "right"]),
        ("libcupti.so.13", ["int left;", "int right;"], ["nvidia-cuda-cupti", "triton"]),
    ],
)
def test_wheels_may_vendor_the_same_library(tmp_path, soname, sources, names):
    assert list(wheels.check(two_wheels(tmp_path, soname, sources, names), [], Interpreter())) == []


@pytest.mark.parametrize("file", ["libcudart-80664282.so.10.2", "libcudart.d9bbffd7.so.10.2"])
def test_a_copy_that_was_renamed_with_a_hash_clashes_with_nothing(tmp_path, file):
    installed = two_wheels(tmp_path, "libcudart.so.10.2", ["int left;", "int right;"], file=file)
    assert list(wheels.check(installed, [], Interpreter())) == []


def test_a_wheel_that_overwrote_anothers_library_is_named(tmp_path):
    stand_ins.library(tmp_path / "nvidia" / "libnccl.so.2")
    installed = {name: stand_ins.wheel(tmp_path, name, "1") for name in ("nccl-cu12", "nccl-cu13")}
    for record in tmp_path.glob("*/RECORD"):
        record.write_text(f"nvidia/libnccl.so.2,sha256={record.parent.name},1\n")
    (problem,) = problems(wheels.check(installed, [], Interpreter()))
    assert "overwrote the other" in problem


def test_a_truncated_library_in_a_wheel_says_which_wheel_to_reinstall(tmp_path):
    file = stand_ins.truncated_cudnn(tmp_path / "nvidia" / "libcudnn.so.9")
    installed = {"nvidia-cudnn-cu12": stand_ins.wheel(tmp_path, "nvidia-cudnn-cu12", "9.1", [file])}
    (problem,) = problems(wheels.check(installed, [], Interpreter()))
    assert problem.startswith("error") and problem.endswith("--no-deps nvidia-cudnn-cu12==9.1")


def test_every_cut_of_a_library_is_noticed(tmp_path):
    file = stand_ins.library(tmp_path / "a.so", soname="libreal.so.2")
    assert elf.read(file) == elf.Library(libraries.native_architecture(), "libreal.so.2", False)
    levels = []
    for size in range(file.stat().st_size - 1, -1, -61):
        os.truncate(file, size)
        (finding,) = libraries.check_whole(file, "libraries", "fix")
        levels.append(finding.level)
    assert levels[0] == "warning" and levels[-1] == "error" and levels == sorted(levels, reverse=True)


def test_a_32_bit_big_endian_library_is_read(tmp_path):
    header = b"\x7fELF\x01\x02".ljust(16, b"\0") + struct.pack(">2H5I6H", 3, 8, 1, 0, 52, 0, 0, 52, 32, 2, 0, 0, 0)
    segments = struct.pack(">16I", 1, 0, 4096, 0, 140, 140, 0, 0, 2, 116, 0, 0, 16, 16, 0, 0)
    (tmp_path / "a.so").write_bytes(header + segments + struct.pack(">4I", 5, 4096 + 131, 14, 1) + b"libm.so\0")
    assert elf.read(tmp_path / "a.so") == elf.Library("32-bit mips", "libm.so", False)


def test_a_header_past_the_limit_is_refused(tmp_path):
    file = stand_ins.library(tmp_path / "a.so")
    data = bytearray(file.read_bytes().ljust(1 << 17, b"\0"))
    data[56:58] = (elf.MAX_SEGMENTS + 1).to_bytes(2, "little")
    file.write_bytes(data)
    with pytest.raises(elf.DamagedError, match="corrupt ELF header"):
        elf.read(file)


def test_mutated_libraries_raise_nothing_but_damage(tmp_path):
    file = stand_ins.library(tmp_path / "a.so")
    original, generator, outcomes = file.read_bytes(), random.Random(0), set()
    for _ in range(600):
        data = bytearray(original)
        for _ in range(generator.randint(1, 6)):
            at = generator.randrange(generator.choice([64, 600, len(data)]))
            patch = generator.choice([b"\xff" * 8, bytes(8), generator.randbytes(1)])
            data[at : at + len(patch)] = patch
        with file.open("r+b") as stream:  # truncating first would wait for the disk
            stream.write(data)
        try:
            outcomes.add(type(elf.read(file)))
        except elf.DamagedError:
            outcomes.add(elf.DamagedError)
    assert outcomes == {elf.Library, elf.DamagedError}
