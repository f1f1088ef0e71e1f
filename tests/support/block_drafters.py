"""Tiny block drafters that their makers' libraries trained and saved, and what those libraries guess with them.

api/block_drafters/record.py writes the files. Their target speaks a language of 30 words. A text's first token chooses
one of three cycles through the words, so a drafter needs the anchor, the target's states and the slot's distance.
"""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parents[1] / "api" / "block_drafters"
TARGET = FOLDER / "target"
ADAPTER = FOLDER / "adapter"
VOCAB = 64
MASK = 63
WORDS = list(range(4, VOCAB, 2))
CYCLES = {opener: random.Random(opener).sample(WORDS, len(WORDS)) for opener in (5, 7, 9)}
NUM_GUESSES = 4
ANSWER_LENGTH = 14
# Each checkpoint comes with vLLM's method for it.
METHODS = {
    "zlab-dflash": "dflash",
    "zlab-dflash-sliding": "dflash",
    "zlab-dflash2": "dflash",
    "speculators-dflash": "dflash",
    "speculators-dflash2": "dflash",
    "speculators-dspark": "dspark",
    "speculators-dspark-gated": "dspark",
    "speculators-dspark-rnn": "dspark",
}


def sentence(length, rng):
    opener = rng.choice(list(CYCLES))
    start = rng.randrange(len(WORDS))
    return [opener, *(CYCLES[opener][(start + index) % len(WORDS)] for index in range(length - 1))]


# The first prompt is not in the language, and the adapter disturbs it, so that many guesses are wrong.
PROMPTS = {"base": random.Random(0).choices(range(3, MASK), k=9), "adapted": sentence(13, random.Random(0))}


@cache
def recorded(name):
    """Returns the maker's results for each prompt, under keys such as "base.logprobs".

    `answer` is the target's greedy answer. `logprobs` is [answer's tokens, NUM_GUESSES, VOCAB], for the greedy chain
    after each token of the answer as the anchor. `acceptance` has the confidence head's estimates along that chain.
    """
    return load_file(FOLDER / name / "guesses.safetensors")


def edited(name, folder, tensors=None, **keys):
    """Returns a copy of a checkpoint with other config keys or tensors. None removes one."""
    folder = Path(shutil.copytree(FOLDER / name, folder / name))
    config = json.loads((folder / "config.json").read_text()) | keys
    weights = load_file(folder / "model.safetensors") | (tensors or {})
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
    save_file({key: value for key, value in weights.items() if value is not None}, folder / "model.safetensors")
    return folder


def resized_for(target_config, folder, target_layer_ids):
    """Returns z-lab's DFlash with random weights, in the sizes of another target."""
    width = target_config.hidden_size
    stored = load_file(FOLDER / "zlab-dflash" / "model.safetensors")
    shapes = {name: [width if size == 32 else size for size in tensor.shape] for name, tensor in stored.items()}
    shapes["fc.weight"] = [width, len(target_layer_ids) * width]
    generator = torch.Generator().manual_seed(0)
    tensors = {name: 0.2 * torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    sizes = {"hidden_size": width, "vocab_size": target_config.vocab_size, "num_target_layers": None}
    return edited("zlab-dflash", folder, tensors, target_layer_ids=target_layer_ids, **sizes)


def in_deepspec_layout(name, folder, **keys):
    """Rewrites a speculators checkpoint with the whole vocabulary as we read DeepSpec's source to save it."""
    nested = json.loads((FOLDER / name / "config.json").read_text())
    target = load_file(TARGET / "model.safetensors")
    tables = {"embed_tokens.weight": target["model.embed_tokens.weight"], "lm_head.weight": target["lm_head.weight"]}
    own = ("block_size", "mask_token_id", "markov_rank", "markov_head_type", "enable_confidence_head")
    flat = nested["transformer_layer_config"] | {key: nested[key] for key in (*own, "confidence_head_with_markov")}
    flat["architectures"] = ["Qwen3DSparkModel"]
    flat["target_layer_ids"] = [layer - 1 for layer in nested["aux_hidden_state_layer_ids"]]
    flat["num_target_layers"] = 4
    return edited(name, folder, tables | keys.pop("tensors", {}), **(dict.fromkeys(nested) | flat | keys))
