"""Process and device: imports, threads, forks, streams, graphs and a second GPU."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sdc_fast import explain
from sdc_fast._dispatch import autotune
from tests import harness
from tests.harness import Case

CASES = [Case(channels=16, filters=32, size=12, scale=True), Case(channels=16, filters=16, groups=16, kernel=5)]
dense_and_depthwise = pytest.mark.parametrize("case", CASES, ids=["dense", "depthwise"])
gpu_backends = pytest.mark.parametrize("backend", [name for name in harness.BACKENDS if name != "cpu"])


def python(source, **environment):
    """Run a program in a fresh interpreter, and return what it printed."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-B", "-c", textwrap.dedent(source)],
        cwd=Path(__file__).parents[1],
        env=inherited | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_without_triton_or_cuda_bindings_the_package_runs_and_says_what_is_missing():
    printed = python("""
        import sys
        sys.modules.update({"triton": None, "cuda": None, "cuda.bindings": None})
        import torch, sdc_fast
        operands = torch.ones(1, 3, 3), torch.ones(1, 1, 3, 3), torch.tensor([1])
        assert round(sdc_fast.conv2d(*operands).item()) == 9
        for backend in ("triton", "cuda"):
            try:
                sdc_fast.conv2d(*operands, backend=backend)
            except RuntimeError as error:
                print(error)
    """)
    assert "backend='triton' cannot run" in printed
    assert "backend='cuda' cannot run" in printed


def test_a_step_on_the_cpu_loads_no_gpu_toolchain_and_writes_no_file():
    printed = python(
        """
        import os, sys, torch
        before, written = set(sys.modules), []
        sys.addaudithook(
            lambda event, args: event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR) and written.append(args[0])
        )
        import sdc_fast
        sdc_fast.SDConv2d(16, 16, 3)(torch.ones(2, 16, 12, 12)).sum().backward()
        loaded = [name for name in set(sys.modules) - before if {"triton", "cuda"} & set(name.split("."))]
        print(loaded, written, torch.cuda.is_initialized())
        """,
        TRITON_INTERPRET="1",
    )
    assert printed == "[] [] False\n"


def test_calls_from_several_threads_share_no_scratch(backend, device):
    if harness.simulated(backend):
        pytest.skip("a simulator serves one thread")
    cases = [case.but(seed=seed, batch=2 + seed) for case in CASES for seed in range(3)]
    jobs = [(case, harness.operands(case, device)) for case in cases]
    wanted = [harness.expected(*job) for job in jobs]
    with ThreadPoolExecutor(4) as pool:
        for index, actual in enumerate(pool.map(lambda job: harness.run(backend, *job), jobs * 10)):
            harness.assert_results(cases[index % len(cases)], actual, wanted[index % len(cases)])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("backend", ["cpu", "auto"])
def test_data_loader_workers_forked_after_a_threaded_kernel_can_run_it(backend):
    case = CASES[0].but(batch=8, size=32, needs=(False,) * 3)
    tensors = harness.operands(case)

    def convolve(_=None):
        return harness.run(backend, case, tensors)[0]

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        wanted = convolve().double()
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=convolve, multiprocessing_context="fork", timeout=60
        )
        first, second = loader
    finally:
        torch.set_num_threads(threads)
    harness.assert_close(first, wanted, case.tolerance)
    harness.assert_close(second, wanted, case.tolerance)


