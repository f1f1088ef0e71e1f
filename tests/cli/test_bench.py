"""Tests `outrider bench` through its command line and the JSON file that it writes."""

import json

import pytest
import torch
from matplotlib.image import imread

from outrider.bench.families import active_weights
from outrider.bench.family_shapes import SHAPES
from outrider.cli.main import main
from outrider.model.hf_config import spec_of
from support import reference
from support.local import drafted_by
from support.zoo import words

ROWS = [{"task": task, "prompt": words([10 + i] * 20)} for i, task in enumerate("aabb")]


@pytest.fixture
def bench(target, tmp_path):
    def run(*flags, model=target):
        assert main(["bench", "--model", str(model), "--output", str(tmp_path / "out.json"), *map(str, flags)]) == 0
        result = json.loads((tmp_path / "out.json").read_text())
        assert result["version"] == 1
        return result

    return run


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\r\n\r\n".join(map(json.dumps, ROWS)), encoding="utf-16")
    return ["--prompts", path, "--max-tokens", 9]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("concurrency", [1, 2])
def test_every_contender_answers_the_same_prompts_at_the_same_length(
    bench, prompts, target, tmp_path, capsys, concurrency
):
    flags = ["--speculative-config", json.dumps(drafted_by(target, 3)), "--rounds", 2, "--concurrency", concurrency]
    flags += ["--engine", "k1=" + json.dumps({"speculative_config": drafted_by(target, 1)}), "--transformers"]
    flags += ["--limit", "also-k1=speculative:1"]
    flags += ["--ignore-eos"] * (concurrency - 1)
    result = bench(*prompts, *flags, "--profile", "--plot", tmp_path / "plot.png")

    assert result["cases"] == [{**row, "prediction": None} for row in (ROWS[0], ROWS[2])]
    for name in ("plain", "speculative", "k1", "transformers"):
        answers = [answer for own in result["rounds"][name] for answer in own["answers"]]
        assert [(answer["num_tokens"], answer["num_prompt_tokens"]) for answer in answers] == [(9, 22)] * 4
    speeds, ratios, steps = (result["summary"][part] for part in ("speeds", "ratios", "step_ms"))
    assert (speeds["plain"]["acceptance_rate"], speeds["speculative"]["by_task"]["b"]["acceptance_rate"]) == (None, 1)
    assert ratios["speculative / plain"]["same_text"] == ratios["k1 / plain"]["same_text"] == 1
    assert steps.keys() == {"plain", "speculative", "k1", "also-k1"} and steps["plain"]["draft"] == 0
    assert all(steps["speculative"][part] > 0 for part in ("draft", "target", "messages"))
    if concurrency == 1:  # A round has two answers, each with 8 tokens after its first.
        assert [result["rounds"][name][0]["step_times"]["num_steps"] for name in steps] == [16, 4, 8, 8]
    printed = capsys.readouterr().out
    assert "k1 / transformers" in printed and "messages, ms" in printed
    assert imread(tmp_path / "plot.png").std() > 0


@pytest.mark.usefixtures("in_process")
def test_an_engine_may_be_quantized_in_its_own_way(bench, prompts):
    variant = json.dumps({"quantization": "fp8", "kv_cache_dtype": "fp8"})
    result = bench(*prompts, "-q", "int8", "--engine", f"fp8={variant}", "--only", "plain", "fp8", "--rounds", 1)
    described = {name: text.partition("kernels, ")[2] for name, text in result["settings"]["contenders"].items()}
    assert described == {"plain": "int8 weights", "fp8": "fp8 weights, fp8 KV cache"}


@pytest.mark.usefixtures("in_process")
def test_the_prompts_take_the_adapters_in_turn(bench, prompts, zoo, target):
    adapters = [zoo.adapter(target), zoo.adapter(target, r=2)]
    flags = ["--lora", *adapters, "--with-base", "--with-few", 1]
    flags += ["--ignore-eos", "--per-task", 2, "--rounds", 1, "--concurrency", 4]
    rounds = bench(*prompts, *flags)["rounds"]
    for name, used in {"plain": adapters * 2, "base": [None] * 4, "few": adapters[:1] * 4}.items():
        expected = [words(reference.greedy(target, [4, *[10 + i] * 20, 5], 9, own)) for i, own in enumerate(used)]
        assert [answer["text"].strip() for answer in rounds[name][0]["answers"]] == expected


def test_decode_only_times_requests_that_start_together_from_the_prefix_cache(bench, prompts, in_process):
    flags = ["--decode-only", "--concurrency", 2, "--per-task", 2, "--ignore-eos", "--rounds", 1, "--only", "plain"]
    result = bench(*prompts, *flags)
    [measured] = result["rounds"]["plain"]
    assert [answer["num_tokens"] for answer in measured["answers"]] == [9] * 4
    assert measured["step_times"]["num_tokens"] + measured["prefill_times"]["num_tokens"] == 4 * 9
    assert in_process[0].core.stats().prefix_cache_hits == 4 * 16  # Each prompt of 22 tokens has one full block.
    assert result["summary"]["speeds"]["plain"]["prefill_tokens_per_s"] is None


