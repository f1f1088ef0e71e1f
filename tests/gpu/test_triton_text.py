"""Tiny models through the Triton kernels and the graphs, against transformers and peft."""

from dataclasses import replace

import pytest
import torch

from outrider.core.config import StepLimits
from outrider.core.messages import Sampling
from outrider.model import graphs, profiling
from outrider.model.kernels.reference import Kernels
from outrider.model.kernels.select import open_triton
from support import reference
from support.environment import DEVICE
from support.speculators import save_eagle, save_mlp
from support.triton_engine import LENGTH, Setup
from support.tuned import save_adapter
from support.zoo import ATTENTION, prompt_ids

PROMPTS = [prompt_ids(14), prompt_ids(3, 1)]


@pytest.fixture
def kernels(device):
    """These texts fit a few tiles of keys, and the interpreter pays for each idle lane and each small tile."""
    kernels = open_triton(device, torch.float32 if DEVICE == "cuda" else torch.float16)
    if DEVICE == "cpu":
        kernels.tiles = replace(kernels.tiles, order=replace(kernels.tiles.order, attention_lanes=2))
    return kernels


def texts(answers):
    return [answer.token_ids for answer in answers]


def test_graphs_with_a_draft_and_adapters_give_the_reference_text_and_the_eager_bits(kernels, zoo):
    model = zoo.model(num_hidden_layers=1 if DEVICE == "cpu" else 2)
    adapters = [None, zoo.adapter(model, modules=(*ATTENTION, "lm_head"))]
    cases = [(prompt, Sampling(logprobs=2), adapter) for prompt, adapter in zip(PROMPTS, adapters, strict=True)]
    graphed, eager = (Setup(kernels, model, zoo.blurred(model), enforce_eager=e) for e in (False, True))
    length = LENGTH + 3  # so that some graph must be used twice
    answers = graphed.generate(*cases, length=length)
    assert texts(answers) == [reference.greedy(model, prompt, length, adapter) for prompt, _, adapter in cases]
    assert answers == eager.generate(*cases, length=length)  # with their log-probabilities and their proposals' counts
    assert answers[0].speculation.num_accepted_tokens > 0
    for runner in (graphed.workers.target, graphed.workers.draft):
        assert 0 < runner.graphs.num_captures < max(answer.speculation.num_drafts for answer in answers)
    assert eager.workers.target.graphs.num_captures == eager.workers.draft.graphs.num_captures == 0