@pytest.mark.gpu
@gpu_backends
@dense_and_depthwise
def test_tensors_on_a_gpu_that_is_not_the_current_one(backend, device, case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        for index in (0, 1):
            harness.check(backend, case, device=torch.device("cuda", index))
            assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@gpu_backends
@dense_and_depthwise
def test_kernels_wait_their_turn_on_a_side_stream(backend, device, case):
    """The right input arrives late, so a launch on any other stream reads zeros."""
    tensors = harness.operands(case, device)
    late = tensors._replace(x=torch.zeros_like(tensors.x), dy=torch.zeros_like(tensors.dy))
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        harness.run(backend, case, late)
        torch.cuda._sleep(10**8)
        late.x.copy_(tensors.x)
        late.dy.copy_(tensors.dy)
        actual = harness.run(backend, case, late)
    torch.cuda.synchronize()
    harness.assert_results(case, actual, harness.expected(case, tensors))


@pytest.mark.gpu
@gpu_backends
@dense_and_depthwise
def test_no_host_sync_after_tuning(backend, device, case):
    tensors = harness.operands(case, device)
    harness.run(backend, case, tensors)
    torch.cuda._sleep(2 * 10**9)  # About a second. Any sync, through torch or the driver, would outlast it.
    stalled = torch.cuda.current_stream().record_event()
    harness.run(backend, case, tensors)
    assert not stalled.query()
    torch.cuda.synchronize()


@pytest.mark.gpu
@gpu_backends
@dense_and_depthwise
@pytest.mark.parametrize("remembered", ["in memory", "on disk", "nowhere"])
def test_a_captured_step_follows_new_operands(backend, device, case, remembered, tmp_path, monkeypatch):
    static = harness.operands(case, device)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for name in ("masked", backend):  # cuDNN too must have run before it is captured.
            harness.run(name, case, static)
    if remembered != "in memory":
        autotune.forget()
    if remembered == "nowhere":
        monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path))
    graph = torch.cuda.CUDAGraph()
    if remembered == "nowhere" and backend not in ("auto", "masked"):
        with torch.cuda.graph(graph), pytest.raises(RuntimeError, match="during graph capture"):
            harness.run(backend, case, static._replace(x=static.x + 1))
        return
    with torch.cuda.graph(graph):
        actual = harness.run(backend, case, static)
    for seed in (1, 2):
        fresh = harness.operands(case.but(seed=seed), device)
        for target, source in zip(static, fresh, strict=True):
            if target is not None:
                target.copy_(source)
        graph.replay()
        harness.assert_results(case, actual, harness.expected(case, fresh))


@pytest.mark.gpu
def test_tuning_leaves_both_global_generators_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("SDC_FAST_CACHE", str(tmp_path))
    autotune.forget()
    x, w, radius, *_ = harness.operands(CASES[1], "cuda")
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    assert "the fastest when timed" in explain(x, w, radius, groups=16, tuning_rate=0.45).forward.reason
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def tuned_step(last_lines, backend="auto", pretend=False, **environment):
    """Run one step's set-up in a fresh process, and then ``last_lines``. ``timed`` gains each call that is timed."""
    return python(
        f"""
        import pytest, torch
        from sdc_fast._dispatch import candidates, timer
        from tests import harness
        from tests.dispatch import fakes
        from tests.harness import Case
        if {pretend}:
            gpu = fakes.Device()
            gpu.install(pytest.MonkeyPatch())
            gpu.add("masked", shared=(100, 200))
            gpu.add("triton", tile=(20, 30))
        candidates.MAX_VARIANTS = 1  # No search is cut short, however busy the machine.
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        timed, measure = [], timer.measure
        timer.measure = lambda call: timed.append(None) or measure(call)
        backend, case = {backend!r}, {CASES[0]!r}
        tensors = harness.operands(case, "cpu" if {pretend} else "cuda")
        """
        + textwrap.indent(textwrap.dedent(last_lines), " " * 8),
        **environment,
    )


COUNT_TIMINGS = """
    harness.assert_results(case, harness.run(backend, case, tensors), harness.expected(case, tensors))
    print(len(timed))
"""


@pytest.mark.parametrize("pretend", [True, pytest.param(False, marks=pytest.mark.gpu)], ids=["pretend GPU", "GPU"])
def test_processes_that_share_a_cache_tune_at_once_and_a_later_one_times_nothing(tmp_path, pretend):
    def timings(_=None):
        return int(tuned_step(COUNT_TIMINGS, pretend=pretend, SDC_FAST_CACHE=str(tmp_path)))

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(timings, range(1 if pretend else 2))) > 0
    assert timings() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cuda"])
def test_a_fresh_process_captures_a_stored_choice_with_no_warm_up(backend, device, tmp_path):
    tuned_step(COUNT_TIMINGS, backend, SDC_FAST_CACHE=str(tmp_path))
    captured = """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            actual = harness.run(backend, case, tensors)
        graph.replay()
        harness.assert_results(case, actual, harness.expected(case, tensors))
        print(len(timed))
    """
    assert tuned_step(captured, backend, SDC_FAST_CACHE=str(tmp_path)) == "0\n"


@pytest.mark.gpu
def test_auto_runs_on_a_machine_with_no_c_compiler(tmp_path):
    bare = {"CC": str(tmp_path / "missing"), "TRITON_CACHE_DIR": str(tmp_path), "SDC_FAST_CACHE": str(tmp_path)}
    explained = """
    import sdc_fast
    print(sdc_fast.explain(*tensors[:4], **case.options))
    """
    assert tuned_step(COUNT_TIMINGS + explained, **bare).count("not triton: ") == 3
