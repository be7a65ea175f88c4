"""A kernel with its constants, and the source text that they make."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

ELEMENT_TYPES = {torch.float32: "float", torch.float16: "struct Half", torch.bfloat16: "struct BFloat"}


class Program(NamedTuple):
    """One compilation. ``kernel`` names both the file in csrc/cuda and the function in it."""

    kernel: str
    dtype: torch.dtype
    wide_offsets: bool
    constants: tuple[tuple[str, int], ...]

    @property
    def threads(self) -> int:
        return dict(self.constants)["THREADS"]

    @property
    def text(self) -> str:
        """The whole of the source, given `files` to include from."""
        return "\n".join(
            (
                f"using T = {ELEMENT_TYPES[self.dtype]};",
                f"using Offset = {'long long' if self.wide_offsets else 'int'};",
                f"using Unsigned = unsigned {'long long' if self.wide_offsets else 'int'};",
                *(f"constexpr int {name} = {int(value)};" for name, value in self.constants),
                f'#include "{self.kernel}.cu"\n',
            )
        )


@functools.cache
def files() -> dict[str, str]:
    """Return the text of each file in csrc/cuda, by name."""
    here = Path(__file__).parent
    folder = here / "kernels" if (here / "kernels").is_dir() else here.parents[2] / "csrc" / "cuda"  # A wheel; a clone.
    found = sorted(entry.name for entry in folder.iterdir() if entry.name.endswith((".cu", ".cuh")))
    return {name: (folder / name).read_text(encoding="utf-8") for name in found}
