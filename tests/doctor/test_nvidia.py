"""The driver, the runtime, nvcc and the GPU, played by stand-in tools and libraries."""

import os

import pytest

from safeops._doctor.installation import nvidia
from safeops._doctor.installation.frameworks import Build
from tests.doctor import stand_ins
from tests.doctor.stand_ins import problems


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Installs the stand-ins in front of anything real, and returns the problems found for a build."""

    def machine(build, smi=None, nvcc=None, cuda=0, status=100, gpu=(0, 0), runtime=0):
        source = f"""
            int cuDriverGetVersion(int *v) {{ *v = {cuda}; return 0; }}
            int cuInit(int flags) {{ return {status}; }}
            int cuDeviceGetCount(int *n) {{ *n = 1; return 0; }}
            int cuDeviceGetAttribute(int *v, int a, int d) {{ *v = a == 75 ? {gpu[0]} : {gpu[1]}; return 0; }}
            int cudaRuntimeGetVersion(int *v) {{ *v = {runtime}; return 0; }}
        """
        os.link(stand_ins.library(tmp_path / "libcuda.so.1", source), tmp_path / "libcudart.so")
        if smi:
            stand_ins.tool(tmp_path / "nvidia-smi", smi)
        if nvcc:
            stand_ins.tool(tmp_path / "bin" / "nvcc", f"echo 'Cuda compilation tools, release {nvcc}, V{nvcc}.1'")
        for name in ("PATH", "LD_LIBRARY_PATH", "CUDA_HOME"):
            monkeypatch.setenv(name, str(tmp_path))
        return problems(nvidia.check([build] if build else []))

    return machine


def torch(cuda, *architectures):
    return Build("torch", "site/torch", cuda=cuda, architectures=architectures)


def test_a_cuda_build_and_nvcc_without_a_gpu_pass(machine):
    assert machine(torch((13, 0), "sm_90"), nvcc="13.0") == []


def test_a_driver_runs_every_runtime_of_its_major(machine):
    assert machine(torch((12, 8), "sm_80"), smi="echo 525.60.13, 8.6", cuda=12000, status=0, gpu=(8, 6)) == []


def test_a_driver_too_old_to_know_compute_cap_is_still_compared(machine):
    smi = 'case "$1" in *compute_cap*) echo "not a valid field"; exit 2;; *) echo 470.82.01;; esac'
    (problem,) = machine(torch((12, 1)), smi=smi)
    assert problem.startswith("error: driver 470.82.01 is too old for torch, which is CUDA 12.1")
    assert "driver 525.60.13 or later" in problem


def test_a_compatibility_package_makes_an_old_driver_enough(machine):
    assert machine(torch((12, 1)), smi="echo 470.82.01", cuda=12010, status=0, gpu=(8, 0)) == []


def test_an_unknown_cuda_is_not_bad(machine):
    assert machine(torch((19, 0)), smi="echo 470.82.01, 8.0") == []


def test_nvcc_of_another_version_is_a_warning(machine):
    (problem,) = machine(Build("paddle", cuda=(11, 2)), smi="echo 460.84, 6.1", nvcc="11.0")
    assert problem.startswith("warning: nvcc is CUDA 11.0, but paddle is CUDA 11.2")


def test_the_systems_runtime_is_compared_when_no_framework_brings_one(machine):
    runtime, compiler = machine(None, smi="echo 460.84, 6.1", runtime=12020, nvcc="12.2")
    assert runtime.startswith("warning: driver 460.84 is too old for the runtime library, which is CUDA 12.2")
    assert compiler.startswith("warning: driver 460.84 is too old for nvcc")


def test_ptx_from_a_newer_nvcc_is_a_warning(machine):
    (problem,) = machine(None, nvcc="12.8", cuda=12020, status=0, gpu=(8, 0))
    assert problem.startswith("warning") and "CUDA error 222" in problem


@pytest.mark.parametrize(
    ("build", "gpu", "levels"),
    [
        (torch((12, 1), "sm_75", "sm_86"), (8, 9), []),
        (torch((12, 1), "sm_75", "sm_86"), (8, 0), ["error"]),
        (torch((12, 1), "sm_86", "sm_90"), (12, 0), ["error"]),
        (torch((12, 1), "sm_90", "compute_90"), (12, 0), []),
        (torch((12, 8), "sm_100a"), (10, 3), ["error"]),
        (Build("paddle", "site/paddle", cuda=(12, 0)), (3, 7), ["error"]),
        (Build("paddle", "site/paddle", cuda=(10, 2)), (8, 6), ["warning"]),
    ],
)
def test_the_gpu_needs_a_kernel_in_the_build(machine, build, gpu, levels):
    found = machine(build, cuda=12080, status=0, gpu=gpu)
    assert [problem.partition(":")[0] for problem in found] == levels
    assert all(f"compute capability {gpu[0]}.{gpu[1]}" in problem for problem in found)


@pytest.mark.parametrize(
    ("said", "level"),
    [("Driver/library version mismatch", "error"), ("it couldn't communicate with the driver", "warning")],
)
def test_a_failing_nvidia_smi_is_quoted(machine, said, level):
    (problem,) = machine(None, smi=f'echo "{said}"; exit 9')
    assert problem.startswith(f"{level}: nvidia-smi exited with status 9: {said}")


def test_a_stub_in_front_of_the_real_driver_is_named(machine, tmp_path):
    (problem,) = machine(None, smi="echo 535.54.03, 8.0", status=34)
    assert problem.startswith(f"error: starting the CUDA driver failed with CUDA error 34 | {tmp_path}/libcuda")


def test_a_runtime_or_an_nvcc_that_dies_is_a_finding(machine, tmp_path):
    cut = stand_ins.truncated_cudnn(tmp_path / "cut.so")
    assert machine(None) == []
    cut.replace(tmp_path / "libcudart.so")
    stand_ins.tool(tmp_path / "nvcc", "kill -SEGV $$")
    runtime, compiler = problems(nvidia.check([]))
    assert runtime.startswith("error: loading the CUDA runtime was killed by SIGBUS")
    assert compiler.startswith("warning: nvcc was killed by SIGSEGV")
