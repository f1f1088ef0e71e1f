"""Trains and saves the tiny block drafters with their makers' code, and records that code's guesses.

The libraries pin other versions of the tests' packages, so install them apart:

    pip install --no-deps --target /tmp/makers dflash==0.1.0 speculators==0.9.0 loguru pydantic-settings
    PYTHONPATH=tests:/tmp/makers python tests/api/block_drafters/record.py [NAME ...]

Without names, it writes the target and its adapter anew, and then every drafter.
"""

import copy
import os
import random
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import support.environment  # noqa: F401

# isort: split
import peft
import torch
import torch.nn.functional as F
from dflash import model as zlab
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM, Qwen3Config

from support import reference, zoo
from support.block_drafters import (
    ADAPTER,
    ANSWER_LENGTH,
    FOLDER,
    MASK,
    METHODS,
    NUM_GUESSES,
    PROMPTS,
    TARGET,
    VOCAB,
    WORDS,
    sentence,
)

# Only the library's data loader needs its other dependencies, and nothing here uses that.
sys.modules["speculators.train.data"] = mock.Mock()
speculators = import_module("speculators")

LENGTH = 24  # A training text has this many tokens.
FIRST_ANCHOR = 6
STEPS = 400
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
}
LAYERS = SIZES | {"num_hidden_layers": 2, "head_dim": 12}
SLIDING = "sliding_attention"
FULL = "full_attention"
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 2.0, "original_max_position_embeddings": 64}
DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 8, "selector_top_k": 6}


def windows(size, *layer_types):
    return {"use_sliding_window": True, "sliding_window": size, "layer_types": list(layer_types)}


SCALES = {"input_embedding_scale": 1.7, "output_multiplier": 1.4, "final_logit_softcapping": 9.0}
# The first has its keys at the top, and the default target layers. The second reads the embedding and the last layer.
ZLAB = {
    "zlab-dflash": (zlab.DFlashDraftModel, {"block_size": 5, "mask_token_id": MASK, "num_hidden_layers": 1}),
    "zlab-dflash-sliding": (
        zlab.DFlashDraftModel,
        {"dflash_config": {"block_size": 5, "mask_token_id": MASK, "target_layer_ids": [-1, 1, 3], **SCALES}}
        | {"attention_bias": True, "rope_parameters": YARN, **windows(6, SLIDING, FULL)},
    ),
    "zlab-dflash2": (
        zlab.DFlash2DraftModel,
        {"dflash_config": {"block_size": 5, "mask_token_id": MASK, "target_layer_ids": [0, 2], **DFLASH2}}
        | {"is_causal": False, **windows(3, SLIDING, FULL)},
    ),
}
REDUCED = {"draft_vocab_size": len(WORDS)}
SPECULATORS = {
    "speculators-dflash": (
        speculators.DFlashDraftModel,
        LlamaConfig(**SIZES, num_hidden_layers=2, sliding_window=4, layer_types=[SLIDING, FULL]),
        {"block_size": 5, "target_layer_ids": [1, 4], **REDUCED},
    ),
    "speculators-dflash2": (
        speculators.DFlash2DraftModel,
        Qwen3Config(**LAYERS, **windows(3, SLIDING, SLIDING)),
        {"block_size": 4, "sample_from_anchor": True, **DFLASH2},
    ),
    "speculators-dspark": (speculators.DSparkDraftModel, Qwen3Config(**LAYERS), {"block_size": 4, **REDUCED}),
    "speculators-dspark-gated": (
        speculators.DSparkDraftModel,
        Qwen3Config(**LAYERS),
        {"block_size": 5, "sample_from_anchor": False, "markov_head_type": "gated"}
        | {"confidence_head_with_markov": False},
    ),
    "speculators-dspark-rnn": (
        speculators.DSparkDraftModel,
        Qwen3Config(**LAYERS),
        {"block_size": 4, "markov_head_type": "rnn"},
    ),
}


def sentences(count, length=LENGTH):
    return torch.tensor([sentence(length, random) for _ in range(count)])


