"""These tests check which back end is chosen, and that every fallback gives a warning."""

import sys

import pytest
import torch

from outrider import ConfigError
from outrider.api.engine.resolve import resolve
from outrider.core.options import EngineOptions
from outrider.model.kernels import probe, select
from outrider.model.kernels.gpu.tiles import read_tiles, tile_for
from outrider.model.kernels.native import NativeKernels
from outrider.model.kernels.reference import Kernels

needs_avx2 = pytest.mark.skipif(not select.runnable_native_back_ends(), reason="the processor has no AVX2")


def select_on_cpu(dtype=torch.bfloat16):
    selection = select.select_kernels(torch.device("cpu"), dtype, threads=2)
    return selection.kernels.name, " ".join(selection.warnings)


@needs_avx2
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_fastest_back_end_passes_its_probe(dtype):
    assert select_on_cpu(dtype) == (select.runnable_native_back_ends()[0], "")


@needs_avx2
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: y * (1 + 1e-6 * (len(y) == 1)), "matmul gives a row another result in another batch"),
        (lambda y: y.flip(1), "matmul disagrees with the reference"),
    ],
)
def test_a_back_end_that_fails_the_probe_is_not_used(monkeypatch, fault, message):
    linear = NativeKernels.linear
    monkeypatch.setattr(NativeKernels, "linear", lambda *arguments: fault(linear(*arguments)))
    name, warnings = select_on_cpu()
    assert name == "reference" and message in warnings and "Falling back" in warnings


@needs_avx2
def test_a_missing_build_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(select, "find_spec", lambda name: None)
    name, warnings = select_on_cpu()
    assert name == "reference" and "were not built" in warnings


def test_a_processor_without_avx2_falls_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(select, "_processor_flags", lambda: {"neon"})
    name, warnings = select_on_cpu()
    assert name == "reference" and "processor with AVX2" in warnings


@pytest.mark.parametrize(
    ("extensions", "expected"),
    [
        ("avx512f avx512bw avx512vl", ["avx2"]),
        ("avx512f avx512bw avx512vl avx512_vnni", ["avx512_vnni", "avx2"]),
        ("avx512f avx512bw avx512vl avx512_vnni avx512_bf16", ["avx512", "avx512_vnni", "avx2"]),
    ],
    ids=["Skylake", "Ice Lake", "Zen 4"],
)
def test_a_processor_gets_the_back_ends_whose_instructions_it_has(monkeypatch, extensions, expected):
    monkeypatch.setattr(select, "_processor_flags", lambda: {"avx2", "fma", "f16c", *extensions.split()})
    assert select.runnable_native_back_ends() == expected


def test_missing_triton_falls_back_with_a_warning(monkeypatch):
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


@needs_avx2
def test_the_int8_matmul_is_probed_only_for_a_model_that_uses_it(monkeypatch):
    linear = NativeKernels.linear
    monkeypatch.setattr(NativeKernels, "linear", lambda k, x, w, *b: linear(k, x, w, *b) * (w.scheme is None))
    assert select_on_cpu()[0] != "reference"
    selection = select.select_kernels(torch.device("cpu"), torch.bfloat16, 2, quantization="auto", is_draft=True)
    assert selection.kernels.name == "reference" and "int8 matmul disagrees" in selection.warnings[0]


@needs_avx2
@pytest.mark.parametrize(
    ("method", "user", "other"), [("gated_delta", "qwen3.5", "gpt-oss"), ("expert_linear", "gpt-oss", "llama")]
)
def test_a_fault_counts_only_for_a_model_that_uses_the_kernel(monkeypatch, zoo, method, user, other):
    original = getattr(NativeKernels, method)
    monkeypatch.setattr(NativeKernels, method, lambda *arguments: -original(*arguments))
    drafting = {"method": "draft_model", "model": str(zoo.model(user))}
    config = resolve(EngineOptions(model=zoo.model(other), speculative_config=drafting)).config
    target, draft = (
        select.select_kernels(torch.device("cpu"), torch.bfloat16, 1, extras=probe.extras_of(model))
        for model in (config.target, config.draft)
    )
    assert not target.warnings
    assert draft.kernels.name == "reference" and "disagrees with the reference" in draft.warnings[0]


@pytest.mark.parametrize(
    ("fault", "message"), [(lambda *_: "norm is wrong", "probe: norm is wrong"), (lambda *_: 1 / 0, "division by zero")]
)
def test_on_a_gpu_a_failed_probe_stops_start_up(monkeypatch, fault, message):
    monkeypatch.setattr(select, "open_tried_triton", lambda *_: Kernels(torch.device("cpu"), 1))
    monkeypatch.setattr(select, "find_fault", fault)
    with pytest.raises(ConfigError, match=rf"{message}.*OUTRIDER_KERNELS=reference"):
        select.select_kernels(torch.device("cuda"), torch.float16, 1)
    assert select.candidates(torch.device("cuda"), torch.float16, 1, "reference") == {}


def test_below_capability_8_dense_layers_run_on_cublas_with_a_warning(monkeypatch):
    pytest.importorskip("support.interpreter").adjust(monkeypatch)
    monkeypatch.setattr(select, "compute_capability", lambda device: (7, 5))
    monkeypatch.delattr("outrider.model.kernels.gpu.matmul.linear")
    # The probe checks the matmul first.
    monkeypatch.setattr(select, "find_fault", lambda *given: next(probe.check(*given))[1])
    selection = select.select_kernels(
        torch.device("cpu"), torch.float16, 1, "triton", quantization="int8", is_draft=True
    )
    kernels = selection.kernels
    warnings = " ".join(selection.warnings)
    assert (kernels.name, kernels.tiles.kind, kernels.is_batch_invariant) == ("triton", "no_tensor_cores", False)
    assert "7.5, so dense layers run on cuBLAS" in warnings and "text may depend on the batch" in warnings
    assert not kernels.uses_int8("int8", torch.float16) and "not quantized" in warnings
    target = select.select_kernels(torch.device("cpu"), torch.float16, 1, "triton", quantization="int8")
    assert target.warnings[1:] == (
        "Quantized weights cannot run on cuBLAS, so they save memory on this card but are slow",
    )


@pytest.mark.parametrize(
    ("capability", "dtype", "kind"),
    [
        ((9, 0), torch.bfloat16, "sm_90"),
        ((8, 0), torch.float16, "sm_80"),
        ((8, 6), torch.bfloat16, "sm_89"),
        ((12, 0), torch.bfloat16, "sm_89"),
        ((9, 0), torch.float32, "no_tensor_cores"),
    ],
)
def test_each_card_has_a_tile_for_every_size_of_step(capability, dtype, kind):
    table = read_tiles(capability, dtype)
    assert table.kind == kind
    for tiles in (table.matmul, table.attention, table.with_trials().attention):
        *limits, last = [tile.max_rows for tile in tiles]
        assert last is None and limits == sorted(set(limits))
        assert [tile_for(tiles, num_rows) for num_rows in (*limits, max(limits, default=0) + 1)] == list(tiles)
    assert all(128 % tile.depth == 0 for tile in table.matmul)
