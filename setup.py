"""Finds the packages and builds the optional NMS kernel. Everything else is in pyproject.toml."""

import sysconfig
from glob import glob

from setuptools import Extension, find_namespace_packages, setup
from setuptools.command.build_ext import build_ext

# One build then serves Python 3.9 and later. Free-threaded builds of Python have no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernel(build_ext):
    def build_extension(self, extension):
        # Fast or fused arithmetic rounds differently from torchvision, and would keep other boxes.
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = ["/fp:precise"]
        else:
            extension.extra_compile_args = ["-std=c11", "-O3", "-fno-fast-math", "-ffp-contract=off"]
            extension.extra_compile_args.append("-fvisibility=hidden")
            extension.libraries = ["m"]
        super().build_extension(extension)


setup(
    # A top-level `patches` package would shadow users' own modules, so the folder ships inside safeops.
    package_dir={"safeops": "safeops", "safeops._patches": "patches"},
    packages=[
        *find_namespace_packages(include=["safeops", "safeops.*"], exclude=["*.__pycache__"]),
        "safeops._patches",
    ],
    ext_modules=[
        Extension(
            "safeops._nms._kernel",
            sources=["safeops/_nms/kernel.c", "safeops/_nms/module.c"],
            depends=sorted(glob("safeops/_nms/*.h")),
            define_macros=[("Py_LIMITED_API", "0x03090000")] if STABLE_ABI else [],
            py_limited_api=STABLE_ABI,
            optional=True,  # Without a compiler the install goes on, and NMS runs in NumPy.
        )
    ],
    cmdclass={"build_ext": BuildKernel},
    options={"bdist_wheel": {"py_limited_api": "cp39"}} if STABLE_ABI else {},
)
