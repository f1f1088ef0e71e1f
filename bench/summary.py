"""Reduces the speed suite's rounds to speeds, ratios between contenders, acceptance rates and step times."""

from collections.abc import Callable, Iterable
from dataclasses import asdict
from statistics import median
from typing import Any

from ..core.stats import SpeculationStats, StepTimes
from .contenders import TimedAnswer
from .rounds import Round
from .workload import Case

Spread = dict[str, float]
"""The "median", "min" and "max" of some measurements."""


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return {"median": median(known), "min": min(known), "max": max(known)} if known else None


def _per_second(num_tokens: int, seconds: float) -> float | None:
    return num_tokens / seconds if num_tokens > 0 and seconds else None


def _rates(
    rounds: list[Round], indices: list[int], one_at_a_time: bool, decode_only: bool
) -> dict[str, list[float | None]]:
    """Returns each round's decode, prefill and total tokens per second, over the cases with these indices.

    Concurrent requests wait for each other. So under concurrency the prefill rate is None, and so is the total rate of
    any subset of the cases. Prompts that were cached beforehand have no prefill rate either.
    """
    rates: dict[str, list[float | None]] = {"decode": [], "prefill": [], "total": []}
    for result in rounds:
        answers = [result.answers[index] for index in indices]
        num_tokens = sum(answer.num_tokens for answer in answers)
        num_prompt_tokens = sum(answer.num_prompt_tokens for answer in answers)
        decode_s = sum(answer.decode_s for answer in answers)
        prefill_s = sum(answer.first_token_s for answer in answers)
        own_s = decode_s + prefill_s if one_at_a_time else 0
        rates["decode"].append(_per_second(num_tokens - len(answers), decode_s))
        rates["prefill"].append(
            _per_second(num_prompt_tokens, prefill_s) if one_at_a_time and not decode_only else None
        )
        rates["total"].append(_per_second(num_tokens, result.wall_s if answers == result.answers else own_s))
    return rates


def mean_step(times: StepTimes) -> dict[str, float] | None:
    """Describes the mean decoding step: the milliseconds of each of its parts, its requests and its output tokens."""
    if not times.num_steps:
        return None
    totals = {name.removesuffix("_s"): 1000 * value for name, value in asdict(times).items() if name.endswith("_s")}
    totals |= {"step": 1000 * times.total_s, "requests": times.num_sequences, "tokens": times.num_tokens}
    return {name: total / times.num_steps for name, total in totals.items()}


def speculation_shares(times: StepTimes) -> dict[str, float] | None:
    """Returns the shares of these steps' time that went into drafting and into rejected rows."""
    if not times.num_steps:
        return None
    seconds = {"drafting": times.drafting_s, "rejected": times.rejected_s, "both": times.drafting_s + times.rejected_s}
    shares = {name: part_s / times.total_s for name, part_s in seconds.items()}
    return {"steps": times.num_steps, "rejected_tokens": times.num_rejected_tokens, **shares}


def acceptance(answers: list[TimedAnswer]) -> dict[str, Any]:
    """Counts the proposed and the accepted draft tokens for each source, both in total and for each adapter."""

    def by_source(own: Iterable[TimedAnswer]) -> dict[str, Any]:
        total = sum((answer.speculation for answer in own), SpeculationStats()).by_source
        return {name: {**asdict(total[name]), "acceptance_rate": total[name].acceptance_rate} for name in sorted(total)}

    adapters = sorted({answer.adapter for answer in answers})
    by_adapter = {name: by_source(answer for answer in answers if answer.adapter == name) for name in adapters}
    return {"by_source": by_source(answers), "by_adapter": by_adapter}


def summarize(
    results: dict[str, list[Round]],
    cases: list[Case],
    pairs: list[tuple[str, str]],
    concurrency: int,
    decode_only: bool = False,
) -> dict[str, Any]:
    """Returns the JSON file's summary. Each of `pairs` names a contender and the one that it is compared with."""

    def answers_of(name: str, indices: list[int]) -> list[TimedAnswer]:
        return [result.answers[index] for result in results[name] for index in indices]

    def speeds(name: str, indices: list[int]) -> dict[str, Any]:
        answers = answers_of(name, indices)
        speculation = sum((answer.speculation for answer in answers), SpeculationStats())
        rates = _rates(results[name], indices, concurrency == 1, decode_only)
        return {
            **{f"{kind}_tokens_per_s": spread(values) for kind, values in rates.items()},
            "first_token_s": spread(answer.first_token_s for answer in answers),
            "acceptance_rate": speculation.acceptance_rate,
            "system_efficiency": speculation.system_efficiency,
            "own_draft_share": sum(own.speculation.own_draft.num_draft_tokens > 0 for own in answers) / len(answers),
        }

    def ratios(pair: tuple[str, str], indices: list[int]) -> dict[str, Any]:
        """Takes the ratios round by round, since only speeds that were measured close in time are comparable."""
        own, other = (_rates(results[name], indices, concurrency == 1, decode_only) for name in pair)
        same = [a.text == b.text for a, b in zip(*(answers_of(name, indices) for name in pair), strict=True)]
        return {
            **{k: spread(a / b if a and b else None for a, b in zip(own[k], other[k], strict=True)) for k in own},
            "same_text": sum(same) / len(same),
        }

    def with_tasks(describe: Callable[[Any, list[int]], dict[str, Any]], subject: Any) -> dict[str, Any]:
        tasks = {case.task: [i for i, other in enumerate(cases) if other.task == case.task] for case in cases}
        by_task = {task: describe(subject, indices) for task, indices in tasks.items()}
        return {**describe(subject, list(range(len(cases)))), "by_task": by_task}

    decoding = {name: sum((own.step_times for own in rounds), StepTimes()) for name, rounds in results.items()}
    every_step = {name: sum((own.prefill_times for own in rounds), decoding[name]) for name, rounds in results.items()}
    return {
        "speeds": {name: with_tasks(speeds, name) for name in results},
        "ratios": {" / ".join(pair): with_tasks(ratios, pair) for pair in pairs},
        "acceptance": {name: acceptance(answers_of(name, list(range(len(cases))))) for name in results},
        "step_ms": {name: parts for name, times in decoding.items() if (parts := mean_step(times))},
        "speculation_shares": {
            name: {"all": speculation_shares(times), "decoding": speculation_shares(decoding[name])}
            for name, times in every_step.items()
            if times.num_steps
        },
    }
