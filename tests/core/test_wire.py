import random

import pytest

from outrider.core.messages import (
    Chunk,
    DraftBatch,
    DraftItem,
    EarlyExit,
    Sampling,
    SamplingMetadata,
    StepTag,
    VerifyBatch,
    VerifyItem,
)
from outrider.core.wire import Wire


@pytest.mark.parametrize("seed", range(10))
def test_every_message_arrives_whole(seed):
    """Tables change anywhere, and there are more sequences than the ends remember."""
    rng, kind = random.Random(seed), [VerifyBatch, DraftBatch][seed % 2]
    sender, receiver, texts = Wire(kind, 2), Wire(kind, 2), {}
    samplings = [Sampling(seed=number) for number in range(2)]

    def changed(key):
        old = texts.get(key, ())
        kept = old[: rng.choice([len(old), len(old), max(0, len(old) - 2), rng.randint(0, len(old))])]
        texts[key] = kept + tuple(rng.choices(range(3), k=rng.choice([0, 1, 40])))
        return texts[key]

    def item():
        own = rng.randrange(7)
        chunk = Chunk((1, 2), rng.randrange(99), changed((own, "table")), own)
        metadata = rng.choice(
            [None, SamplingMetadata(rng.choice(samplings), 1, 5, changed((own, "in")), changed((own, "out")))]
        )
        if kind is VerifyBatch:
            return VerifyItem(chunk, 1, metadata, rng.choice([None, 0]), None, rng.random() < 0.5)
        return DraftItem(chunk, 3, (), metadata, EarlyExit((0.5, 0.7), 1.1), frozenset([2]))

    for step in range(200):
        items = tuple(item() for _ in range(rng.randint(1, 5)))
        batch = kind(StepTag(1, step), items, *[rng.random(), rng.randrange(4)] * (kind is DraftBatch))
        assert receiver.unpack(sender.pack(batch)) == batch


def test_a_steps_size_does_not_grow_with_its_sequence():
    wire, sampling = Wire(VerifyBatch, 1), Sampling(repetition_penalty=1.1, allowed_token_ids=tuple(range(5000)))

    def size(length):
        text = tuple(range(length))
        item = VerifyItem(
            Chunk((1,), length, text[: length // 16]), metadata=SamplingMetadata(sampling, 0, length, text[:4000], text)
        )
        return len(wire.pack(VerifyBatch(StepTag(0, 0), (item,))))

    assert size(8000) > 50_000 and size(8017) < 200
