"""What the launchers compile for real cards, read from the machine code."""

import re

import pytest
import torch

from sdc_fast.backends import triton as backend
from sdc_fast.backends.base import Pass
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


# Each layer is compiled for its own card by default, and for all of them in the exhaustive run.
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
    "depthwise, multiplier, 64-bit": (None, depthwise(64, 512, filters=128, dtype=torch.float16)),
}
MATRIX = [
    pytest.param(case, card, id=f"sm_{card}-{name}", marks=() if card == own else pytest.mark.exhaustive)
    for name, (own, case) in LAYERS.items()
    for card in GPUS
]


@pytest.mark.parametrize(("case", "card"), MATRIX)
def test_every_variant_suits_the_card(case, card):
    in_vectors = case.layout == "channels_last" and case.channels % 8 == 0 and case.filters % 8 == 0
    tensor_cores = case.dtype.itemsize == 2 or case.tf32
    for which, name, programs in programs_of(case, card):
        for binary in map(Binary, programs):
            where = f"{binary.name} of {which.name} {name}"
            assert binary.shared_bytes <= GPUS[card].shared_bytes, where
            assert not binary.spills, where
            if binary.program.kernel.startswith("staging"):
                continue
            sass = binary.sass
            if name.startswith("depthwise"):
                if in_vectors and case.kernel <= 5 and case.filters == case.channels and case.stride == 1:
                    assert re.search(r"LDG\.E\.(64|128)", sass), f"{where} loads no vectors"
            else:
                assert ("HGMMA" in sass or "HMMA" in sass) == tensor_cores, where
                if card == 90 and tensor_cores:
                    assert "HGMMA" in sass, where
                if in_vectors and not (which == Pass.WEIGHT_GRADIENT and case.dtype.itemsize > 2):
                    assert re.search(r"LDGSTS\S*\.128", sass), f"{where} has no pipeline of vector loads"


@pytest.mark.parametrize("name", [name for name in LAYERS if "64-bit" not in name])
def test_a_new_batch_or_image_size_compiles_nothing_for_the_any_size_variant(name):
    for which in Pass:
        found = set()
        for batch, size in ((32, 7), (96, (33, 18)), (64, 56), (32, (2, 100))):
            problem = on_meta(LAYERS[name][1].but(batch=batch, size=size))
            with planning_for(GPUS[90]):
                found.add(tuple(backend.programs(problem, which, backend.any_size_variant(problem, which))))
        assert len(found) == 1


def test_tf32_changes_only_the_programs_with_a_matrix_product():
    for case, expected in ((dense(32, 16), {"dense"}), (depthwise(32, 16), set())):
        plain, rounded = (
            {
                program
                for *_, programs in programs_of(case.but(dtype=torch.float32, tf32=tf32), 90)
                for program in programs
            }
            for tf32 in (False, True)
        )
        assert {program.kernel.split(".")[0] for program in plain ^ rounded} == expected


@pytest.mark.parametrize("card", GPUS)
def test_the_tuner_gets_at_most_four_variants_a_pass(card):
    for _, case in LAYERS.values():
        passes = [which for which, *_ in programs_of(case, card)]
        assert all(1 <= passes.count(which) <= 4 for which in Pass)
