"""One run of `outrider train` for an MLP speculator. It generates the answers, and fits, saves and evaluates it."""

import json
from pathlib import Path

import torch
from torch import Tensor

from ..api.engine.identity import digest
from ..api.engine.resolve import resolve
from ..api.engine.stream import Stream
from ..core.config import RunnerConfig
from ..core.errors import ConfigError, OutriderError
from ..core.train_options import TrainOptions
from ..model.drafts.mlp import PREFIX, MlpSpec
from ..model.stored_weights import StoredWeights
from .answers import identify_answers, write_answers
from .corpus import Corpus
from .evaluate import Report, evaluate
from .fit import fit
from .network import Network
from .prompts import TrainingPrompt, read_distinct_prompts
from .workspace import FORMAT_VERSION, RecordedAnswer, open_workspace, write_json, write_tensors

# These options decide the fit, but not the answers.
_FIT_OPTIONS = {"held_out", "num_stages", "inner_size", "epochs", "learning_rate", "seed"}


def _recorded(stream: Stream) -> RecordedAnswer:
    token_ids = stream.output.outputs[0].token_ids
    states = torch.frombuffer(bytearray().join(stream.states[0]), dtype=torch.float32)
    return RecordedAnswer(torch.tensor(token_ids), states.view(len(token_ids), -1).bfloat16())


def _split(
    prompts: dict[int, TrainingPrompt], answers: dict[int, RecordedAnswer], held_out: float
) -> tuple[Corpus, Corpus]:
    """Returns the training and the held-out corpus. A prompt's digest decides its place, so every run agrees."""
    texts = {number: prompt if isinstance(prompt, str) else json.dumps(prompt) for number, prompt in prompts.items()}
    shuffled = [answers[number] for number in sorted(texts, key=lambda number: digest(texts[number]))]
    usable = [answer for answer in shuffled if len(answer.token_ids) > 2]
    if len(usable) < 2:
        raise ConfigError(f"only {len(usable)} of the answers have more than two tokens, so there is nothing to learn")
    count = min(max(1, round(held_out * len(usable))), len(usable) - 1)
    return Corpus.of(usable[count:]), Corpus.of(usable[:count])


def _tables(target: RunnerConfig) -> tuple[Tensor, Tensor]:
    """Returns the target's embedding, and the matrix that turns its hidden states into its logits before any cap."""
    weights = StoredWeights(target.source, target.spec)
    head = weights.dequantize(weights.layout.head)
    scale = target.spec.logit_scale
    return weights.dequantize(weights.layout.embedding), head if scale == 1 else head * scale


def _save(network: Network, output: Path, dtype: str) -> None:
    """Writes the speculator in IBM's format."""
    spec = network.spec
    tensors = {PREFIX + name: tensor.to(getattr(torch, dtype)) for name, tensor in network.export().items()}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise OutriderError("training diverged, so nothing was saved; lower learning_rate")
    write_tensors(output / "model.safetensors", tensors)
    config = {
        "architectures": ["MLPSpeculatorPreTrainedModel"],
        "model_type": "mlp_speculator",
        "vocab_size": spec.vocab_size,
        "emb_dim": spec.hidden_size,
        "inner_dim": spec.inner_size,
        "n_predict": spec.num_stages,
        "top_k_tokens_per_head": [1] * spec.num_stages,
        "n_candidates": 1,
        "tie_weights": spec.is_tied,
        "scale_input": spec.scales_input,
        "torch_dtype": dtype,
        "outrider_format_version": FORMAT_VERSION,
    }
    write_json(output / "config.json", config)


def train(options: TrainOptions) -> Report:
    """Trains a speculator into `options.output`, going on from whatever an earlier run saved there."""
    assert options.prompts is not None
    prompts = read_distinct_prompts(options.prompts)
    resolved = resolve(options, needs_defaults=False)
    target = resolved.config.target
    output = options.output.expanduser().absolute()
    identity = identify_answers(options, resolved, prompts)
    with open_workspace(output, identity) as workspace:

        def save(streams: dict[int, Stream]) -> None:
            workspace.add_answers({number: _recorded(stream) for number, stream in streams.items()})

        write_answers(options, resolved, prompts, workspace.read_answers().keys(), save)
        answers = workspace.read_answers()
        workspace.list_answers(prompts, {number: answer.token_ids.tolist() for number, answer in answers.items()})
        training, held_out = _split(prompts, answers, options.held_out)

        spec = MlpSpec(
            target.spec.vocab_size,
            target.spec.hidden_size,
            options.inner_size,
            options.num_stages,
            is_tied=True,
            scales_input=True,
        )
        seed = (options.seed or 0) % 2**62
        torch.manual_seed(seed)
        network = Network(spec, *_tables(target), training, target.spec.logit_cap)
        network.to("cuda" if options.device != "cpu" and torch.cuda.is_available() else "cpu")
        # The file's name depends on the settings, so that other settings start a new fit on the same answers.
        settings = digest(json.dumps(workspace.identity) + options.model_dump_json(include=_FIT_OPTIONS))[:12]
        fit(network, training, options, seed, workspace.checkpoint(settings))
        _save(network, output, target.dtype)
        return evaluate(output, spec, target, held_out)
