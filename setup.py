"""Builds the CPU kernels, once for each instruction set. Without a compiler the rest still installs."""

import os
import platform
import sys
from glob import glob

from setuptools import Extension, find_packages, setup

AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86_SETS = {
    "avx2": [*AVX2, "-mtune=haswell"],
    "avx512": [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mtune=skylake-avx512"],
}
SETS = {"portable": [], **(X86_SETS if platform.machine() == "x86_64" else {})}
# On macOS the OpenMP runtime is the one that torch has already loaded.
OPENMP, OPENMP_LINK = (["-Xpreprocessor", "-fopenmp"], []) if sys.platform == "darwin" else (["-fopenmp"], ["-fopenmp"])
# The kernels are vectorised by hand. GCC's own attempts include masked loads from null pointers, which are very slow.
OPTIMISE = ["-O2", "-fno-tree-vectorize", "-fno-wrapv", "-ffp-contract=fast"]
FLAGS = ["-std=c++17", *OPTIMISE, "-g0", "-fvisibility=hidden", *OPENMP]

CUDA_SOURCES = "sdc_fast.backends.cuda.kernels"

setup(
    packages=[*find_packages(include=["sdc_fast*"]), CUDA_SOURCES],
    package_dir={CUDA_SOURCES: "csrc/cuda"},
    ext_modules=[
        Extension(
            f"sdc_fast.backends.cpu._{name}",
            [f"csrc/cpu/{name}.cpp"],
            depends=sorted(glob("csrc/cpu/**/*.h", recursive=True)),
            define_macros=[("Py_LIMITED_API", "0x030A0000")],
            extra_compile_args=[*FLAGS, *flags],
            extra_link_args=OPENMP_LINK,
            py_limited_api=True,
            optional=True,
        )
        for name, flags in SETS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}, "build_ext": {"parallel": os.cpu_count()}},
)
