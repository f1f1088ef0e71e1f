"""The training loop. A step's randomness comes from its number, so a resumed run ends with the same weights."""

import time
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm.auto import tqdm

from ..core.train_options import TrainOptions
from .checkpoints import restore_checkpoint, save_checkpoint
from .corpus import Corpus
from .network import Network

_BATCH_SIZE = 128
_WARM_UP_STEPS = 20
# The softmax covers the common tokens, the batch's and this many random ones. The whole vocabulary would cost a
# hundred times as much.
_RANDOM_CANDIDATES = 256
_STAGE_DECAY = 0.7  # Later stages weigh less, since they matter only when the earlier ones are accepted.
# The labels mix the chosen token with the target's distribution at a raised temperature, which carries more signal.
_SOFT_LABEL_SHARE = 0.7
_SOFT_LABEL_TEMPERATURE = 2.0
_FREE_ROW_LR_SCALE = 10  # A token's own rows get a gradient only when it occurs, so they learn at a higher rate.


def _loss(network: Network, corpus: Corpus, positions: Tensor) -> Tensor:
    """Returns the cross-entropy, summed over the stages, of proposals made at these positions."""
    spec = network.spec
    device = network.gain.device
    windows = corpus.windows(positions, spec.num_stages + 1)
    tokens = corpus.token_ids[windows].to(device)
    states = corpus.states[windows].to(device, torch.float32)
    others = torch.randint(spec.vocab_size, (_RANDOM_CANDIDATES,)).to(device)
    candidates = torch.cat([network.common, tokens.flatten(), others]).unique()
    chosen = F.one_hot(torch.searchsorted(candidates, tokens[:, 1:].contiguous()), len(candidates))
    target_logits = network.target_logits(states[:, 1:], candidates)
    labels = torch.lerp(chosen.float(), (target_logits / _SOFT_LABEL_TEMPERATURE).softmax(2), _SOFT_LABEL_SHARE)
    logits = torch.stack(list(network.stage_logits(states[:, 0], tokens[:, :-1], candidates)), dim=1)
    stages = torch.arange(spec.num_stages)
    weights = (_STAGE_DECAY**stages * (corpus.num_left[positions, None] > stages)).to(device)
    return -((labels * logits.log_softmax(2)).sum(2) * weights).sum(1).mean()


def _optimizer(network: Network, learning_rate: float) -> torch.optim.Optimizer:
    linears = (network.first, network.later, network.into, network.out_of)
    groups = [
        {"params": [linear.weight for linear in linears], "lr_scale": 1},
        {"params": [network.free_inputs, network.free_outputs], "lr_scale": _FREE_ROW_LR_SCALE},
        {"params": [network.gain, network.shift], "lr_scale": 1, "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, learning_rate, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def fit(network: Network, corpus: Corpus, options: TrainOptions, seed: int, checkpoint: Path) -> None:
    """Trains the network in place. It resumes from `checkpoint` if that exists, and saves its progress there."""
    optimizer = _optimizer(network, options.learning_rate)
    parameters = dict(network.named_parameters())
    first_step = restore_checkpoint(checkpoint, parameters, optimizer)
    starts = corpus.num_left.nonzero()[:, 0]
    steps_per_epoch = -(-len(starts) // _BATCH_SIZE)
    num_steps = options.epochs * steps_per_epoch
    saved_at = time.monotonic()

    @lru_cache(1)
    def batches(epoch: int) -> tuple[Tensor, ...]:
        order = torch.randperm(len(starts), generator=torch.Generator().manual_seed(seed - epoch))
        return tuple(starts[order].split(_BATCH_SIZE))

    with tqdm(range(first_step, num_steps), "Training", num_steps, initial=first_step, unit="step") as bar:
        for step in bar:
            torch.manual_seed(seed + 1 + step)
            schedule = min((step + 1) / _WARM_UP_STEPS, 1 - step / num_steps)  # It rises and then falls, linearly.
            for group in optimizer.param_groups:
                group["lr"] = options.learning_rate * group["lr_scale"] * schedule
            loss = _loss(network, corpus, batches(step // steps_per_epoch)[step % steps_per_epoch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            bar.set_postfix_str(f"loss {loss.item():.2f}", refresh=False)
            if step + 1 == num_steps or time.monotonic() - saved_at >= options.checkpoint_interval_s:
                save_checkpoint(checkpoint, parameters, optimizer, step + 1)
                saved_at = time.monotonic()
