"""The real step loop and policy, over scripted workers on a simulated clock."""

import asyncio
import random
import selectors
import weakref

from outrider.core.config import SchedulerConfig
from outrider.core.draft_spec import DraftSpec
from outrider.core.messages import DraftOutput, DraftReply, Sampling, Verdict, VerifyReply
from outrider.core.options import SpeculativeConfig
from outrider.core.requests import AdapterRef, Request, Stopping
from outrider.scheduler.engine_core import EngineCore
from outrider.scheduler.executor import TimedExecutor

from .clock import Clock
from .traits import TRAITS

VOCAB, END, PROMPT, LENGTH = 5000, 0, 60, 80
GPU = {"weights_s": 0.006, "row_s": 0.00003, "call_s": 0.0005, "draft_pass_s": 0.0004, "draft_row_s": 0.000003}
GPU["replays_graphs"] = True


class Script:
    """A request's prompt and answer, with the draft's guess at each position and its confidence in that guess.

    A guess is right with the probability `honesty` times its confidence. The draft reports `modesty` times that.
    """

    def __init__(self, seed, honesty, modesty=1.0):
        rng = random.Random(seed)
        self.prompt = tuple(rng.randrange(1, VOCAB) for _ in range(PROMPT))
        self.answer = (*(rng.randrange(1, VOCAB) for _ in range(LENGTH - 1)), END)
        self.confidences = [rng.choice([0.25, 0.5, 0.9, 0.98]) for _ in self.answer]
        self.guesses = [
            t if rng.random() < p * honesty else VOCAB for t, p in zip(self.answer, self.confidences, strict=True)
        ]
        self.confidences = [confidence * modesty for confidence in self.confidences]


class _Skipping(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    """An event loop that moves its clock to the next timer, instead of waiting for it."""

    def __init__(self):
        super().__init__(_Skipping())

    def time(self):
        return self._selector.now


class Machine:
    """An engine with scripted workers.

    With a `contention`, the draft has its own device, and costs the target that share of the time in which both run.
    """

    def __init__(self, clock=None, drafter="draft_model", contention=None, **speculation):
        self.clock = Clock(**clock or {})
        self.scripts = [Script(-1, 1)]  # The first one serves the calibration, whose seed is 0.
        self.draft_calls = []
        self.loop = _VirtualLoop()
        self._contention = contention or 0
        self._drafting = []  # Each entry is the start and the end of a call to the draft.
        weakref.finalize(self, self.loop.close)
        config = SpeculativeConfig(**speculation)
        limits = (
            DraftSpec(drafter, 512, config.num_speculative_tokens or 8, **TRAITS[drafter])
            if config.has_shared_draft
            else None
        )
        planned = SchedulerConfig(2048, 16, 512, 64, 512, True, 8, config, limits, contention is not None)
        self.engine = EngineCore(planned, workers := TimedExecutor(self, self, self.loop.time), None)
        self.loop.run_until_complete(workers.calibrate(planned))

    async def load_adapter(self, slot, adapter):
        pass

    async def verify(self, batch):
        verdicts = []
        for item in batch.items:
            proposal, emitted = item.chunk.token_ids[len(item.chunk.token_ids) - item.num_proposed :], []
            for token_id in (
                self.scripts[item.metadata.sampling.seed].answer[item.metadata.output_position :]
                if item.metadata
                else ()
            ):
                emitted.append(token_id)
                if (token_id,) != proposal[len(emitted) - 1 : len(emitted)]:
                    break
            verdicts.append(Verdict(tuple(emitted), shared_rows=range(1) if item.shares_states else None))
        started, busy_s = self.loop.time(), self.clock.verify(batch)
        await asyncio.sleep(self.clock.call_s + busy_s)
        shared_s = sum(max(0, min(end, self.loop.time()) - max(start, started)) for start, end in self._drafting[-3:])
        await asyncio.sleep(self._contention * shared_s)
        return VerifyReply(batch.tag, tuple(verdicts), busy_s)

    def _draft(self, item, count):
        script, start = self.scripts[item.metadata.sampling.seed], item.metadata.output_position
        return DraftOutput(
            tuple(script.guesses[start : start + count]), tuple(script.confidences[start : start + count])
        )

    def _draft_pass_by_pass(self, batch):
        drafts = [DraftOutput()] * len(batch.items)
        growing = {index: item for index, item in enumerate(batch.items) if item.metadata}
        for count in range(1, 17):
            margins = {}
            for index, item in growing.items():
                drafts[index] = drafted = self._draft(item, count)
                margins[index] = item.margin(drafted.token_ids, drafted.confidences) if drafted.token_ids else 0
            growing = {index: item for index, item in growing.items() if margins[index] > 0}
            if sum(margins[index] for index in growing) <= batch.min_margin:
                break
        return drafts

    def _draft_from_graphs(self, batch):
        """Guesses the planned number of tokens whatever its confidence, as `model/draft_loop.py` does."""
        counts = [min(item.max_tokens, batch.planned_tokens or item.max_tokens) for item in batch.items]
        return [self._draft(item, n) if n else DraftOutput() for item, n in zip(batch.items, counts, strict=True)]

    async def propose(self, batch):
        self.draft_calls.append(batch.items)
        run = self._draft_from_graphs if self.clock.replays_graphs else self._draft_pass_by_pass
        outputs = {}
        for draft_id, indices in batch.indices_by_draft().items():
            outputs.update(zip(indices, run(batch.for_draft(draft_id, indices)), strict=True))
        drafts = [outputs[index] for index in range(len(batch.items))]
        busy_s = self.clock.propose(batch, DraftReply(batch.tag, tuple(drafts)))
        self._drafting.append((self.loop.time(), self.loop.time() + busy_s))
        await asyncio.sleep(self.clock.call_s + busy_s)
        return DraftReply(batch.tag, tuple(drafts), busy_s)

    def serve(self, count, at_once=1, honesty=1.0, modesty=1.0, repeat=None, adapter=None, predict=None, **settings):
        """Serves that many requests, and returns the simulated seconds. `repeat` is the number of an earlier one."""
        settings.setdefault("adapter_name", adapter or "")

        def arrive():
            number = len(self.scripts)
            self.scripts.append(script := Script(repeat or number, honesty, modesty))
            request = Request(
                *(number, script.prompt, Sampling(seed=number), Stopping(200, end_token_ids=frozenset([END]))),
                adapter=adapter and AdapterRef(adapter, None),
                prediction_ids=predict(script.answer) if predict else (),
                **settings,
            )
            self.engine.submit([request])

        async def run():
            num_sent = num_done = 0
            while num_done < count:
                while num_sent < min(count, num_done + at_once):
                    arrive()
                    num_sent += 1
                num_done += sum(update.finish is not None for update in await self.engine.next_updates())
            await self.engine.wait_until_idle()

        started = self.loop.time()
        self.draft_calls.clear()
        self.loop.run_until_complete(run())
        return self.loop.time() - started

    @property
    def num_drafted_rows(self):
        return sum(len(item.chunk.token_ids) for items in self.draft_calls for item in items)
