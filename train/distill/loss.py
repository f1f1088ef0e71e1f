"""The loss by which a draft learns the target's next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .examples import Example


def distillation_loss(logits: Tensor, examples: Sequence[Example]) -> Tensor:
    """Returns the cross-entropy, summed over the answers' tokens. `logits` is [num_tokens, vocab_size]."""
    top_ids = torch.cat([example.top_ids for example in examples]).to(logits.device)
    labels = torch.cat([example.top_logprobs for example in examples]).to(logits.device).softmax(1)
    is_known = top_ids < logits.shape[1]  # The draft cannot learn a token that only the target or the adapter has.
    logprobs = logits.gather(1, top_ids * is_known) - logits.logsumexp(1, keepdim=True)
    return -(labels * is_known * logprobs).sum()
