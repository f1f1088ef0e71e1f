"""These tests compile the kernels for real cards, and read the machine code for spills and for the wgmma race."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.environment import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="it needs no GPU, whose time is better spent")

# These functions are inlined into the kernels, and never launched.
HELPERS = {"_scale_and_bias", "_empty_softmax", "_merge_softmax", "_mix32", "_reduce"}
HELPERS |= {"_noise_words", "_estimate_noise", "_exact_noise", "_exact_argmax"}
HELPERS |= {"_precise_exp", "_weights_of", "_buckets_of", "_load_cuts", "_load_peak", "_find_bucket", "_score_of"}
HELPERS |= {"_radix_search"}
HELPERS |= {"_convolve", "_softplus", "_load_token"}
HELPERS |= {"find_tile", "pairs_and_rows", "_pairs_of_tile", "_address", "multiply_tile", "_multiply_quantized_tile"}
HELPERS |= {"_shrink_tile", "_add_deltas", "_rescale", "_adapted_tile", "_adapted_pairs"}
HELPERS |= {"to_cache", "load_cached", "_load_heads", "make_plan", "_find_runs", "row_of_item", "visible_range"}
HELPERS |= {"_sum_in_any_order", "_queries_of_tile", "_attend_to_split", "_store_output"}
HELPERS |= {"_permute_bytes", "_mask_and_set", "_unpair", "_look_up_bytes", "_look_up", "_decode", "_load_groups"}
HELPERS |= {"load_tile", "_add_product"}
HELPERS |= {"tile_columns", "store_tile", "_store_half", "finish_tile", "gated", "_add_parts"}
MAX_SHARED_KIB = {"75": 64, "80": 163, "89": 99, "90": 227}
FIRST_RELEASE = "3bd1ac4"


@pytest.fixture(scope="module")
def compile_kernels(tmp_path_factory):
    cache = tmp_path_factory.mktemp("triton")

    def run(*arguments):
        environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
        command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), *arguments]
        report = json.loads(subprocess.check_output(command, env=environment))
        return report["compiled"], set(report["declared"]) - HELPERS

    return run


def test_a_decoding_steps_matmul_and_attention_compile_without_a_spill_or_a_race(compile_kernels):
    compiled, _ = compile_kernels("90", "bfloat16", "decoding")
    assert {kernel["name"] for kernel in compiled if kernel["uses_tensor_cores"]} == {
        "_matmul_kernel",
        "_attention_kernel",
    }
    assert {(kernel["spill_bytes"], kernel["has_wgmma_race"]) for kernel in compiled} == {(0, False)}
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_KIB["90"] * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "what"),
    [
        ("90", "bfloat16", "model"),
        ("80", "bfloat16", "model"),
        ("89", "bfloat16", "model"),
        ("90", "bfloat16", "all"),
        ("89", "float16", "all"),
        ("80", "float32", "model"),
        ("75", "float16", "model"),
    ],
)
def test_each_kernel_compiles_without_a_fault(compile_kernels, capability, dtype, what):
    compiled, declared = compile_kernels(capability, dtype, what)
    unneeded = {"_arrange_inputs_kernel"} if dtype == "float32" else set()  # These jobs use it only to round inputs.
    assert {kernel["name"] for kernel in compiled} == declared - unneeded
    assert [kernel["fault"] for kernel in compiled if kernel["fault"]] == []
    assert {kernel["spill_bytes"] for kernel in compiled if kernel["name"] == "_matmul_kernel"} == {0}
    if what == "model" and dtype == "bfloat16":
        assert [kernel["name"] for kernel in compiled if kernel["spill_bytes"]] == []
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_KIB[capability] * 1024
    products = [
        kernel
        for kernel in compiled
        if kernel["name"].endswith(("_matmul_kernel", "_attention_kernel", "_shrink_kernel", "_expand_kernel"))
    ]
    assert {kernel["uses_tensor_cores"] for kernel in products} == {capability != "75" and dtype != "float32"}


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "89", "90"])
def test_an_8b_models_attention_spills_nothing_in_any_tile_or_cache_on_one_rank_or_eight(compile_kernels, capability):
    compiled, _ = compile_kernels(capability, "bfloat16", "attention")
    # Each number of ranks has two tiles for a bf16 cache, and one for an fp8 cache.
    assert len({kernel["key"] for kernel in compiled if kernel["name"] == "_attention_kernel"}) == 6
    assert {(kernel["spill_bytes"], kernel["has_wgmma_race"]) for kernel in compiled} == {(0, False)}
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_KIB[capability] * 1024


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "dtype"), [("75", "float16"), ("80", "bfloat16")])
def test_wide_heads_fit_the_older_cards(compile_kernels, capability, dtype):
    compiled, _ = compile_kernels(capability, dtype, "wide-heads")
    assert [kernel["fault"] for kernel in compiled if kernel["fault"]] == []
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_KIB[capability] * 1024


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "layouts"), [("90", ("int4", "grouped int8", "block fp8", "nf4")), ("80", ("block fp8", "nvfp4"))]
)
def test_each_way_to_decode_weights_fits_the_largest_tile(compile_kernels, capability, layouts):
    compiled, _ = compile_kernels(capability, "bfloat16", "quantized", *layouts)
    assert [kernel["fault"] for kernel in compiled if kernel["fault"]] == []
    assert sum(kernel["uses_tensor_cores"] for kernel in compiled) == 2 * len(layouts)
    assert max(kernel["shared_bytes"] for kernel in compiled) <= MAX_SHARED_KIB[capability] * 1024


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["80", "89", "90"])
def test_the_first_releases_matmul_is_refused(compile_kernels, capability, tmp_path):
    """That kernel cast its input inside the loop, multiplied int8 weights in float32, and padded no odd depth."""
    command = ["git", "show", f"{FIRST_RELEASE}:model/kernels/gpu/matmul.py"]
    shown = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    (path := tmp_path / "matmul.py").write_bytes(shown.stdout)
    compiled, _ = compile_kernels(capability, "bfloat16", path)
    plain, int8, odd = [kernel for kernel in compiled if kernel["name"] == "_multiply"]
    assert plain["has_wgmma_race"] == (capability == "90")
    assert capability != "90" or "wgmma" in plain["fault"]
    assert "spills" in int8["fault"] and int8["spill_bytes"] > 4000
    assert odd["fault"] and odd["spill_bytes"] > 500
