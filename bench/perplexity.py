"""The perplexity suite. It measures how well each engine predicts a text, which shows what quantization loses."""

import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ..api.llm import LLM
from ..core.errors import ConfigError
from ..core.files import read_text
from ..core.sampling_params import SamplingParams
from .config import NamedEngines

# The text is cut into chunks of this many tokens, and the first half of each is only context. llama.cpp's
# `llama-perplexity` scores the same tokens.
CHUNK_TOKENS = 512
_FIRST_SCORED = CHUNK_TOKENS // 2 + 1


def _losses(llm: LLM, text: str, path: Path) -> list[float]:
    """Returns the negative log-probability of each scored token."""
    ids = llm.get_tokenizer().encode(text, add_special_tokens=False, verbose=False)
    if len(ids) < CHUNK_TOKENS:
        raise ConfigError(f"--text {path} has {len(ids)} tokens, but needs at least {CHUNK_TOKENS}")
    chunks = [ids[end - CHUNK_TOKENS : end] for end in range(CHUNK_TOKENS, len(ids) + 1, CHUNK_TOKENS)]
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    losses = []
    for chunk, output in zip(
        chunks, llm.generate([{"prompt_token_ids": chunk} for chunk in chunks], params), strict=True
    ):
        assert output.prompt_logprobs is not None
        for token_id, logprobs in zip(chunk[_FIRST_SCORED:], output.prompt_logprobs[_FIRST_SCORED:], strict=True):
            assert logprobs is not None
            losses.append(-logprobs[token_id].logprob)
    return losses


def measure_perplexity(engines: NamedEngines, path: Path) -> dict[str, Any]:
    """Returns each engine's perplexity, and by what percentage it is above the first engine's."""
    text = read_text(path).replace("\r\n", "\n")
    losses = {}
    for name, options in engines.items():
        if str(options.get("logprobs_mode")).endswith("_logits"):
            raise ConfigError(f"the logprobs_mode of the engine {name!r} returns logits, which give no perplexity")
        with LLM(**options) as llm:
            losses[name] = _losses(llm, text, path)
    first = next(iter(losses.values()))
    summary = {}
    for name, own in losses.items():
        if len(own) != len(first):
            raise ConfigError(f"the engine {name!r} has another tokenizer, so its perplexity cannot be compared")
        differences = [loss - base for loss, base in zip(own, first, strict=True)]
        summary[name] = {
            "tokens": len(own),
            "perplexity": math.exp(fmean(own)),
            "percent_above_first": 100 * math.expm1(fmean(differences)),
            "standard_error": 100 * stdev(differences) / math.sqrt(len(own)),
        }
    return summary