def fit(model, loss_of_step, steps=STEPS):
    """Trains from noisy weights, since a norm's ones and a convolution's zeros would hide a mix-up."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.data += (0.2 if parameter.ndim != 2 else 0.03) * torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(parameters, lr=0.01, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of_step()).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
    print(f"final loss {loss.item():.3f}")


def save(model, folder):
    copy.deepcopy(model).to(torch.bfloat16).save_pretrained(folder)
    for code in Path(folder).glob("*.py"):  # The speculators library adds the source of its config class.
        code.unlink()


def save_target():
    model = LlamaForCausalLM(LlamaConfig(**SIZES, num_hidden_layers=4, eos_token_id=zoo.END))
    fit(model, lambda: model(texts := sentences(16, LENGTH + 8), labels=texts).loss, 250)
    save(model, TARGET)
    zoo.save_tokenizer(TARGET, VOCAB)
    adapted = peft.get_peft_model(zoo.load(TARGET.name), peft.LoraConfig(r=2, target_modules=["v_proj", "up_proj"]))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.2)
    adapted.save_pretrained(ADAPTER)
    (ADAPTER / "README.md").unlink()


@torch.no_grad()
def states_of(target, texts, is_last_normalized):
    """Returns the embedding and each layer's output. transformers normalizes the last, and vLLM's taps do not."""
    raw = []
    with target.get_decoder().norm.register_forward_pre_hook(lambda _, inputs: raw.append(inputs[0])):
        states = target(texts, output_hidden_states=True).hidden_states
    return states if is_last_normalized else (*states[:-1], *raw)


class ZLab:
    """The package has no trainer, so a slot's label is the token against which `dflash_generate` checks its guess."""

    def __init__(self, name, target):
        kind, keys = ZLAB[name]
        self.base = target
        self.model = kind(Qwen3Config(**LAYERS | keys, num_target_layers=4))
        for part, parameter in self.model.named_parameters():
            if part.endswith("base_kernel"):  # The class leaves these uninitialized.
                parameter.data.zero_()[:, 0] = 1
        self.texts = sentences(256)
        self.states = states_of(target, self.texts, is_last_normalized=True)
        fit(self.model, self._loss)
        save(self.model, name)
        self.model = kind.from_pretrained(name, dtype=torch.float32, key_mapping={}).eval()

    def _hidden(self, states, anchor_ids):
        model = self.model
        block = F.pad(anchor_ids[:, None], (0, model.block_size - 1), value=model.mask_token_id)
        scale = zlab._draft_value(model.config, "input_embedding_scale", 1.0)
        features = zlab.extract_context_feature(states, model.target_layer_ids)
        return model(
            target_hidden=features,
            noise_embedding=zlab._raw_input_embeddings(self.base, block, scale),
            position_ids=torch.arange(features.shape[1] + model.block_size)[None],
        )[:, 1:]

    def _loss(self):
        rows = torch.randint(len(self.texts), (32,))
        anchor = random.randrange(FIRST_ANCHOR, LENGTH - NUM_GUESSES)
        hidden = self._hidden([layer[rows, :anchor] for layer in self.states], self.texts[rows, anchor])
        logits = self.model.compute_logits(hidden, self.base.lm_head)
        return F.cross_entropy(logits.transpose(1, 2), self.texts[rows, anchor + 1 : anchor + 1 + NUM_GUESSES])

    def guess(self, target, text):
        anchor = torch.tensor(text[-1:])
        hidden = self._hidden(states_of(target, torch.tensor([text[:-1]]), is_last_normalized=True), anchor)
        if not isinstance(self.model, zlab.DFlash2DraftModel):
            return {"logprobs": self.model.compute_logits(hidden, self.base.lm_head)[0].log_softmax(1)}
        # The selector returns its probabilities only when it samples.
        with mock.patch.object(zlab, "_sample_probs", lambda probabilities: probabilities.argmax(-1)):
            _, candidates, probabilities = self.model.propose(hidden, anchor, self.base.lm_head, temperature=1.0)
        return {"logprobs": torch.zeros(NUM_GUESSES, VOCAB).scatter(1, candidates[0], probabilities[0]).log()}


