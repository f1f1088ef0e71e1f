"""Trains a LoRA with TRL's GRPOTrainer, on rollouts from Outrider. docs/rl.md describes it.

The task is to read a color from a sentence, and to answer with that word alone.
"""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each run.
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
# If bitsandbytes is installed, peft imports it, and it would fetch a kernel from the hub that nothing here uses.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model_state_dict
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from outrider import LLM, LoRARequest, SamplingParams

NAMES = ["Ann", "Bob", "Eve", "Joe", "Kim", "Max", "Sam", "Tom"]
COLORS = ["black", "blue", "brown", "green", "pink", "red", "white", "yellow"]
THINGS = ["ball", "book", "cake", "cat", "cup", "dog", "hat", "key", "map", "pen"]
LORA_RANK = 8
PROMPTS_PER_STEP = 4
SAMPLES_PER_PROMPT = 4
MAX_TOKENS = 3


def questions(count: int, seed: int) -> Dataset:
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        name, color, thing = map(rng.choice, (NAMES, COLORS, THINGS))
        prompt = f"{name} has a {color} {thing}. What color is the {thing}?\nOne-word answer:"
        rows.append({"prompt": prompt, "answer": color})
    return Dataset.from_list(rows)


def is_right(completions: list[str], answer: list[str], **_: Any) -> list[float]:
    """The reward is 1 for the right word with nothing after it, and otherwise 0."""
    return [float(text.strip(" .\n").lower() == word) for text, word in zip(completions, answer, strict=True)]


class Rollouts:
    """The trainer's `rollout_func`. It hands the current weights to the engine, and samples from them."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.steps: list[dict[str, Any]] = []

    def __call__(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        policy = LoRARequest(
            "policy",
            trainer.state.global_step + 1,  # A new id is a new version.
            peft_config=trainer.model.peft_config["default"],
            # Without this argument, peft would ask the hub at each step whether the vocabulary has grown.
            tensors=get_peft_model_state_dict(trainer.model, save_embedding_layers=False),
        )
        n = trainer.num_generations
        params = SamplingParams(n=n, temperature=trainer.temperature, max_tokens=MAX_TOKENS, logprobs=0)
        # The trainer lists each prompt n times in a row.
        outputs = self.llm.generate(prompts[::n], params, lora_request=policy, use_tqdm=False)
        samples = [sample for output in outputs for sample in output.outputs]
        rollouts = {
            "prompt_ids": [output.prompt_token_ids for output in outputs for _ in range(n)],
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [
                [table[token_id].logprob for token_id, table in zip(sample.token_ids, sample.logprobs, strict=True)]
                for sample in samples
            ],
        }
        self.steps.append(rollouts)
        return rollouts


class Trainer(GRPOTrainer):
    """Adds a report for each step: the reward, and how far the engine's log-probabilities are from the trainer's."""

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        results = []
        with model.register_forward_hook(lambda _, __, result: results.append(result)):
            loss = super().compute_loss(model, inputs, *args, **kwargs)
        sampled = inputs["sampling_per_token_logps"]
        recomputed = results[0].log_probs[:, -sampled.shape[1] :].detach()
        self.logprob_gap = float(((sampled - recomputed) * inputs["completion_mask"]).abs().max())
        return loss

    def log(self, logs: dict[str, float], *args: Any) -> None:
        super().log(logs | {"logprob_gap": self.logprob_gap}, *args)
        if "loss" in logs:
            line = self.state.log_history[-1]
            print("step {step:3}  reward {reward:.2f}  logprob gap {logprob_gap:.1e}".format(**line), flush=True)


def train(
    llm: LLM, options: argparse.Namespace, dataset: Dataset, reward: Callable[..., list[float]]
) -> tuple[list[dict[str, float]], list[dict[str, Any]]]:
    """Trains a new LoRA, and returns each step's metrics and each step's rollouts."""
    rollouts = Rollouts(llm)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            model_init_kwargs={"dtype": options.dtype},
            bf16=False,  # Mixed precision would compute in another type than the engine does.
            use_cpu=not torch.cuda.is_available(),
            activation_checkpointing=False,
            seed=options.seed,
            max_steps=options.steps,
            per_device_train_batch_size=PROMPTS_PER_STEP * SAMPLES_PER_PROMPT,
            num_generations=SAMPLES_PER_PROMPT,
            temperature=options.temperature,
            learning_rate=options.learning_rate,
            logging_steps=1,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        lora = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
        trainer = Trainer(options.model, reward, config, dataset, peft_config=lora, rollout_func=rollouts)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line], rollouts.steps


def engine_options(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "dtype": options.dtype,
        "seed": options.seed,  # Each request's seed is drawn from this one.
        "speculative_config": options.speculative_config,
        "logprobs_mode": "processed_logprobs",  # The trainer's log-probabilities include the temperature too.
        "enable_lora": True,
        "max_lora_rank": LORA_RANK,
        "max_model_len": 128,
        "kv_cache_memory_bytes": 2**27,  # The rest of the device is the trainer's.
    }


def parse_arguments(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=12, help="the number of updates")
    parser.add_argument("--seed", type=int, default=0, help="seeds the questions, the LoRA and the sampling")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for both sides")
    parser.add_argument("--temperature", type=float, default=0.8, help="for both sides")
    parser.add_argument("--learning-rate", type=float, default=5e-4, help="falls linearly to 0")
    parser.add_argument("--speculative-config", metavar="JSON", help='the engine\'s; {"method": "none"} turns it off')
    parser.add_argument("--save-rollouts", type=Path, metavar="FILE", help="gets one line of JSON for each step")
    options = parser.parse_args(arguments)
    if options.steps < 1 or options.temperature < 0.01:  # The engine samples at no lower temperature.
        parser.error("--steps must be at least 1, and --temperature at least 0.01")
    return options


def main() -> None:
    options = parse_arguments()
    if options.save_rollouts:
        options.save_rollouts.touch()  # A bad path fails now, and not after the training.
    with LLM(options.model, **engine_options(options)) as llm:
        metrics, rollouts = train(llm, options, questions(options.steps * PROMPTS_PER_STEP, options.seed), is_right)
        speculation = llm.stats().speculation
    rewards = [step["reward"] for step in metrics]
    quarter = max(1, len(rewards) // 4)
    print(f"reward: {fmean(rewards[:quarter]):.2f} in the first quarter, {fmean(rewards[-quarter:]):.2f} in the last")
    print(f"largest logprob gap: {max(step['logprob_gap'] for step in metrics):.1e}")
    print(f"speculation: {speculation.num_accepted_tokens} of {speculation.num_draft_tokens} proposed tokens accepted")
    if options.save_rollouts:
        options.save_rollouts.write_text("".join(json.dumps(step) + "\n" for step in rollouts))


if __name__ == "__main__":
    main()