@pytest.mark.usefixtures("in_process")
def test_each_round_starts_from_the_given_memory_and_acceptance_is_by_source(bench, zoo, target, tmp_path, capsys):
    adapter = zoo.adapter(target)
    text = reference.greedy(target, [4, 10, 5], 9, adapter)
    lines = {"prompts": [{"prompt": "w10", "prediction": words(text[:4])}], "memory": [{"prompt": "w11"}]}
    lines["memory"].append({"prompt": "w12", "answer_ids": text[3:7]})
    flags = ["--lora", adapter, "--max-tokens", 9, "--ignore-eos", "--limit", "control=plain:0"]
    for name, rows in lines.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        flags += [f"--{name}", tmp_path / name]
    config = {"method": "suffix", "adaptive": False, "num_speculative_tokens": 3}
    result = bench(*flags, "--speculative-config", json.dumps(config))

    first, *later = (own["answers"][0]["speculation"]["by_source"] for own in result["rounds"]["speculative"])
    assert {name: own["num_accepted_tokens"] for name, own in first.items()} == {"prediction": 3, "suffix": 2}
    # If the memory kept the previous round's answer, more tokens would be accepted.
    assert [own["suffix"]["num_accepted_tokens"] for own in later] == [2, 2]
    by_adapter = result["summary"]["acceptance"]["speculative"]["by_adapter"]
    assert by_adapter[str(adapter)]["suffix"]["num_accepted_tokens"] == 6
    printed = capsys.readouterr().out
    assert f"speculative, prediction, {adapter}" in printed and "control / plain" in printed


@pytest.mark.usefixtures("in_process")
def test_scaling_covers_batches_contexts_and_queues(bench, zoo):
    model = zoo.model(max_position_embeddings=600)
    summary = bench("--suite", "scaling", "--max-num-seqs", 64, "--only", "plain", model=model)["summary"]["plain"]
    assert {name: list(map(int, sizes)) for name, sizes in summary.items()} == {
        "step_ms_by_requests": [1, 2, 4, 8, 16, 32, 64],
        "step_ms_by_context": [256, 512],
        "scheduler_us_by_waiting": [10, 100, 1000, 10_000],
    }
    assert summary["step_ms_by_requests"]["64"]["requests"] == 64


@pytest.mark.usefixtures("in_process")
def test_perplexity_is_transformers_on_the_second_half_of_each_chunk(bench, zoo, tmp_path):
    model = zoo.model(max_position_embeddings=600)
    ids = [10 + position * position % 41 for position in range(1100)]
    (tmp_path / "text.txt").write_text(words(ids), encoding="utf-8-sig")
    flags = ["--suite", "perplexity", "--text", tmp_path / "text.txt", "--engine", 'int4={"quantization": "int4"}']
    summary = bench(*flags, model=model)["summary"]

    chunks = torch.tensor(ids[:1024]).view(2, 512)
    logits = torch.cat([reference.logits(model, chunk.tolist())[256:-1] for chunk in chunks])
    expected = torch.nn.functional.cross_entropy(logits, chunks[:, 257:].flatten()).exp()
    assert list(summary) == ["plain", "int4"] and summary["plain"]["tokens"] == 510
    assert summary["plain"]["perplexity"] == pytest.approx(float(expected), rel=1e-4)
    rise = 100 * (summary["int4"]["perplexity"] / summary["plain"]["perplexity"] - 1)
    assert summary["int4"]["percent_above_first"] == pytest.approx(rise) and rise != 0


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("family", ["llama", pytest.param("phi3", marks=pytest.mark.slow)])
def test_the_update_suite_loads_a_new_adapter_in_each_round(bench, zoo, in_process, family):
    summary = bench("--suite", "update", "--rounds", 2, "--max-lora-rank", 4, model=zoo.model(family))["summary"]
    assert list(summary) == ["plain"]
    assert len({digest for _, digest in in_process[0].adapter_loads}) == 5 + 2  # Five updates are the warm-up.
    assert summary["plain"]["ready_ms"]["min"] >= summary["plain"]["read_ms"]["min"] > 0


@pytest.mark.slow
@pytest.mark.starts_ray
def test_the_start_suite_counts_the_memory_of_rays_processes(bench, prompts):
    figures = bench("--suite", "start", "--rounds", 1, "--only", "plain", *prompts)["summary"]["plain"]
    assert figures["first_token_s"]["median"] > 0
    assert 0.5 < figures["beyond_weights_gb"]["median"] < figures["pss_gb"]["median"]


def test_the_families_suite_counts_only_the_experts_that_a_token_uses(monkeypatch, tmp_path, capsys):
    small = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    small |= {"head_dim": 16, "moe_intermediate_size": 8, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    names = ["llama", "qwen3_moe", "qwen3_5"]
    for name in names:
        monkeypatch.setitem(SHAPES, name, SHAPES[name] | small)
    flags = ["--suite", "families", "--families", *names[1:], "--rounds", "1", "--output", str(tmp_path / "out.json")]
    assert main(["bench", *flags]) == 0

    result = json.loads((tmp_path / "out.json").read_text())
    assert list(result["configs"]) == names and list(result["summary"]) == names[1:]
    assert "decode / Llama" in capsys.readouterr().out
    attention, router, expert = 4 * 32 * 32, 128 * 32, 3 * 32 * 8
    assert active_weights(spec_of(SHAPES["qwen3_moe"], "tiny")) == 2 * (attention + router + 8 * expert)