class Speculators:
    """The library's forward pass is its training step, so it alone decides which token each slot learns."""

    def __init__(self, name, target):
        kind, layers, keys = SPECULATORS[name]
        keys = {"draft_vocab_size": VOCAB, "target_layer_ids": [1, 3], "markov_rank": 8, **keys}
        self.ids = torch.tensor(WORDS if keys["draft_vocab_size"] < VOCAB else range(VOCAB))
        self.model = kind.from_training_args(
            layers,
            t2d=torch.isin(torch.arange(VOCAB), self.ids),
            d2t=self.ids - torch.arange(len(self.ids)),
            verifier_name_or_path=TARGET.name,
            mask_token_id=MASK,
            draft_attn_impl="eager",
            **keys,
        )
        texts = sentences(256)
        states = states_of(target, texts, is_last_normalized=False)
        settings, _ = kind.get_trainer_kwargs(loss_fn="kl_div", loss_implementation="eager")

        def loss():
            rows = torch.randint(len(texts), (8,))
            is_answer = (torch.arange(LENGTH) >= FIRST_ANCHOR).expand(len(rows), -1)
            return self.model(**settings | self._inputs([layer[rows] for layer in states], texts[rows], is_answer, 32))[
                1
            ]

        fit(self.model, loss)
        save(self.model, name)
        config = type(self.model.config).from_pretrained(name)
        config.transformer_layer_config._attn_implementation = "eager"
        self.model = kind.from_pretrained(name, config=config, dtype=torch.float32).eval()

    def _inputs(self, states, texts, is_answer, num_anchors):
        """Packs the texts into one row, as the library's data loader does."""
        tapped = torch.cat([states[layer] for layer in self.model.target_layer_ids], dim=2)
        return {
            "hidden_states": tapped.flatten(0, 1)[None],
            "input_ids": texts.flatten()[None],
            "loss_mask": is_answer.flatten()[None].float(),
            "verifier_last_hidden_states": states[-1].flatten(0, 1)[None],
            "document_ids": torch.arange(len(texts)).repeat_interleave(texts.shape[1])[None],
            "position_ids": torch.arange(texts.shape[1]).repeat(len(texts))[None],
            "max_anchors": num_anchors,
        }

    def _slots(self, inputs):
        """Returns each slot's logits and any confidence logits, given the tokens that follow the anchor."""
        model = self.model
        if isinstance(model, speculators.DFlash2DraftModel):
            hidden, unary, _, _, indices = model._backbone_forward(**inputs)
            previous = model._predecessor_ids(inputs["input_ids"], indices)
            candidates, scores = model.candidate_selector.select(unary, hidden, previous)
            return torch.full_like(unary, -torch.inf).scatter(2, candidates, scores)[0], None
        with mock.patch.object(import_module(type(model).__module__), "compute_metrics") as compute_metrics:
            compute_metrics.return_value = (None, None)
            model(**inputs)
        logits, _, third, *_ = compute_metrics.call_args.args
        return logits[0], third[0] if isinstance(model, speculators.DSparkDraftModel) else None

    def guess(self, target, text):
        anchor = len(text) - 1
        first = 0 if self.model.config.sample_from_anchor else 1
        texts = torch.tensor([text + [0] * 8])
        states = states_of(target, texts, is_last_normalized=False)
        for depth in range(NUM_GUESSES):
            logits, confidence = self._slots(self._inputs(states, texts, torch.arange(texts.shape[1]) == anchor, 1))
            texts[0, anchor + 1 + depth] = self.ids[logits[first + depth].argmax()]
        logprobs = torch.full((NUM_GUESSES, VOCAB), -torch.inf).index_copy(1, self.ids, logits[first:].log_softmax(1))
        return {"logprobs": logprobs} | ({} if confidence is None else {"acceptance": confidence[first:].sigmoid()})


def record(name):
    base = zoo.load(TARGET).requires_grad_(False)
    maker = (ZLab if name in ZLAB else Speculators)(name, base)
    results = {}
    for case, prompt in PROMPTS.items():
        adapter = ADAPTER if case == "adapted" else None
        answer = reference.greedy(TARGET, prompt, ANSWER_LENGTH, adapter)
        with torch.no_grad():
            target = reference._model(TARGET, adapter)
            guesses = [maker.guess(target, prompt + answer[: index + 1]) for index in range(len(answer))]
        results[f"{case}.answer"] = torch.tensor(answer)
        results |= {f"{case}.{key}": torch.stack([own[key] for own in guesses]) for key in guesses[0]}
    save_file(results, FOLDER / name / "guesses.safetensors")


if __name__ == "__main__":
    os.chdir(FOLDER)  # A speculators config stores its target's path, which is then relative.
    torch.set_num_threads(1)
    for name in sys.argv[1:] or [TARGET.name, *METHODS]:
        print(name)
        random.seed(name)
        torch.manual_seed(random.getrandbits(32))
        save_target() if name == TARGET.name else record(name)
