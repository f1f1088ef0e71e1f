"""The loss by which a draft learns the target's next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .examples import Example

# The labels are the target's probabilities at this temperature, between greedy decoding and plain sampling.
_LABEL_TEMPERATURE = 0.5
# The rest of the loss is the cross-entropy. Without it, the draft learns little where it is far off.
_ACCEPTANCE_SHARE = 0.8
_LEAST_ACCEPTANCE = 1e-9


def distillation_loss(logits: Tensor, examples: Sequence[Example]) -> Tensor:
    """Returns the loss, summed over the answers' tokens. `logits` is [num_tokens, vocab_size].

    Its main part is the negative logarithm of the probability that the two distributions have in common, which bounds
    the acceptance rate (the LK loss, arXiv 2602.23881). For a recorded token, both parts are its cross-entropy.
    """
    top_ids = torch.cat([example.top_ids for example in examples]).to(logits.device)
    top_logprobs = torch.cat([example.top_logprobs for example in examples]).to(logits.device)
    is_known = top_ids < logits.shape[1]  # The draft cannot learn a token that only the target or the adapter has.
    labels = (top_logprobs / _LABEL_TEMPERATURE).softmax(1) * is_known
    logprobs = logits.gather(1, top_ids * is_known) - logits.logsumexp(1, keepdim=True)
    cross_entropy = -(labels * logprobs).sum(1)
    acceptance = torch.minimum(labels, logprobs.exp()).sum(1).clamp(min=_LEAST_ACCEPTANCE)
    losses = torch.lerp(cross_entropy, -acceptance.log(), _ACCEPTANCE_SHARE)
    return losses[is_known.any(1)].sum()
