"""These tests run tiny models through the Triton kernels and the graphs, against transformers and peft.

The interpreter takes about a second for a step. So on CPU, a test that takes `capturable` runs on stand-in kernels in
the quick set, and on Triton's in the slow set.
"""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from outrider.core.config import StepLimits
from outrider.core.messages import Sampling
from outrider.model import graphs, profiling
from outrider.model.kernels.reference import Kernels
from outrider.model.kernels.select import open_triton
from outrider.model.step_sampler import LOGIT_ROWS
from support import reference
from support.capturable_kernels import CapturableKernels
from support.cuda_memory import cpu_memory_as_cuda
from support.environment import DEVICE
from support.speculators import save_eagle, save_mlp
from support.strict_graphs import Tracer
from support.triton_engine import LENGTH, Setup
from support.tuned import save_adapter
from support.zoo import ATTENTION, prompt_ids

PROMPTS = [prompt_ids(14), prompt_ids(3, 1)]


@pytest.fixture
def kernels(device):
    """The Triton back end. The interpreter gets large tiles, since it pays for every program."""
    return open_triton(device, torch.float32 if DEVICE == "cuda" else torch.float16)


@pytest.fixture(params=["triton"] if DEVICE == "cuda" else ["stand-in", pytest.param("triton", marks=pytest.mark.slow)])
def capturable(request, kernels):
    return kernels if request.param == "triton" else CapturableKernels(torch.device("cpu"), 1)


def texts(answers):
    return [answer.token_ids for answer in answers]


def test_graphs_with_a_draft_and_adapters_give_the_reference_text_and_the_eager_bits(capturable, zoo):
    model = zoo.model(num_hidden_layers=1 if DEVICE == "cpu" else 2)
    adapters = [None, zoo.adapter(model, modules=(*ATTENTION, "lm_head"))]
    cases = [(prompt, Sampling(logprobs=2), adapter) for prompt, adapter in zip(PROMPTS, adapters, strict=True)]
    graphed, eager = (Setup(capturable, model, zoo.blurred(model), enforce_eager=e) for e in (False, True))
    length = LENGTH + 3  # At this length, some graph must be used twice.
    answers = graphed.generate(*cases, length=length)
    assert texts(answers) == [reference.greedy(model, prompt, length, adapter) for prompt, _, adapter in cases]
    # The comparison includes the log-probabilities and the draft statistics.
    assert answers == eager.generate(*cases, length=length)
    assert answers[0].speculation.num_accepted_tokens > 0
    for runner in (graphed.workers.target, graphed.workers.draft):
        assert 0 < runner.graphs.num_captures < max(answer.speculation.num_drafts for answer in answers)
    assert eager.workers.target.graphs.num_captures == eager.workers.draft.graphs.num_captures == 0


@pytest.mark.slow
def test_an_fp8_cache_gives_the_same_bits_in_graphs_with_a_draft_as_eagerly_without(kernels, zoo):
    model = zoo.model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    case = (PROMPTS[1], Sampling(logprobs=2), None)
    graphed = Setup(kernels, model, model, kv_cache_dtype="fp8")
    [answer] = graphed.generate(case, length=LENGTH - 3)
    [eager] = Setup(kernels, model, kv_cache_dtype="fp8", enforce_eager=True).generate(case, length=LENGTH - 3)
    assert (answer.token_ids, answer.logprobs) == (eager.token_ids, eager.logprobs)
    assert graphed.workers.target.graphs.num_captures and answer.speculation.num_accepted_tokens


def test_recurrent_layers_in_graphs_give_the_reference_text_as_target_and_as_draft(capturable, zoo, tmp_path):
    # The interpreter pays for every head, so the model has few.
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
    model = zoo.model("qwen3.5", num_hidden_layers=2, layer_types=None, full_attention_interval=2, **heads)
    adapter = save_adapter(model, tmp_path, target_modules=["in_proj_qkv", "in_proj_a"], r=2, lora_alpha=1)
    setup = Setup(capturable, model, model)
    [answer] = setup.generate((PROMPTS[1], Sampling(), adapter))
    assert answer.token_ids == reference.greedy(model, PROMPTS[1], LENGTH, adapter)
    assert 0 < answer.speculation.acceptance_rate < 1
    assert setup.workers.target.graphs.num_captures and setup.workers.draft.graphs.num_captures