def test_a_graph_serves_the_next_adapter_in_a_slot_unless_that_adapts_other_modules(kernels, zoo):
    model, prompt = zoo.model(num_hidden_layers=1), PROMPTS[1]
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
    model, prompt = zoo.model(num_hidden_layers=1), PROMPTS[1]
    setup, folder = Setup(kernels, model), save_adapter(model, tmp_path, **options)
    assert texts(setup.generate((prompt, Sampling(), folder), length=3)) == [reference.greedy(model, prompt, 3, folder)]
    assert setup.workers.target.graphs.num_captures == num_captures


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3", *(pytest.param(f, marks=pytest.mark.slow) for f in ("qwen2", "llama-tied-biased"))]
)
@pytest.mark.parametrize("is_eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_each_family(kernels, zoo, family, is_eager):
    model = zoo.model(family)
    answers = Setup(kernels, model, enforce_eager=is_eager).generate((PROMPTS[0], Sampling(), None), length=LENGTH // 2)
    assert texts(answers) == [reference.greedy(model, PROMPTS[0], LENGTH // 2)]


@pytest.mark.parametrize("sampling", [Sampling(0.9, 5, top_p=0.8), Sampling(0.9, 5, repetition_penalty=1.5)])
def test_the_target_as_its_own_draft_is_always_right(kernels, zoo, sampling):
    """The first runs without a pause, and the second with one at each token."""
    model = zoo.model(num_hidden_layers=1)
    cases = [(prompt, own, None) for prompt, own in zip(PROMPTS, (sampling, Sampling()), strict=True)]
    answers = Setup(kernels, model, model).generate(*cases)
    assert texts(answers) == texts(Setup(Kernels(torch.device("cpu"), 1), model).generate(*cases))
    assert [answer.speculation.acceptance_rate for answer in answers] == [1, 1]


@pytest.mark.parametrize(
    ("method", "save"), [("mlp_speculator", save_mlp), pytest.param("eagle3", save_eagle, marks=pytest.mark.slow)]
)
def test_a_speculators_graph_proposes_what_the_reference_kernels_do(kernels, zoo, tmp_path, method, save):
    model, proposals = zoo.model(num_hidden_layers=4 if method == "eagle3" else 1), []
    speculator = save(tmp_path, model)
    for own in (kernels, Kernels(torch.device("cpu"), 1)):
        setup = Setup(own, model, speculator, method)
        propose, drafts = setup.workers.draft.propose, []
        setup.workers.draft.propose = lambda b, p=propose, d=drafts: d.append(reply := p(b)) or reply
        setup.generate(*[(prompt, Sampling(), None) for prompt in PROMPTS], length=max(5, LENGTH // 4))
        proposals.append([drafted.token_ids for reply in drafts for drafted in reply.drafts])
        assert bool(setup.workers.draft.graphs.num_captures) == own.is_capturable
    assert proposals[0] == proposals[1] and len(proposals[0][0]) == 2


def test_a_step_larger_than_any_graph_runs_eagerly_and_old_graphs_make_way(kernels, zoo, monkeypatch):
    monkeypatch.setattr(graphs, "SIZES", (1, 2))
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 1)
    model = zoo.model(num_hidden_layers=1)
    setup = Setup(kernels, model, model)
    assert texts(setup.generate((PROMPTS[1], Sampling(), None))) == [reference.greedy(model, PROMPTS[1], LENGTH)]
    assert len(setup.workers.draft.graphs._graphs) == 1 < setup.workers.draft.graphs.num_captures


def test_a_step_waits_for_the_device_only_to_read_its_result(kernels, zoo):
    model = zoo.model("mixtral", num_hidden_layers=1)
    setup, calls = Setup(kernels, model, model), []
    busy = Sampling(0.9, 1, 40, 0.9, 0.01, 0.1, 0.1, 1.1, ((5, 1.0),), tuple(range(99)), ((7,),), 9, (8,))
    for runner, name in ((setup.workers.target, "verify"), (setup.workers.draft, "propose")):
        call = getattr(runner, name)
        setattr(runner, name, lambda batch, call=call: calls.append((call, batch)) or call(batch))
    setup.generate((PROMPTS[1], busy.replace(presence_penalty=0.2), None), length=2)
    verify = calls[-1]
    setup.generate((PROMPTS[1], Sampling(0.9, top_p=0.9), None), length=3)
    propose = next(pair for pair in reversed(calls) if hasattr(pair[1], "planned_tokens"))
    for call, batch in (verify, propose):
        call(batch)  # so that its graph exists
        assert count_waits(lambda call=call, batch=batch: call(batch)) == 1
    setup.generate((PROMPTS[1], Sampling(logprobs=3), None), length=1)
    call, batch = calls[-1]
    assert count_waits(lambda: call(batch)) == 2  # for the token, and for its log-probabilities


def count_waits(work):
    if DEVICE == "cpu":
        from support.strict_graphs import Watch

        with Watch(is_capturing=False).watching() as watch:
            work()
        return watch.num_reads
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchroniz") as caught:
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("method", ["draft_model", "mlp_speculator", "eagle3"])
def test_the_profiling_pass_runs_the_largest_step(kernels, zoo, tmp_path, monkeypatch, method):
    model = zoo.model(num_hidden_layers=4)
    draft = {"draft_model": lambda *_: model, "mlp_speculator": save_mlp, "eagle3": save_eagle}[method](tmp_path, model)
    if DEVICE == "cpu":
        kernels = Kernels(torch.device("cpu"), 1)
        monkeypatch.setattr("outrider.model.host.peak_gpu_bytes", lambda work: len(work()))
    setup, sizes = Setup(kernels, model, draft, method, max_model_len=100), []
    flatten = graphs.flatten
    monkeypatch.setattr(graphs, "flatten", lambda *given: sizes.append((batch := flatten(*given)).ends[-1]) or batch)
    limits = StepLimits(600, 7, 2, method != "draft_model")
    assert profiling.target_working_bytes(setup.workers.target, limits) > 0 and max(sizes) == 600
    sizes.clear()
    assert profiling.draft_working_bytes(setup.workers.draft, limits) > 0
    assert max(sizes) == (7 if method == "mlp_speculator" else 600)
    assert texts(setup.generate((PROMPTS[0], Sampling(), None))) == [reference.greedy(model, PROMPTS[0], LENGTH)]
