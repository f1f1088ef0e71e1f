"""Stream a chat answer, then print its speed and the draft's acceptance."""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.lora_request import LoRARequest
from ..core.options import EngineOptions
from ..core.sampling_params import SamplingParams
from .flags import DEFAULT_DRAFT, DEFAULT_TARGET, add_option_flags, given_options, with_default_models, with_own_drafts

if TYPE_CHECKING:
    from ..api.async_llm import AsyncLLM
    from ..api.outputs import RequestOutput

_SAMPLING_FLAGS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens")
_MAX_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The default model is {DEFAULT_TARGET}, drafted by {DEFAULT_DRAFT}."
    parser.add_argument("prompt", metavar="PROMPT", help="the user's message")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--lora", metavar="PATH", help="a PEFT adapter folder; a draft/ in it is used as the draft")
    group = parser.add_argument_group(
        "sampling", f"Defaults come from the model's generation config; else greedy, and {_MAX_TOKENS} tokens at most."
    )
    for name in _SAMPLING_FLAGS:
        group.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE")
    add_option_flags(parser)


def run(args: argparse.Namespace) -> int:
    options = {"max_num_seqs": 1, **with_default_models(given_options(args))}
    sampling = {name: value for name in _SAMPLING_FLAGS if (value := getattr(args, name)) is not None}
    adapter = None
    if args.lora is not None:
        adapter = LoRARequest(Path(args.lora).name or "adapter", 1, args.lora)
        options = {"enable_lora": True, "max_lora_rank": 256, **options}
    # The options are checked first, since the import below takes seconds.
    EngineOptions(**options)
    SamplingParams(**sampling)
    from ..api.async_llm import AsyncLLM
    from ..api.base import frontend_of
    from ..api.engine.warm_up import make_draft_resident

    messages = [{"role": "system", "content": args.system}] if args.system else []
    messages.append({"role": "user", "content": args.prompt})
    with AsyncLLM(**with_own_drafts(options, [args.lora] if adapter else [])) as llm:
        defaults = llm.get_default_sampling_params().model_dump(exclude_unset=True)
        # top_p, top_k and min_p have no effect on greedy decoding, so setting any of them turns sampling on.
        temperature = 1.0 if {"top_p", "top_k", "min_p"} & (defaults.keys() | sampling.keys()) else 0.0
        params = SamplingParams(**{"temperature": temperature, "max_tokens": _MAX_TOKENS, **defaults, **sampling})
        if adapter is not None:  # A short answer could otherwise end before the adapter's draft is loaded.
            asyncio.run(make_draft_resident(frontend_of(llm), adapter))
        output = asyncio.run(_stream(llm, messages, params, adapter))
        print(
            f"\n{_summary(output)} [{llm.info.device}, {llm.info.dtype}, {llm.info.kernels} kernels]", file=sys.stderr
        )
    return 0


async def _stream(
    llm: "AsyncLLM", messages: list[dict[str, str]], params: SamplingParams, adapter: LoRARequest | None
) -> "RequestOutput":
    """Prints the answer as it grows, and returns the final output."""
    shown = 0
    async for output in llm.chat(messages, params, lora_request=adapter):
        text = output.outputs[0].text
        print(text[shown:], end="", flush=True)
        shown = len(text)
    print(flush=True)
    return output


def _summary(output: "RequestOutput") -> str:
    """Returns one line with the answer's length, its speed and the draft's acceptance rate."""
    sample = output.outputs[0]
    metrics = output.metrics
    assert metrics.first_token_time is not None and metrics.finished_time is not None
    cut = " (cut at the length limit)" if sample.finish_reason == "length" else ""
    parts = [
        f"{len(sample.token_ids)} tokens{cut}",
        f"first after {metrics.first_token_time - metrics.arrival_time:.2f} s",
    ]
    if len(sample.token_ids) > 1 and metrics.finished_time > metrics.first_token_time:
        parts.append(
            f"then {(len(sample.token_ids) - 1) / (metrics.finished_time - metrics.first_token_time):.1f} tokens/s"
        )
    speculation = metrics.speculation
    if speculation.acceptance_rate is None:
        return ", ".join(parts) + "; nothing drafted"
    accepted = f"{speculation.num_accepted_tokens} of {speculation.num_draft_tokens} draft tokens"
    return f"{', '.join(parts)}; acceptance {speculation.acceptance_rate:.0%} ({accepted})"