def test_a_graph_serves_the_next_adapter_in_a_slot_unless_that_adapts_other_modules(kernels, zoo):
    model = zoo.model(num_hidden_layers=1)
    prompt = PROMPTS[1]
    adapters = [zoo.adapter(model, 1, 4, ("v_proj",)), zoo.adapter(model, 2, 2, ("v_proj",))]
    adapters.append(zoo.adapter(model, 3, 4, ("up_proj",)))
    setup = Setup(kernels, model)
    setup.planned = replace(setup.planned, max_loras=1)
    answers = setup.generate(*[(prompt, Sampling(logprobs=0), adapter) for adapter in adapters], length=1)
    expected = [float(reference.logits(model, prompt, adapter)[-1].log_softmax(0).max()) for adapter in adapters]
    assert [answer.logprobs[0].logprob for answer in answers] == pytest.approx(expected, abs=1e-4)
    assert setup.workers.target.graphs.num_captures == 2


@pytest.mark.parametrize(
    ("options", "num_captures"),
    [
        ({"target_modules": ["v_proj", "embed_tokens", "lm_head"], "use_dora": True, "vocab_size": 260}, 1),
        pytest.param({"target_modules": ["v_proj"], "modules_to_save": ["norm", "up_proj"]}, 0, marks=pytest.mark.slow),
    ],
)
def test_rare_adapter_features_run_in_graphs_unless_they_replace_a_layers_weights(
    kernels, zoo, tmp_path, options, num_captures
):
    model = zoo.model(num_hidden_layers=1)
    prompt = PROMPTS[1]
    setup = Setup(kernels, model)
    folder = save_adapter(model, tmp_path, **options)
    assert texts(setup.generate((prompt, Sampling(), folder), length=3)) == [reference.greedy(model, prompt, 3, folder)]
    assert setup.workers.target.graphs.num_captures == num_captures


