"""This check compares speculative decoding on a tiny random model with plain decoding and the reference kernels."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from ..core.config import DraftConfig, RunnerConfig, SchedulerConfig
from ..core.draft_spec import DraftSpec
from ..core.messages import Sampling
from ..core.model_spec import ModelSource
from ..core.options import SpeculativeConfig
from ..core.requests import Request, Stopping
from ..core.stats import SpeculationStats
from ..model.kernels.reference import Kernels
from ..model.layout import Layout
from .local import Generation, LocalWorkers
from .models import TINY, random_adapter

_OUTPUT_LENGTH = 16
_DRAFT_LENGTH = 3
_LORA_RANK = 4
_PROMPT_LENGTH = 23  # Three prompts together have more rows than a GPU's tile.
_MAX_LOGPROB_ERROR = 0.1  # This mean error allows a back end to round to bf16, while a wrong index causes about 1.


def _save_models(folder: Path, dtype: str, generator: torch.Generator) -> list[RunnerConfig]:
    """Saves a random target, and a copy with a little noise as its draft. Returns their configs in that order."""
    shapes = Layout(TINY).tensor_shapes()
    configs = []
    weights = {name: ("norm" in name) + 0.15 * torch.randn(s, generator=generator) for name, s in shapes.items()}
    for name, noise in (("target", 0.0), ("draft", 0.005)):
        (folder / name).mkdir()
        tensors = {key: w + noise * torch.randn(w.shape, generator=generator) for key, w in weights.items()}
        save_file(tensors, folder / name / "model.safetensors")
        configs.append(RunnerConfig(ModelSource(str(folder / name)), TINY, dtype, TINY.max_positions, 16))
    return configs


def _requests(generator: torch.Generator) -> list[Request]:
    """Returns a greedy request, one with an adapter, and a seeded one."""
    adapter = random_adapter(TINY, Layout(TINY).projections(), _LORA_RANK)
    cases = [(Sampling(), None), (Sampling(), adapter), (Sampling(temperature=0.8, top_p=0.9, seed=1), None)]
    prompts = torch.randint(TINY.vocab_size, (len(cases), _PROMPT_LENGTH), generator=generator).tolist()
    return [
        Request(number, tuple(prompts[number]), sampling, Stopping(_OUTPUT_LENGTH), prompt_logprobs=0, adapter=lora)
        for number, (sampling, lora) in enumerate(cases)
    ]


def _prompt_logprobs(generations: list[Generation]) -> torch.Tensor:
    return torch.tensor([[entry.logprob for entry in generation.prompt_logprobs] for generation in generations])


def _mean_error(answers: list[Generation], expected: list[Generation]) -> float:
    return float((_prompt_logprobs(answers) - _prompt_logprobs(expected)).abs().mean())


def check_generation(kernels: Kernels, dtype: str) -> tuple[str, str | None]:
    """Returns a summary of the generation, and its fault or None."""
    generator = torch.Generator().manual_seed(0)
    plain = SchedulerConfig(16, 16, TINY.max_positions, 1, 64, False, 1, SpeculativeConfig(method="none"))
    draft_spec = DraftSpec("draft_model", TINY.max_positions, _DRAFT_LENGTH)
    drafted = replace(
        plain,
        max_num_seqs=4,
        max_num_batched_tokens=128,
        speculation=SpeculativeConfig(model="draft", adaptive=False, num_speculative_tokens=_DRAFT_LENGTH),
        draft_spec=draft_spec,
    )
    with tempfile.TemporaryDirectory() as folder:
        target, draft = _save_models(Path(folder), dtype, generator)
        target = replace(target, max_loras=1, max_lora_rank=_LORA_RANK)
        requests = _requests(generator)
        eager = replace(target, enforce_eager=True)
        first_tokens = [replace(request, stopping=Stopping(1)) for request in requests]
        reference = LocalWorkers(Kernels(kernels.device, threads=1), eager).generate(plain, first_tokens)
        expected = LocalWorkers(kernels, eager).generate(plain, requests)
        workers = LocalWorkers(kernels, target, DraftConfig(draft.source, draft_spec, TINY, target, dtype))
        answers = workers.generate(drafted, requests)

    counts = sum((answer.speculation for answer in answers), SpeculationStats())
    summary = f"{counts.num_accepted_tokens} of {counts.num_draft_tokens} draft tokens accepted"
    summary += ", in CUDA graphs" if workers.target.graphs.num_captures else ""
    if not (error := _mean_error(answers, reference)) < _MAX_LOGPROB_ERROR:
        return summary, f"its log-probabilities are {error:.2f} from the reference's"
    if kernels.is_batch_invariant:
        if [answer.token_ids for answer in answers] != [answer.token_ids for answer in expected]:
            return summary, "its text differs from plain decoding's"
        if [answer.prompt_logprobs for answer in answers] != [answer.prompt_logprobs for answer in expected]:
            return summary, "its log-probabilities depend on the batch"
        summary = f"the same text as plain decoding; {summary}"
    return summary, None if counts.num_accepted_tokens else "the draft was never right"
