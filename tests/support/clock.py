"""The times of a simulated machine, so that the policy's choices never depend on the real one's speed."""

from dataclasses import dataclass


@dataclass
class Clock:
    weights_s: float = 0.1  # A pass of the target takes this long until its rows' arithmetic takes longer.
    row_s: float = 0.015
    call_s: float = 0.003
    draft_pass_s: float = 0.005
    draft_row_s: float = 0.0015
    cached_token_s: float = 0.0
    replays_graphs: bool = False  # True if the draft runs its planned passes without an early exit, as on a GPU.
    now: float = 0.0

    def __call__(self):
        return self.now

    def _spend(self, busy_s):
        self.now += self.call_s + busy_s
        return busy_s

    def verify(self, batch):
        computing = self.row_s * sum(len(item.chunk.token_ids) + len(item.siblings) for item in batch.items)
        attending = self.cached_token_s * sum(item.chunk.start for item in batch.items)
        return self._spend(max(self.weights_s, computing) + 0.2 * min(self.weights_s, computing) + attending)

    def propose(self, batch, reply):
        further = [max(0, len(drafted.token_ids) - 1) for drafted in reply.drafts]
        num_rows = sum(len(item.chunk.token_ids) for item in batch.items) + sum(further)
        num_passes = sum(1 + max(further[index] for index in own) for own in batch.indices_by_draft().values())
        num_passes -= reply.num_spared_passes
        return self._spend(num_passes * self.draft_pass_s + num_rows * self.draft_row_s)
