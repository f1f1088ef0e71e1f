"""The interface of a drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from ...core.cache_layout import CacheKind, PoolSizes
from ...core.config import AnyDraftConfig, DraftConfig
from ..batch import Batch
from ..kernels.reference import Kernels
from .context import DraftContext


class DraftModel(ABC):
    """A drafter. Its class methods run in the caller's process before Ray starts, and an instance in the draft actor.

    To draft k tokens, the runner calls `forward` and `logits` k times, and samples a token after each. `depth` counts
    those rounds from 0, and stays at `num_stages - 1` once it gets there.

    Drafters on DFlash's backbone extend `BlockDrafter` (block.py), and have a loop of their own. Any other drafter that
    reads states can also guess b tokens in one pass. It declares `tokens_per_pass=b` and has b stages. At depth 0,
    `forward` computes them all and returns them as its state, [num_rows, b * width]. At later depths it returns that
    state again, and `logits` reads its part number `depth`. tests/api/test_new_drafter.py has such a drafter.
    """

    method: ClassVar[str]  # This is its name in speculative_config and in the metrics.
    other_methods: ClassVar[tuple[str, ...]] = ()  # The user may also name it by one of these.
    speculators_model_types: ClassVar[tuple[str, ...]] = ()  # It runs these types of the speculators library's format.
    has_own_tokenizer: ClassVar[bool] = False  # True if its folder has a tokenizer, which must agree with the target's

    vocab_size: int  # It can read the token ids below this.
    num_stages: int  # This many depths differ in their computation. Any later ones repeat the last.

    @classmethod
    @abstractmethod
    def recognizes(cls, hf_config: dict[str, Any], is_named: bool) -> bool:
        """True if this config.json, which is not in the speculators format, belongs to this drafter.

        `is_named` is true if the user asked for this method, which may settle a config that could be another's.
        """

    @classmethod
    @abstractmethod
    def configure(cls, context: DraftContext) -> AnyDraftConfig:
        """Reads the checkpoint's config, checks it against the target, and declares the drafter's traits."""

    @classmethod
    def loads(cls, config: AnyDraftConfig) -> bool:
        """True if `configure` of this drafter returned the config. Drafters that share a method override this."""
        return config.spec.method == cls.method

    @classmethod  # noqa: B027 (without it, the draft actor finds such a fault when it loads the weights)
    def check_weights(cls, config: DraftConfig[Any]) -> None:
        """Raises ModelError if the tensors do not fit the config, so that a bad own draft replaces no good one."""

    @abstractmethod
    def __init__(self, config: DraftConfig[Any], kernels: Kernels) -> None:
        """Loads the weights. `config` is what `configure` returned."""

    @property
    def caches(self) -> Sequence[Tensor]:
        """The KV cache of each layer."""
        return ()

    def caches_of(self, kind: CacheKind) -> Sequence[Tensor]:
        """Returns the caches of one kind. A speculator's all keep every position."""
        return self.caches if kind is CacheKind.FULL else ()

    def allocate_cache(self, sizes: PoolSizes) -> None:  # noqa: B027 (a drafter without a cache has nothing to do)
        """Replaces the caches with empty ones of these sizes."""

    @abstractmethod
    def forward(self, batch: Batch, states: Tensor | None, depth: int) -> Tensor:
        """Returns a state for each row of the batch: [num_rows, any width].

        A drafter that reads hidden states gets one for each row. At depth 0 they are the target's, and at later depths
        they are those that it returned for the token before. Any other drafter gets None.
        """

    @abstractmethod
    def logits(self, hidden: Tensor, depth: int) -> Tensor:
        """Returns [num_rows, the target's vocab_size], since requests and the shared noise use the target's ids."""
