"""The package installs from its source distribution, with or without a compiler, and says which it got."""

import shutil

import pytest

from tests.process import ROOT, output_of, run_python

PROGRAM = """
from safeops import _nms, ops
print(_nms.implementation())
print(ops.nms([[0, 0, 9, 9], [0, 0, 9, 8], [9, 9, 20, 20]], [1, 3, 2], 0.5))
"""


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ["pyproject.toml", "setup.py", "MANIFEST.in", "README.md"]:
        shutil.copy(ROOT / name, source)
    for name in ["safeops", "patches"]:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    build = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    output_of(run_python("-c", build, cwd=source, PYTHONPATH=""))
    return next(source.glob("dist/*.tar.gz"))


def install(sdist, folder, **variables):
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
    command = ["-m", "pip", "install", *options, "--target", folder, sdist]
    output_of(run_python(*command, cwd=folder, PYTHONPATH="", **variables))


def implementation_in(folder):
    implementation, kept = output_of(run_python("-c", PROGRAM, cwd=folder, PYTHONPATH="")).splitlines()
    assert kept == "[1 2]"
    return implementation


def test_a_compiler_gives_the_kernel_and_a_damaged_kernel_gives_way_to_numpy(sdist, tmp_path):
    install(sdist, tmp_path)
    assert implementation_in(tmp_path).startswith("C kernel (")
    assert "Tag: cp39-abi3-" in next(tmp_path.glob("*.dist-info/WHEEL")).read_text()

    (tmp_path / "safeops/_nms/_kernel.abi3.so").write_bytes(b"damaged")
    assert implementation_in(tmp_path).startswith("NumPy (the C kernel does not load: ")


def test_the_install_succeeds_without_a_compiler(sdist, tmp_path):
    install(sdist, tmp_path, CC="/bin/false")
    assert implementation_in(tmp_path).startswith("NumPy (the C kernel was not built")
