"""The lines that talk to the driver, run through the real cuda-bindings against fake_driver.cpp."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from sdc_fast.backends import cuda
from tests import harness
from tests.backends.cuda import fixture


@pytest.fixture(scope="module")
def seen():
    """Return what drive.py and the fake driver printed."""
    pytest.importorskip("cuda.bindings")
    if torch.cuda.is_available():
        pytest.skip("the real driver is tested by every other test")
    library = fixture.build("-shared", "-Wl,-soname,libcuda.so.1", fixture.HERE / "fake_driver.cpp")
    command = [sys.executable, "-m", "tests.backends.cuda.drive", library]
    done = subprocess.run(command, cwd=fixture.HERE.parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def _with(key, seen):
    return [line for line in seen if key in line]


def test_the_driver_gets_the_grid_and_the_arguments(seen):
    launch, (wanted,) = _with("words", seen)[0], _with("expected", seen)
    assert launch["words"] == wanted["expected"]
    assert (launch["grid"], launch["block"], launch["shared"]) == (
        [wanted["blocks"], 1, 1],
        [wanted["threads"], 1, 1],
        0,
    )


def test_launches_take_their_own_cards_context_and_current_stream_in_any_thread(seen):
    launches = _with("words", seen)
    assert [launch["context"] for launch in launches] == [101] * 7
    assert [launch["stream"] for launch in launches] == [1, *[2**40 + 16] * 3, 1, 1, 1]


def test_each_program_is_loaded_once(seen):
    loaded = [line["loaded"] for line in _with("loaded", seen)]
    assert loaded == ["direct_convolve", "direct_convolve", "direct_weight_gradient", "finish"]


def test_a_failed_launch_raises_and_leaves_the_context_as_it_was(seen):
    (failure,) = _with("error", seen)
    assert "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES" in failure["error"]
    assert seen[seen.index(failure) + 1]["depth"] == 1


def test_a_context_is_pushed_only_if_another_is_current(seen):
    assert [launch["depth"] for launch in _with("words", seen)[-2:]] == [2, 1]


def test_the_compilers_are_named(seen):
    assert re.fullmatch(r"NVRTC \d+\.\d+, driver 12080", seen[0]["compilers"])


@pytest.fixture
def refusal(monkeypatch):
    """Return the reason given for a card of some compute capability."""

    def refusal(major, minor):
        properties = SimpleNamespace(major=major, minor=minor, multi_processor_count=28)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
        return cuda.refusal(harness.problem_of(harness.Case(), "cuda:0"))

    cuda._device.cache_clear()
    yield refusal
    cuda._device.cache_clear()


@pytest.mark.parametrize(("capability", "advice"), [((3, 0), "cu126"), ((99, 0), "newer CUDA")])
def test_a_card_that_nvrtc_does_not_know_is_refused_with_advice(refusal, capability, advice):
    pytest.importorskip("cuda.bindings")
    assert advice in refusal(*capability)


def test_missing_bindings_are_a_refusal(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.delitem(sys.modules, "sdc_fast.backends.cuda.driver", raising=False)
    assert "pip install 'cuda-bindings" in refusal(8, 0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a driver")
def test_a_missing_driver_is_a_refusal(refusal):
    pytest.importorskip("cuda.bindings")
    assert "cuda" in refusal(8, 0).lower()
