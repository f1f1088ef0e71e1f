"""Adapters that come with a draft, and what a test can see of that draft's use."""

import shutil
from functools import cache

import peft

from .local import drafted_by
from .zoo import VOCAB, load, save_tokenizer

DRAFT_WEIGHTS = "model.safetensors"


@cache
def exact_draft(target, adapter, sharded=False):
    """Returns the target with the adapter merged in, which is a draft whose guesses for that adapter all hold."""
    folder = adapter.with_name(f"{adapter.name}-merged-{sharded}")
    merged = peft.PeftModel.from_pretrained(load(target), adapter).merge_and_unload()
    merged.save_pretrained(folder, max_shard_size="200KB" if sharded else "1GB")
    save_tokenizer(folder, VOCAB)
    return folder


def with_a_poor_shared_draft(zoo):
    """Returns the options of an engine whose shared draft has the target's shape, and guesses no better than chance."""
    return {"enable_lora": True, "speculative_config": drafted_by(zoo.model(seed=7), 3)}


def put(folder, adapter, draft=None):
    """Copies an adapter to `folder`, with `draft` as its `draft/`."""
    shutil.copytree(adapter, folder)
    if draft is not None:
        shutil.copytree(draft, folder / "draft")
    return folder


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.name.endswith("draft_store")]
