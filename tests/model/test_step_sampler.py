"""What a step's sampler uploads and sends between ranks, and that neither changes a token."""

from collections import Counter

import pytest
import torch

from outrider.api.engine.resolve import resolve
from outrider.core.messages import Chunk, Sampling, SamplingMetadata, ThinkingBudget, VerifyItem
from outrider.core.options import EngineOptions
from outrider.model.batch import NO_ADAPTERS
from outrider.model.kernels.reference import Kernels
from outrider.model.logit_edits import apply_edits
from outrider.model.step_sampler import SampledStep
from support.local import Ranks

VOCAB = 1001
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def ranks(zoo):
    config = resolve(EngineOptions(model=zoo.model(vocab_size=VOCAB), dtype="float32")).config.target
    return Ranks(config, 2, num_blocks=1)


def sample_on(ranks, samplings, hidden):
    """Returns the verdicts of one decoding row for each setting, and the shapes of what rank 1 sent."""
    items = [VerifyItem(Chunk((0,), 0, (0,)), 0, SamplingMetadata(own, 0, row)) for row, own in enumerate(samplings)]
    sent = []
    group = ranks.decoders[1].group
    gather_columns = group.gather_columns

    def run(decoder):
        step = SampledStep(decoder, items, range(1, len(items) + 1), hidden, NO_ADAPTERS)
        return step.verdicts() if decoder.group.rank == 0 else None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(group, "gather_columns", lambda x, total: sent.append(x.shape) or gather_columns(x, total))
        return ranks.run(run)[0], sent


def test_a_rank_sends_only_its_best_token_for_a_row_without_cuts(ranks):
    hidden = torch.randn(40, ranks.decoders[0].config.spec.hidden_size, generator=torch.Generator().manual_seed(0))
    hidden[0] = 0  # Every token ties.
    hidden[1] = torch.nan
    samplings = [Sampling(), Sampling(), Sampling(0.9, 1, top_p=0.5), Sampling(1.5, 2), Sampling(0.7, 3)] * 8
    verdicts, sent = sample_on(ranks, samplings, hidden)
    assert sent == [(32, 2), (8, 501)]

    gathered, sent = sample_on(ranks, [sampling.replace(logprobs=0) for sampling in samplings], hidden)
    assert sent == [(40, 501)]
    assert [verdict.token_ids for verdict in verdicts] == [verdict.token_ids for verdict in gathered]
    assert verdicts[0].token_ids == (0,) and "no token" in verdicts[1].error
    assert {verdict.token_ids[0] < 500 for verdict in verdicts[2:]} == {True, False}


def test_the_edits_of_all_rows_share_their_uploads(monkeypatch):
    kernels = Kernels(CPU, 1)
    sampling = Sampling(
        presence_penalty=0.3, frequency_penalty=0.7, repetition_penalty=1.3, logit_bias=((3, 1.1), (8, -2.0)),
        allowed_token_ids=tuple(range(2, 90)), bad_words=((20,), (3, 21), (4, 22)), min_tokens=9, held_token_ids=(23,),
    )  # fmt: skip
    rows = [SamplingMetadata(sampling, 0, 4, (5, 6, 5), (30 + row, 3, 7, 3)) for row in range(30)]
    logits = torch.randn(31, 100, generator=torch.Generator().manual_seed(0))
    expected = logits.clone()
    for row, metadata in zip(expected, rows, strict=False):
        row[[0, 1, 20, 21, 23, *range(80, 100)]] = -torch.inf
        row[[3, 8]] += torch.tensor([1.1, -2.0])
        seen = [*{*metadata.prompt_ids, *metadata.output_ids}]
        row[seen] = torch.where(row[seen] > 0, row[seen] / 1.3, row[seen] * 1.3)
        for token_id, count in Counter(metadata.output_ids).items():
            row[token_id] -= torch.tensor(count) * 0.7 + 0.3

    uploads = []
    upload = kernels.upload
    monkeypatch.setattr(kernels, "upload", lambda *given: uploads.append(given) or upload(*given))
    apply_edits(logits, [*rows, SamplingMetadata(Sampling(), 0, 0)], [b"\xff" * 10] * 30 + [None], kernels)
    assert torch.equal(logits, expected)
    assert len(uploads) == 4


def test_a_spent_budget_forces_its_closing_token_unless_that_is_banned():
    spent = Sampling(thinking_budget=ThinkingBudget(1, None, closer_id=2))
    samplings = [spent, spent, spent.replace(bad_words=((2,),)), spent.replace(allowed_token_ids=(0, 3))]
    logits = torch.zeros(4, 4)
    rows = [SamplingMetadata(sampling, 0, 1, (), (1,)) for sampling in samplings]
    apply_edits(logits, rows, [None, b"\x03", None, None], Kernels(CPU, 1))
    assert [row.isfinite().nonzero().flatten().tolist() for row in logits] == [[2], [0, 1], [0, 1, 3], [0, 3]]
