"""What transformers and peft say, in float32: one request alone, with no speculation."""

from functools import cache

import peft
import torch

from . import zoo
from .tuned import RESIZED

# Another processor rounds differently, so a test must not rest on a closer race than this.
_SAFE_MARGIN = 5e-5


@cache
def _model(folder, adapter):
    model = zoo.load(folder)
    if adapter is not None and (adapter / RESIZED).exists():
        model.resize_token_embeddings(int((adapter / RESIZED).read_text()), mean_resizing=False)
    return model if adapter is None else peft.PeftModel.from_pretrained(model, adapter).eval()


@torch.inference_mode()
def logits(folder, token_ids, adapter=None):
    return _model(folder, adapter)(torch.tensor([token_ids])).logits[0]


@torch.inference_mode()
def greedy(folder, prompt, count, adapter=None, adjust=None):
    """`adjust(logits, output)` may change each position's logits in place. End tokens do not stop it."""
    if adjust is None:
        return list(_plain_greedy(folder, tuple(prompt), count, adapter))
    return _greedy(folder, prompt, count, adapter, adjust)


@cache
def _plain_greedy(folder, prompt, count, adapter):
    return _greedy(folder, prompt, count, adapter, lambda *_: None)


def _greedy(folder, prompt, count, adapter, adjust):
    """Each token comes from a pass over the whole text. Releases of transformers name their cache's argument
    differently, and ignore the other name in silence.
    """
    output = []
    for _ in range(count):
        row = _model(folder, adapter)(torch.tensor([[*prompt, *output]]), use_cache=False).logits[0, -1].clone()
        adjust(row, output)
        best = row.topk(2)
        assert best.values[0] - best.values[1] > _SAFE_MARGIN, "a near tie in the reference: choose another prompt"
        output.append(int(best.indices[0]))
    return output
