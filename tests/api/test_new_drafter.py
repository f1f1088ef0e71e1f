"""A drafter that is defined here, and added only to the registry, proposes through the real scheduler and runners."""

import json
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from outrider import ConfigError, ModelError
from outrider.core.draft_spec import DraftSpec
from outrider.model.checkpoint import Checkpoint
from outrider.model.drafts import registry
from outrider.model.drafts.base import DraftModel
from outrider.model.drafts.context import ConfigKeys
from support import reference
from support.local import greedy, inside, tokens
from support.speculators import target_states
from support.zoo import VOCAB, prompt_ids

BLOCK_SIZE = 4
PROMPT = prompt_ids(9)
ACCEPTED = [3, 0, 2, 1, 4]  # The checkpoint is built so that this many tokens of each proposal are right.
ANSWER_LENGTH = 1 + sum(count + 1 for count in ACCEPTED)


class PhrasebookKeys(ConfigKeys):
    block_size: int
    has_cache: bool = False
    tapped_layers: list[int] = []  # noqa: RUF012 (pydantic copies it)


@dataclass(frozen=True)
class PhrasebookSpec:
    block_size: int

    def weight_bytes(self, dtype):
        return 4 * VOCAB * self.block_size

    def kv_bytes_per_token(self, dtype, world_size):
        return 0


class Phrasebook(DraftModel):
    """It guesses a whole block in one pass, by looking up the newest token in a table. Its config sets its traits."""

    method = "phrasebook"

    @classmethod
    def recognizes(cls, hf_config, is_named):
        return hf_config.get("model_type") == "phrasebook"

    @classmethod
    def configure(cls, context):
        keys = context.read_keys(PhrasebookKeys)
        spec = DraftSpec(
            cls.method,
            max_model_len=context.max_model_len(context.target.max_model_len),
            max_tokens=context.max_tokens_within(keys.block_size, "the block size"),
            has_cache=keys.has_cache,
            reads_states=True,
            tapped_layers=tuple(keys.tapped_layers),
            tokens_per_pass=keys.block_size,
        )
        return context.config(spec, PhrasebookSpec(keys.block_size))

    def __init__(self, config, kernels):
        self.vocab_size = VOCAB
        self.num_stages = config.architecture.block_size
        self._table = Checkpoint.of_model(config.source, {"table": (VOCAB, self.num_stages)}).read("table")

    def forward(self, batch, states, depth):
        return states.clone() if depth else self._table[batch.token_ids]

    def logits(self, hidden, depth):
        return -(hidden[:, depth, None] - torch.arange(VOCAB)).abs()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "DRAFTERS", [*registry.DRAFTERS, Phrasebook])


@pytest.fixture(scope="module")
def answer(target):
    return reference.greedy(target, PROMPT, ANSWER_LENGTH)


@pytest.fixture(scope="module")
def blocks(answer):
    """The proposals that make ACCEPTED come true, keyed by the token that they follow."""
    blocks = {}
    position = 0
    for count in ACCEPTED:
        block = answer[position + 1 : position + 1 + BLOCK_SIZE]
        blocks[answer[position]] = block[:count] + [(token_id + 1) % VOCAB for token_id in block[count:]]
        position += count + 1
    assert len(blocks) == len(ACCEPTED), "two proposals follow the same token: choose another prompt"
    return blocks


@pytest.fixture
def save(tmp_path, blocks):
    def save(**traits):
        table = torch.zeros(VOCAB, BLOCK_SIZE)
        table[list(blocks)] = torch.tensor(list(blocks.values()), dtype=torch.float32)
        save_file({"table": table}, tmp_path / "model.safetensors")
        config = {"model_type": "phrasebook", "block_size": BLOCK_SIZE, **traits}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return {"model": str(tmp_path), "adaptive": False}

    return save


def check_proposals(llm, answer, blocks):
    assert tokens(llm.generate([PROMPT], greedy(ANSWER_LENGTH))) == [answer]
    verified = [(item, verdict) for step in inside(llm).steps for item, verdict in step if item.num_proposed]
    assert [list(item.chunk.token_ids[1:]) for item, _ in verified] == list(blocks.values())
    assert [len(verdict.token_ids) - 1 for _, verdict in verified] == ACCEPTED
    [(source, stats)] = llm.stats().speculation.by_source.items()
    assert (source, stats.acceptance_rate) == ("phrasebook", sum(ACCEPTED) / (BLOCK_SIZE * len(ACCEPTED)))


@pytest.mark.parametrize("has_cache", [False, True], ids=["no-cache", "cache"])
@pytest.mark.parametrize("tapped_layers", [[], [1, 0]], ids=["last-state", "two-layers"])
def test_it_proposes_its_blocks_and_gets_the_states_that_its_traits_ask_for(
    engine, target, save, answer, blocks, has_cache, tapped_layers
):
    llm = engine(target, speculative_config=save(has_cache=has_cache, tapped_layers=tapped_layers))
    check_proposals(llm, answer, blocks)

    items = [item for call in inside(llm).drafts for item, _ in call]
    positions = [item.chunk.start + offset for item in items for offset in range(len(item.chunk.token_ids))]
    newest = np.cumsum([len(PROMPT) - 1] + [count + 1 for count in ACCEPTED[:-1]]).tolist()
    assert positions == (list(range(newest[-1] + 1)) if has_cache else newest)
    received = np.concatenate([part.states[part.rows] for item in items for part in item.states])
    expected = torch.cat(list(target_states(target, PROMPT + answer)[tapped_layers or [-1]]), dim=1)
    torch.testing.assert_close(torch.from_numpy(received), expected[positions], atol=1e-4, rtol=1e-4)


def test_it_proposes_the_same_blocks_from_graphs(engine, target, save, answer, blocks, monkeypatch):
    pytest.importorskip("triton")
    from support.capturable_kernels import CapturableKernels
    from support.strict_graphs import StrictRecorder

    monkeypatch.setattr("outrider.cluster.in_process.cpu_kernels", lambda _: CapturableKernels(torch.device("cpu"), 1))
    monkeypatch.setattr("outrider.model.graphs.new_recorder", lambda _: StrictRecorder())
    llm = engine(target, speculative_config=save())
    check_proposals(llm, answer, blocks)
    assert inside(llm).draft.graphs.num_captures == 2 * BLOCK_SIZE  # Each depth has its layers and its sampler.


def test_the_options_are_checked_against_it(engine, target, save):
    config = save()
    with pytest.raises(ConfigError, match=r"choose from .*\bphrasebook\b"):
        engine(target, speculative_config=config | {"method": "phrase"})
    with pytest.raises(ConfigError, match='phrasebook method needs a draft "model"'):
        engine(target, speculative_config={"method": "phrasebook"})
    with pytest.raises(ConfigError, match="num_speculative_tokens=5 is above the block size"):
        engine(target, speculative_config=config | {"method": "phrasebook", "num_speculative_tokens": 5})
    with pytest.raises(ModelError, match=r"method is eagle3.* method phrasebook"):
        engine(target, speculative_config=config | {"method": "eagle3"})
