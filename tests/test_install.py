"""The package, installed as users install it and run outside the checkout. Builds fetch setuptools."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive
ROOT = Path(__file__).parent.parent

JOB = """
import sys
sys.modules["triton"] = None  # As if it were not installed.
import torch, sdc_fast
assert sdc_fast.__file__.startswith(sys.argv[1]), sdc_fast.__file__
x, w, radius = torch.ones(1, 1, 3, 3), torch.ones(3, 1, 3, 3, requires_grad=True), torch.tensor([1, 0, -1])
for backend in ("auto", "cpu"):
    try:
        y = sdc_fast.conv2d(x, w, radius, backend=backend)
        print(y.flatten().tolist(), torch.autograd.grad(y.sum(), w)[0].sum().item())
    except RuntimeError as error:
        print(error)

from sdc_fast.backends.cuda.program import files
assert "common.cuh" in files()

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 7, groups=32))
images = torch.randn(4, 16, 16, 16)
plain = model(images)
torch.testing.assert_close(sdc_fast.accelerate(model)(images), plain, rtol=1e-4, atol=1e-4)
scheduler = sdc_fast.RateScheduler(sdc_fast.convert(model), sdc_fast.schedules.linear(5))
optimizer = torch.optim.SGD(model.parameters(), 1)
for _ in range(5):
    optimizer.zero_grad()
    model(images).square().mean().backward()
    optimizer.step()
    scheduler.step()
assert model.eval()(images).square().mean() < 0.8 * plain.square().mean()
"""
RIGHT = "[9.0, 1.0, 0.0] 10.0"


def python(*arguments, cwd, **environment):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def install_and_run(source, folder, **environment):
    target = str(folder / "site")
    python("-m", "pip", "install", "--no-deps", "--no-cache-dir", "--target", target, source, cwd=folder, **environment)
    # An editable install of the checkout must not lend its extension.
    forget_checkout = "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]\n"
    return python("-c", forget_checkout + JOB, target, cwd=folder, PYTHONPATH=target)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("built")
    ignored = shutil.ignore_patterns(".*", "*.so", "*.egg-info", "__pycache__", "build", "data", "runs")
    shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=ignored)
    python("-m", "build", "--outdir", folder, folder / "source", cwd=folder)
    return next(folder.glob("*.tar.gz")), next(folder.glob("*.whl"))


def test_the_wheel_runs_our_kernels(built, tmp_path):
    assert install_and_run(built[1], tmp_path) == [RIGHT, RIGHT]


def test_the_wheel_serves_every_python_and_torch_and_carries_the_cuda_sources(built):
    assert "-cp310-abi3-" in built[1].name
    with zipfile.ZipFile(built[1]) as wheel:
        names = wheel.namelist()
        extensions = [wheel.read(name) for name in names if name.endswith(".so")]
    kernels = [f"sdc_fast/backends/cuda/kernels/{path.name}" for path in (ROOT / "csrc/cuda").glob("*.cu*")]
    assert kernels
    assert {"sdc_fast/py.typed", *kernels} <= set(names)
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"sdc_fast"}
    assert extensions
    assert not any(b"libtorch" in binary or b"libc10" in binary for binary in extensions)


def test_the_sdist_installs_and_runs_without_a_compiler(built, tmp_path):
    auto, cpu = install_and_run(built[0], tmp_path, CC="/no/compiler", CXX="/no/compiler")
    assert auto == RIGHT
    assert "C++ extension is missing" in cpu


def test_an_install_from_git_runs_our_kernels(tmp_path):
    assert install_and_run(f"git+{ROOT.as_uri()}", tmp_path) == [RIGHT, RIGHT]
