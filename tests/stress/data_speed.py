"""Compares the throughput of one engine in a Ray Data job with that of `LLM.generate` on the same prompts."""

import argparse
import json
import random
import statistics
import tempfile
import time

import support.environment  # noqa: F401

# isort: split
import ray

from outrider import LLM, SamplingParams
from outrider.data import OutriderProcessorConfig, build_processor
from support.zoo import Zoo

WORDS = "river market engine winter garden letter bridge doctor island music paper stone".split()  # noqa: SIM905


def make_rows(count, prompt_words, mean_tokens):
    """Returns prompts that share no prefix. Their answers differ in length, so that a batch's rows end apart."""
    rng = random.Random(0)
    rows = []
    for index in range(count):
        prompt = f"{index}. Tell a story with these words: {' '.join(rng.choices(WORDS, k=prompt_words))}.\n"
        max_tokens = rng.randint(max(1, mean_tokens // 3), mean_tokens * 5 // 3)
        params = {"temperature": 0, "max_tokens": max_tokens, "ignore_eos": True}
        rows.append({"id": index, "prompt": prompt, "sampling_params": params})
    return rows


def time_generate(model, options, rows):
    with LLM(model, **options) as llm:
        started = time.time()
        params = [SamplingParams(**row["sampling_params"]) for row in rows]
        outputs = llm.generate([row["prompt"] for row in rows], params, use_tqdm=False)
        return time.time() - started, [output.outputs[0].text for output in outputs]


def time_job(model, options, rows, batch_size):
    """The first row is read once the engine is ready, so this time does not include the engine's start either."""
    config = OutriderProcessorConfig(
        model_source=model, engine_kwargs=options, batch_size=batch_size, chat_template_stage=False
    )
    processor = build_processor(config, lambda _: {"read_time": time.time()})
    answers = []
    for answer in processor(ray.data.from_items(rows, override_num_blocks=1)).iter_rows():
        answers.append(answer)
        ended = time.time()
    texts = [answer["generated_text"] for answer in sorted(answers, key=lambda answer: answer["id"])]
    return ended - min(answer["read_time"] for answer in answers), texts


def compare(model, arguments):
    """The two take turns, since a shared machine's speed drifts by more than they differ."""
    options = {"max_num_seqs": arguments.max_num_seqs, **arguments.options}
    rows = make_rows(arguments.rows, arguments.prompt_words, arguments.mean_tokens)
    num_tokens = sum(row["sampling_params"]["max_tokens"] for row in rows)
    ratios = []
    for number in range(1, arguments.rounds + 1):
        generate_s, expected = time_generate(model, options, rows)
        job_s, texts = time_job(model, options, rows, arguments.batch_size)
        assert texts == expected
        ratios.append(generate_s / job_s)
        print(f"Round {number}, tokens/s: LLM.generate {num_tokens / generate_s:.1f}, job {num_tokens / job_s:.1f}")
    print(
        f"With the same text, the job reaches {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        "of LLM.generate's throughput"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="default: a tiny model with random weights")
    parser.add_argument("--rows", type=int, default=72)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--prompt-words", type=int, default=20)
    parser.add_argument("--mean-tokens", type=int, default=24)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--max-num-seqs", type=int, default=16)
    parser.add_argument("--options", type=json.loads, default={}, help="more engine options, as JSON")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare(arguments.model or Zoo(folder).model(), arguments)


if __name__ == "__main__":
    main()
