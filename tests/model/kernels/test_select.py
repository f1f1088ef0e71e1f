"""Choosing a back end, and falling back out loud."""

import sys

import pytest
import torch

from outrider import ConfigError
from outrider.model.kernels import select
from outrider.model.kernels.native import NativeKernels

needs_avx2 = pytest.mark.skipif(not select.runnable_native_back_ends(), reason="the processor has no AVX2")


def choose(dtype=torch.bfloat16):
    selection = select.select_kernels(torch.device("cpu"), dtype, threads=2)
    return selection.kernels.name, " ".join(selection.warnings)


@needs_avx2
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_fastest_back_end_passes_its_probe(dtype):
    assert choose(dtype) == (select.runnable_native_back_ends()[0], "")


@needs_avx2
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (lambda y: y * (1 + 1e-6 * (len(y) == 1)), "matmul gives a row another result in another batch"),
        (lambda y: y.flip(1), "matmul disagrees with the reference"),
    ],
)
def test_a_back_end_that_fails_the_probe_is_not_used(monkeypatch, fault, said):
    linear = NativeKernels.linear
    monkeypatch.setattr(NativeKernels, "linear", lambda *arguments: fault(linear(*arguments)))
    name, warnings = choose()
    assert name == "reference" and said in warnings and "Falling back" in warnings


@needs_avx2
def test_without_a_build_it_says_so(monkeypatch):
    monkeypatch.setattr(select, "find_spec", lambda name: None)
    name, warnings = choose()
    assert name == "reference" and "were not built" in warnings


def test_on_another_processor_it_says_so(monkeypatch):
    monkeypatch.setattr(select, "_processor_flags", lambda: {"neon"})
    name, warnings = choose()
    assert name == "reference" and "processor with AVX2" in warnings


def test_without_triton_it_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert list(select.candidates(torch.device("cuda"), torch.float16, 1, "avx512")) == ["triton"]
    selection = select.select_kernels(torch.device("cpu"), torch.float16, 1, "triton")
    assert selection.kernels.name != "triton"
    assert selection.warnings[0].startswith("The triton kernels are not used") and "CUDA build" in selection.warnings[0]


def test_the_interpreter_is_refused_bfloat16():
    pytest.importorskip("triton")
    assert (
        "cannot multiply in bfloat16"
        in select.select_kernels(torch.device("cpu"), torch.bfloat16, 1, "triton").warnings[0]
    )


def test_a_misspelt_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("OUTRIDER_KERNELS", "avx3")
    with pytest.raises(ConfigError, match="OUTRIDER_KERNELS='avx3'"):
        select.requested_back_end()
