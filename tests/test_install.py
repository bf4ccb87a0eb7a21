"""safeops as a user gets it: built, installed, and run from outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from safeops._backends.torch.native.cache import Cache
from tests.process import ROOT, output_of, run_python

SOURCES = ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "safeops", "patches")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository that holds the working tree's sources."""
    folder = tmp_path_factory.mktemp("source")
    built = shutil.ignore_patterns("__pycache__", "*.so", "*.pyd")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=built)
        else:
            shutil.copy(ROOT / name, folder)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
    ):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


def pip(command, *arguments, **variables):
    options = ["--no-deps", "--no-build-isolation", "--no-cache-dir"]
    output_of(run_python("-m", "pip", command, *options, *arguments, PYTHONPATH="", **variables))


def files(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*.*") if "__pycache__" not in file.parts}


@pytest.fixture(scope="module")
def installs(source, tmp_path_factory):
    """One from a wheel, built through the source distribution, and one from git with no compiler."""
    folder = tmp_path_factory.mktemp("installs")
    build = f"from setuptools import build_meta; build_meta.build_sdist({str(folder)!r})"
    output_of(run_python("-c", build, cwd=source, PYTHONPATH=""))
    pip("wheel", "--wheel-dir", folder, *folder.glob("*.tar.gz"))
    pip("install", "--no-compile", "--target", folder / "wheel", *folder.glob("*.whl"))
    pip("install", "--no-compile", "--target", folder / "git", f"git+{source.as_uri()}", CC="/bin/false")
    return folder


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_is_whole_and_adds_one_package(installs, source, way):
    target = installs / way
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"safeops", "bin"}
    wanted = {
        name for name in files(source / "safeops") if not (name.startswith("_nms") and name.endswith((".c", ".h")))
    }
    wanted |= {f"_patches/{patch.name}" for patch in (source / "patches").glob("*.toml")}
    assert wanted <= files(target / "safeops")


def test_the_two_installs_differ_only_in_the_compiled_kernel(installs):
    """So the tests below can run each command from one of them."""

    def package(way):
        return [f"safeops/{name}" for name in files(installs / way / "safeops")]

    wheel, git = (
        {name: (installs / way / name).read_bytes() for name in ["bin/safeops", *package(way)]}
        for way in ("wheel", "git")
    )
    assert wheel.pop("safeops/_nms/_kernel.abi3.so")
    assert wheel == git


def test_the_demo_shows_the_fault_the_cure_and_the_bad_label_in_one_screenful(installs, tmp_path):
    settings = {"SAFEOPS_DISABLE": "index_put", "SAFEOPS_REPORT": str(tmp_path / "report.jsonl")}
    target = installs / "git"
    output = output_of(run_python(target / "bin" / "safeops", "demo", cwd=tmp_path, PYTHONPATH=str(target), **settings))
    _, opaque, cured, named = re.split(r"^\d\. ", output, flags=re.MULTILINE)

    assert "error code:507018" in opaque
    assert "loss.item()" in opaque
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", cured)]
    assert losses[-1] < losses[0] / 5
    assert int(re.search(r"finished: (\d+) of 16", cured)[1]) >= 12
    assert re.search(r"BadIndexError: index_put: index 3 at \S*\[\d+\].* \[-3, 3\)", named)
    assert "from dataset[37]" in named
    script = (ROOT / "safeops/_demo/train.py").read_text().splitlines()
    assert script[int(re.search(r"at train\.py:(\d+)", named)[1]) - 1].strip() == "wanted[rows, classes] = 1.0"

    assert len(output.splitlines()) <= 32
    assert list(tmp_path.iterdir()) == []  # the user's settings were ignored


@pytest.fixture(scope="module")
def checkouts_library():
    output_of(run_python("-m", "safeops", "build"))
    return Cache().sound_library()


@pytest.mark.thorough
def test_an_install_builds_the_native_checks_and_then_uses_them(installs, checkouts_library, tmp_path):
    """The sources are the checkout's, so this compiler only finds their headers, and copies the checkout's build."""
    target, compiler = installs / "wheel", tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nfor out; do :; done\nc++ -M "$@" && cp "{checkouts_library}" "$out"\n')
    compiler.chmod(0o755)
    options = {
        "CXX": str(compiler),
        "cwd": tmp_path,
        "PYTHONPATH": str(target),
        "XDG_CACHE_HOME": str(tmp_path),
        "SAFEOPS_NATIVE": "",
    }
    assert str(tmp_path) in output_of(run_python(target / "bin" / "safeops", "build", **options))
    code = """if True:
        import safeops.auto, torch
        print(safeops.__file__, *{line.split()[-1] for line in open("/proc/self/maps") if "/gate-" in line})
        torch.zeros(3)[torch.tensor([5])] = 1
    """
    done = run_python("-c", code, **options)
    package, library = done.stdout.split()
    assert package.startswith(str(target)) and library.startswith(str(tmp_path))
    assert Path(library).parent.name == checkouts_library.parent.name  # the name is a digest of every source
    assert "BadIndexError: index_put: index 5" in done.stderr


def test_with_no_framework_list_skips_every_op_and_demo_asks_for_torch(installs, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "needs").mkdir()
    for entry in os.scandir(os.path.dirname(os.path.dirname(pytest.__file__))):
        if entry.name in ("numpy", "numpy.libs", "packaging", "wrapt", "tomli"):
            os.symlink(entry.path, tmp_path / "needs" / entry.name)
    environment = {"PYTHONPATH": os.pathsep.join([str(installs / "wheel"), str(tmp_path / "needs")])}
    listed, demo = (
        subprocess.run(
            [tmp_path / "bare" / "bin" / "python", "-m", "safeops", command],
            env=environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        for command in ("list", "demo")
    )
    assert "active" not in output_of(listed)
    assert "no framework is installed" in listed.stdout
    assert "needs the `torch` extra" in demo.stdout


def test_pytest_finds_the_plug_in_of_an_install_even_in_a_process_that_is_guarded_already(installs, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import numpy, safeops\n"
        "def test_it(): safeops.safe_loss(lambda y: 0.0, labels='y', num_classes=3)(numpy.array([7]))\n"
    )
    command = [installs / "wheel" / "bin" / "safeops", "run", sys.executable, "-m", "pytest", "--safeops", "-Werror"]
    done = run_python(*command, cwd=tmp_path, PYTHONPATH=str(installs / "wheel"), SAFEOPS_MODE="defer")
    assert done.returncode == 1 and "FAILED test_it.py::test_it - safeops.BadIndexError" in done.stdout, done.stderr


def nms_in(folder):
    code = "from safeops import _nms, ops; print(_nms.implementation(), ops.nms([[0, 0, 9, 9]] * 2, [1, 3], 0.5))"
    implementation, _, kept = output_of(run_python("-c", code, cwd=folder, PYTHONPATH="")).rpartition(" ")
    assert kept == "[1]\n"
    return implementation


def test_a_compiler_gives_the_kernel_and_numpy_stands_in_when_it_is_absent_or_damaged(installs, tmp_path):
    assert nms_in(installs / "git").startswith("NumPy (the C kernel was not built")
    assert nms_in(installs / "wheel").startswith("C kernel (")
    assert "cp39-abi3" in next(installs.glob("*.whl")).name
    shutil.copytree(installs / "wheel" / "safeops", tmp_path / "safeops")
    (tmp_path / "safeops/_nms/_kernel.abi3.so").write_bytes(b"damaged")
    assert nms_in(tmp_path).startswith("NumPy (the C kernel does not load: ")
