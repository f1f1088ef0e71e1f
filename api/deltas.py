"""Turns a request's cumulative outputs into those of `RequestOutputKind.DELTA`."""

from dataclasses import replace

from .outputs import CompletionOutput, RequestOutput, SamplingMask


def _new_part(sample: CompletionOutput, before: CompletionOutput) -> CompletionOutput:
    start = len(before.token_ids)
    return replace(
        sample,
        text=sample.text[len(before.text) :],
        token_ids=sample.token_ids[start:],
        logprobs=sample.logprobs and sample.logprobs[start:],
        sampling_mask=sample.sampling_mask and SamplingMask(sample.sampling_mask.token_ids[start:]),
    )


class Deltas:
    """Remembers what one stream has yielded."""

    def __init__(self) -> None:
        self._samples: dict[int, CompletionOutput] = {}
        self._has_begun = False

    def take(self, output: RequestOutput) -> RequestOutput | None:
        """Returns the samples that have grown or ended, each with only its new part, or None if there is none.

        The first result alone has the prompt's log-probabilities.
        """
        parts = []
        for sample in output.outputs:
            before = self._samples.get(sample.index) or CompletionOutput(sample.index)
            part = _new_part(sample, before)
            if part.text or part.token_ids or sample.finished() != before.finished():
                parts.append(part)
            self._samples[sample.index] = sample
        if not parts:
            return None
        scored = None if self._has_begun else output.prompt_logprobs
        self._has_begun = True
        return replace(output, outputs=parts, prompt_logprobs=scored)