@pytest.mark.parametrize("family", ["mixtral", "qwen3", "qwen2", "llama-tied-biased"])
@pytest.mark.parametrize("is_eager", [False, True])
def test_each_family_gives_the_reference_text(capturable, zoo, family, is_eager):
    model = zoo.model(family)
    setup = Setup(capturable, model, enforce_eager=is_eager)
    answers = setup.generate((PROMPTS[0], Sampling(), None), length=LENGTH // 2)
    assert texts(answers) == [reference.greedy(model, PROMPTS[0], LENGTH // 2)]


@pytest.mark.parametrize("sampling", [Sampling(0.9, 5, top_p=0.8), Sampling(0.9, 5, repetition_penalty=1.5)])
def test_the_target_as_its_own_draft_is_always_right(capturable, zoo, sampling):
    """With the first settings the draft never synchronizes, and with the second it does at each token."""
    model = zoo.model(num_hidden_layers=1)
    cases = [(prompt, settings, None) for prompt, settings in zip(PROMPTS, (sampling, Sampling()), strict=True)]
    answers = Setup(capturable, model, model).generate(*cases)
    assert texts(answers) == texts(Setup(Kernels(torch.device("cpu"), 1), model).generate(*cases))
    assert [answer.speculation.acceptance_rate for answer in answers] == [1, 1]


@pytest.mark.parametrize(("method", "save"), [("mlp_speculator", save_mlp), ("eagle3", save_eagle)])
def test_a_speculators_graph_proposes_what_the_reference_kernels_do(capturable, zoo, tmp_path, method, save):
    model = zoo.model(num_hidden_layers=4 if method == "eagle3" else 1)
    proposals = []
    speculator = save(tmp_path, model)
    for back_end in (capturable, Kernels(torch.device("cpu"), 1)):
        setup = Setup(back_end, model, speculator, method)
        propose, drafts = setup.workers.draft.propose, []
        setup.workers.draft.propose = lambda b, p=propose, d=drafts: d.append(reply := p(b)) or reply
        setup.generate(*[(prompt, Sampling(), None) for prompt in PROMPTS], length=max(5, LENGTH // 4))
        proposals.append([drafted.token_ids for reply in drafts for drafted in reply.drafts])
        assert bool(setup.workers.draft.graphs.num_captures) == back_end.is_capturable
    assert proposals[0] == proposals[1] and len(proposals[0][0]) == 2


def test_a_step_larger_than_any_graph_runs_eagerly_and_old_graphs_are_evicted(capturable, zoo, monkeypatch):
    monkeypatch.setattr(graphs, "SIZES", (1, 2))
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    model = zoo.model(num_hidden_layers=1)
    setup = Setup(capturable, model, model)
    assert texts(setup.generate((PROMPTS[1], Sampling(), None))) == [reference.greedy(model, PROMPTS[1], LENGTH)]
    assert len(setup.workers.draft.graphs._graphs) == 1 < setup.workers.draft.graphs.num_captures


def test_a_step_waits_for_the_device_only_to_read_its_result(kernels, zoo):
    model = zoo.model("mixtral", num_hidden_layers=1)
    setup = Setup(kernels, model, model)
    calls = []
    every_option = Sampling(0.9, 1, 40, 0.9, 0.01, 0.1, 0.1, 1.1, ((5, 1.0),), tuple(range(99)), ((7,),), 9, (8,))
    for runner, name in ((setup.workers.target, "verify"), (setup.workers.draft, "propose")):
        call = getattr(runner, name)
        setattr(runner, name, lambda batch, call=call: calls.append((call, batch)) or call(batch))
    setup.generate((PROMPTS[1], every_option.replace(presence_penalty=0.2), None), length=2)
    verify = calls[-1]
    setup.generate((PROMPTS[1], Sampling(0.9, top_p=0.9), None), length=3)
    propose = next(pair for pair in reversed(calls) if hasattr(pair[1], "planned_tokens"))
    for call, batch in (verify, propose):
        call(batch)  # The first call captures the graph.
        assert count_synchronizations(lambda call=call, batch=batch: call(batch)) == 1
    setup.generate((PROMPTS[1], Sampling(logprobs=3), None), length=1)
    call, batch = calls[-1]
    assert count_synchronizations(lambda: call(batch)) == 1


def count_synchronizations(work):
    if DEVICE == "cpu":
        with Tracer(is_capturing=False).tracing() as tracer:
            work()
        return tracer.num_reads
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("method", ["draft_model", "mlp_speculator", "eagle3"])
def test_the_profiling_pass_measures_the_largest_step(kernels, zoo, tmp_path, monkeypatch, method):
    model = zoo.model(num_hidden_layers=4)
    draft = {"draft_model": lambda *_: model, "mlp_speculator": save_mlp, "eagle3": save_eagle}[method](tmp_path, model)
    if DEVICE == "cpu":
        kernels = Kernels(torch.device("cpu"), 1)
    setup = Setup(kernels, model, draft, method, max_model_len=20)
    sizes = []
    flatten = graphs.flatten
    monkeypatch.setattr(graphs, "flatten", lambda *given: sizes.append((batch := flatten(*given)).ends[-1]) or batch)
    monkeypatch.setattr(profiling, "OTHER_GRAPHS_BYTES", 0)  # This allowance would hide a measurement of nothing.

    head = setup.workers.target.decoder.head
    logit_rows = []
    shard = head.shard
    monkeypatch.setattr(head, "shard", lambda x, adapters: logit_rows.append(len(x)) or shard(x, adapters))

    def profile(working_bytes, runner, num_tokens):
        """Returns the number of rows in the largest pass, and the memory that was measured."""
        sizes.clear()
        with cpu_memory_as_cuda() if DEVICE == "cpu" else nullcontext():
            num_bytes = working_bytes(runner, StepLimits(num_tokens, 200, 2, method != "draft_model"))
        return max(sizes), num_bytes

    hidden_state_bytes = 4 * setup.config.target.spec.hidden_size
    for working_bytes, runner, expected_rows in (
        (profiling.target_working_bytes, setup.workers.target, 600),
        (profiling.draft_working_bytes, setup.workers.draft, 200 if method == "mlp_speculator" else 600),
    ):
        num_rows, num_bytes = profile(working_bytes, runner, 600)
        assert num_rows == expected_rows and num_bytes >= num_rows * hidden_state_bytes
        if DEVICE == "cpu":  # CUDA's allocator reserves whole segments, which are larger than these steps
            assert profile(working_bytes, runner, 2)[1] < num_bytes / 2
    assert max(logit_rows) == LOGIT_ROWS
    prompt = PROMPTS[1]
    assert texts(setup.generate((prompt, Sampling(), None), length=7)) == [reference.greedy(model, prompt, 7)]
