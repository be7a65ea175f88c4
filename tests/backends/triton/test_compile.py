"""What the launchers compile for real architectures, read from the machine code."""

import collections
import math
import re
from unittest import mock

import pytest
import torch

from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
from sdc_fast.backends.triton import plans
from sdc_fast.backends.triton.planner import Planner
from tests.backends.triton.offline import GPUS, Binary, on_meta, planning_for, programs_of
from tests.harness import Case

NCHW = {"layout": "contiguous"}
TF32 = {"dtype": torch.float32, "tf32": True}


def dense(channels, size, kernel=3, **fields):
    usual = {"batch": 128, "dtype": torch.bfloat16, "layout": "channels_last", "scale": True, "bias": False}
    return Case(
        **usual
        | {"channels": channels, "filters": channels, "size": size, "kernel": kernel, "padding": kernel // 2}
        | fields
    )


def depthwise(channels, size, kernel=3, **fields):
    return dense(channels, size, kernel, groups=channels, **fields)


# By default a layer's first variants are compiled for one architecture. The exhaustive run compiles all for all.
LAYERS = {
    "wide": (90, dense(256, 14)),
    "wide, strided, float16": (80, dense(256, 28, stride=2, dtype=torch.float16, bias=True)),
    "narrow": (86, dense(32, 16)),
    "narrow, NCHW, TF32": (90, dense(64, 8, **NCHW, **TF32)),
    "grouped, TF32": (89, dense(128, 14, 5, groups=2, **TF32)),
    "float32": (86, dense(64, 28, dtype=torch.float32)),
    "float64": (80, dense(48, 14, dtype=torch.float64)),
    "per sample": (90, dense(64, 8, per="sample", dtype=torch.float16)),
    "per connection, NCHW": (89, dense(48, 14, per="connection", **NCHW)),
    "depthwise 7x7": (90, depthwise(96, 56, 7, bias=True)),
    "depthwise, strided, NCHW, float16": (86, depthwise(144, 56, stride=2, dtype=torch.float16, **NCHW)),
    "depthwise, per sample": (80, depthwise(240, 14, per="sample", dtype=torch.float32)),
    "Toeplitz, NCHW": (90, depthwise(256, 28, 29, batch=32, **NCHW)),
    "Toeplitz, small map, TF32": (86, depthwise(1024, 7, 13, batch=32, bias=True, **TF32)),
    "widest sort": (None, dense(1024, 7, 7, bias=True)),
    "wide, TF32": (None, dense(512, 14, bias=True, **TF32)),
    "wide, NCHW": (None, dense(256, 14, **NCHW)),
    "wide, NCHW, TF32": (None, dense(256, 14, stride=2, **NCHW, **TF32)),
    "wide, float32, NCHW": (None, dense(128, 14, dtype=torch.float32, **NCHW)),
    "wide, per sample": (None, dense(256, 28, per="sample", bias=True)),
    "narrowest": (None, dense(16, 32)),
    "odd": (None, dense(65, 13, batch=7, filters=130, bias=True)),
    "ragged": (None, dense(200, 28, batch=50, filters=232, bias=True)),
    "stem": (None, dense(3, 224, 7, filters=64, stride=2)),
    "64-bit": (None, dense(128, 512)),
    "depthwise 5x5, strided": (None, depthwise(240, 28, 5, stride=2)),
    "depthwise 7x7, NCHW, float32": (None, depthwise(192, 28, 7, dtype=torch.float32, **NCHW)),
    "depthwise 13x13, float64": (None, depthwise(64, 14, 13, dtype=torch.float64)),
    "depthwise 31x31": (None, depthwise(128, 56, 31)),
    "Toeplitz, NCHW, TF32": (None, depthwise(512, 14, 27, batch=32, **NCHW, **TF32)),
    "Toeplitz, odd, NCHW, float16": (None, depthwise(100, 75, 13, batch=7, bias=True, dtype=torch.float16, **NCHW)),
    "Toeplitz, 1-D": (None, depthwise(256, (1, 500), batch=32, **NCHW).but(kernel=(1, 31), padding=(0, 15))),
    "depthwise 9x9, 64-bit": (None, depthwise(64, 512, 9, dtype=torch.float16)),
    "depthwise 27x27, small map, float32": (None, depthwise(512, 14, 27, dtype=torch.float32)),
    "depthwise, multiplier, 64-bit": (None, depthwise(64, 512, filters=128, dtype=torch.float16)),
}
MATRIX = [
    pytest.param(
        case, architecture, id=f"sm_{architecture}-{name}", marks=() if architecture == own else pytest.mark.exhaustive
    )
    for name, (own, case) in LAYERS.items()
    for architecture in GPUS
]


def assert_sound(binary, architecture, where):
    """Hold any program to the GPU's limits, and keep it clear of what the assemblers that Triton ships get wrong."""
    assert binary.shared_bytes <= GPUS[architecture].shared_bytes, where
    assert not binary.spills, where
    ptx = binary.compiled.asm["ptx"]
    # ptxas 12.9 can drop the constant of a packed 16-bit addition: triton-lang/triton#11581.
    assert "add.s16x2" not in ptx, where
    # It can also reuse the registers of an operand that a wgmma is still reading: triton-lang/triton#11781.
    assert not re.search(r"wgmma\.mma_async\S* \{[^}]*\}, \{", ptx), f"{where} multiplies from registers"


@pytest.mark.parametrize(("case", "architecture"), MATRIX)
def test_every_variant_suits_the_gpu(case, architecture, pytestconfig):
    in_vectors = case.layout == "channels_last" and case.channels % 8 == 0 and case.filters % 8 == 0
    tensor_cores = case.dtype.itemsize == 2 or case.tf32
    offered = programs_of(case, architecture)
    if not pytestconfig.getoption("--exhaustive"):
        offered = [next(variant for variant in offered if variant[0] == which) for which in Pass]
    for which, name, programs in offered:
        for binary in map(Binary, programs):
            where = f"{binary.name} of {which.name} {name}"
            assert_sound(binary, architecture, where)
            if binary.name.startswith("depthwise"):
                if in_vectors and case.kernel <= 5 and case.filters == case.channels and case.stride == 1:
                    assert re.search(r"LDG\.E\.(64|128)", binary.sass), f"{where} loads no vectors"
            elif binary.name.startswith(("dense", "toeplitz_product", "toeplitz_weight_gradient")):
                sass = binary.sass
                assert ("HGMMA" in sass or "HMMA" in sass) == tensor_cores, where
                if architecture == 90 and tensor_cores:
                    assert sass.count("HGMMA") > 0, where
                    assert sass.count("HGMMA") == 1 or sass.count("HGMMA") > sass.count("ARRIVE"), f"{where} waits"
                transposes = which == Pass.WEIGHT_GRADIENT and case.dtype.itemsize > 2
                if (in_vectors or name.startswith("toeplitz")) and not transposes:
                    assert re.search(r"LDGSTS\S*\.(64|128)", sass), f"{where} has no pipeline of vector loads"
                    assert name.startswith("toeplitz") or re.search(r"LDGSTS\S*\.128", sass), where


def product_of(case, architecture, which, ending):
    """Compile the matrix product of the first variant whose name ends so."""
    offered = programs_of(case, architecture)
    programs = next(programs for each, name, programs in offered if each == which and re.search(f"{ending}$", name))
    return Binary(next(program for program in programs if program.kernel.startswith("dense")))


def bank_conflicts(binary):
    """Count the lanes whose first reads of a product's right operand fall into one bank of shared memory."""
    ir = binary.compiled.asm["ttgir"]
    depth, shared, parent = re.search(
        r"local_load .*memdesc<(\d+)x\d+xf32, (#\w+),.*opIdx = 1, parent = (#\w+)", ir
    ).groups()
    summed_axis_is_adjacent = re.search(rf"{shared} = .*maxPhase = 1, order = \[(\d)", ir)[1] == "0"
    layout = re.search(rf"{parent} = .*sizePerThread = \[\d+, (\d+)\], threadsPerWarp = \[\d+, (\d+)\]", ir)
    words = int(layout[1]) * (int(depth) if summed_axis_is_adjacent else 1)
    return max(collections.Counter(lane * words % 32 for lane in range(int(layout[2]))).values())


@pytest.mark.parametrize("layout", ["channels_last", "contiguous"])
@pytest.mark.parametrize("which", Pass)
def test_float32_products_read_shared_memory_without_conflicts(which, layout):
    # Two is the least there can be: 16 lanes read 16 bytes each, from 128 bytes of banks.
    assert bank_conflicts(product_of(LAYERS["float32"][1].but(layout=layout), 86, which, "")) == 2


def test_a_float32_weight_read_in_place_does_conflict():
    assert bank_conflicts(product_of(LAYERS["float32"][1], 86, Pass.FORWARD, r"\d")) == 16


def test_a_restored_output_is_stored_in_vectors():
    def stores(binary):
        return set(re.findall(r"STG\.E\.(\w+)", binary.sass))

    case = LAYERS["wide"][1]
    assert stores(product_of(case, 90, Pass.FORWARD, r"sorted-[\dx]+")) == {"U16"}
    restored = next(programs for _, name, programs in programs_of(case, 90) if name.endswith("restored"))
    assert [stores(Binary(program)) for program in restored] == [{"128"}, {"128"}]


@pytest.mark.parametrize("name", ["wide", "narrow, NCHW, TF32", "depthwise 7x7"])
def test_the_splits_of_a_weight_gradient_fill_whole_waves(name):
    """How many programs share a processor depends on the registers that the assembler took."""
    problem, gpu, waves = on_meta(LAYERS[name][1]), GPUS[90], []

    def load(program):
        resident = Binary(program).resident

        def bind(grid, *sizes):
            if program.kernel.endswith("weight_gradient"):
                waves.append(grid / (gpu.processors * resident))

        return mock.Mock(resident=resident, bind=bind)

    with planning_for(gpu):
        variant = backend.variants(problem, Pass.WEIGHT_GRADIENT)[0]
        plans.backward(Planner(problem, load), (variant, variant), (False, True, False))
    assert len(waves) == 1
    assert waves[0] / math.ceil(waves[0]) > 0.7


@pytest.mark.parametrize("name", [name for name in LAYERS if "64-bit" not in name])
def test_a_new_batch_or_image_size_compiles_nothing_for_the_any_size_variant(name):
    for which in Pass:
        found = set()
        for batch, size in ((32, 7), (96, (33, 18)), (64, 56), (32, (2, 100))):
            problem = on_meta(LAYERS[name][1].but(batch=batch, size=size))
            with planning_for(GPUS[90]):
                found.add(tuple(backend.programs(problem, which, backend.any_size_variant(problem, which))))
        assert len(found) == 1


@pytest.mark.parametrize("name", LAYERS)
def test_no_choice_of_variants_takes_more_launches_than_allowed(name):
    offered = programs_of(LAYERS[name][1], 90)
    forward, for_input, for_weight = ([programs for each, _, programs in offered if each == which] for which in Pass)
    assert max(map(len, forward)) <= 2
    assert max(len({*first, *second}) for first in for_input for second in for_weight) <= 5


@pytest.mark.parametrize("name", ["wide", "depthwise 7x7"])
def test_tf32_is_in_the_key_of_only_the_programs_with_a_matrix_product(name):
    for *_, programs in programs_of(LAYERS[name][1].but(**TF32), 90):
        for program in programs:
            multiplies = re.match(r"dense|toeplitz\.toeplitz_(product|weight)", program.kernel)
            assert program.layer.tf32 == bool(multiplies)


@pytest.mark.parametrize("architecture", GPUS)
def test_the_tuner_gets_at_most_four_variants_a_pass(architecture):
    for _, case in LAYERS.values():
        passes = [which for which, *_ in programs_of(case, architecture)]
        assert all(1 <= passes.count(which) <= 4 for which in Pass)
