"""The step loop: plan, propose, verify, commit."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection, Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from ..core.config import STEP_TIMEOUT_S, SchedulerConfig
from ..core.errors import AdapterError, EngineError, RequestError, first_line
from ..core.messages import Verdict, VerifyBatch
from ..core.requests import Finish, PastAnswer, Request, Update
from ..core.stats import EngineStats, StepTimes
from .detokenizer import Vocabulary
from .executor import TimedExecutor
from .grammars import Grammars
from .scheduler import SUSPECT_STRIKES, Scheduler
from .sequence import Plan, ScheduledSequence
from .slots import Load
from .speculation.policy import Policy
from .speculation.proposer import Proposer
from .workers import Draft, Target, WorkerKind

# Requests and updates pass while a step waits for its workers. A pause lets them through even if none does wait.
_STEPS_BETWEEN_PAUSES = 16


class EngineCore:
    """Lives on one event loop. Requests arrive and are cancelled while a step waits for the workers."""

    def __init__(
        self,
        config: SchedulerConfig,
        workers: TimedExecutor,
        tokenizer_json: str | None,
        grammars: Grammars | None = None,
    ) -> None:
        self._workers, self._decode_times = workers, StepTimes()
        self._proposer = Proposer() if config.speculation.method == "none" else Policy(config, workers.costs, workers)
        vocabulary = Vocabulary(Tokenizer.from_str(tokenizer_json)) if tokenizer_json else None
        self.scheduler = Scheduler(config, self._proposer, vocabulary)
        self._grammars = grammars or Grammars(tokenizer_json or "")
        self._compiling: dict[int, Request] = {}
        self._errands: set[asyncio.Task[None]] = set()  # what requests wait for, while the steps go on without them
        self._stepping: asyncio.Task[None] | None = None
        self._updates: list[Update] = []
        self._has_news = asyncio.Event()
        self._failure: BaseException | None = None
        self._lost: dict[WorkerKind, str] = {}  # with the reason
        self._has_lost = asyncio.Event()
        # A target takes each of these in order, so only the first can be what it was lost in.
        self._verifying: list[Plan] = []
        self._loading: list[Load] = []
        self._load_strikes: Counter[str] = Counter()  # by digest, like a sequence's
        self._next_draft: Draft | None = None  # it takes over between steps
        self._is_drafting = True

    async def step(self, plan: Plan) -> None:
        await self._proposer.propose(plan)  # never sees an adapter
        verifying, beside = self._verify(plan), self._proposer.beside(plan)  # each request's adapter applies here
        verdicts = await verifying if beside is None else (await asyncio.gather(verifying, beside))[0]
        self._publish(self.scheduler.commit(plan, verdicts))

    def _plan(self, is_half: bool = False) -> Plan | None:
        if "target" in self._lost or (is_half and self._draft_has_changed()):
            return None
        for load in self.scheduler.start_loads():
            self._loading.append(load)
            self._start_errand(self._load(load, self._workers.target))
        if self._loading and any(self._load_strikes[load.adapter.digest] >= SUSPECT_STRIKES for load in self._loading):
            return None
        return self.scheduler.plan(is_half)

    async def _verify(self, plan: Plan) -> dict[ScheduledSequence, Verdict]:
        if not (entries := plan.live_entries()):
            return {}
        self._verifying.append(plan)
        try:
            reply = await self._workers.verify(VerifyBatch(plan.tag, tuple(entry.verify_item() for entry in entries)))
        except EngineError as error:
            if plan.tag.epoch == self.scheduler.epoch:
                self.lose("target", str(error))
            return {}
        finally:
            self._verifying.remove(plan)
        plan.states = reply.states
        return dict(zip(entries, reply.verdicts, strict=True)) if reply.tag == plan.tag else {}

    async def _timed_step(self, plan: Plan) -> None:
        only_decodes = all(entry.sequence.is_decoding for entry in plan.entries)
        await self.step(plan)
        if only_decodes:
            self._decode_times += self._workers.times(plan)
        self._workers.lap()

    async def _alternate(self) -> None:
        """Keeps two halves in flight for as long as that pays, and returns once both have landed."""
        flights: set[asyncio.Task[None]] = set()
        try:
            while True:
                while len(flights) < 2 and self.scheduler.wants_halves() and (plan := self._plan(True)):
                    flights.add(asyncio.create_task(self._timed_step(plan)))
                if not flights:
                    return
                landed, flights = await asyncio.wait(flights, return_when=asyncio.FIRST_COMPLETED)
                for flight in landed:
                    flight.result()
        finally:
            for flight in flights:
                flight.cancel()

    async def _run(self) -> None:
        try:
            self._workers.lap()
            while True:
                await self._alternate()
                self._settle_draft()
                if (plan := self._plan()) is None:
                    break
                await self._timed_step(plan)
                if plan.tag.step_id % _STEPS_BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)
            if not (self._errands or "target" in self._lost):
                self.scheduler.check_idle()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._has_news.set()

    def _wake(self) -> None:
        if self._failure is None and (self._stepping is None or self._stepping.done()):
            self._stepping = asyncio.create_task(self._run())

    def _start_errand(self, errand: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            self._errands.remove(task)
            if not task.cancelled():
                if error := task.exception():
                    self._fail(error)
                self._wake()

        self._errands.add(task := asyncio.create_task(errand))
        task.add_done_callback(end)

    async def _load(self, load: Load, target: Target) -> None:
        refusal = loss = None
        try:
            await asyncio.wait_for(target.load_adapter(load.slot, load.adapter), STEP_TIMEOUT_S)
        except AdapterError as error:
            refusal = str(error)
        except EngineError as error:
            loss = str(error)
        except TimeoutError:
            loss = f"the target did not load an adapter within {STEP_TIMEOUT_S:g} s"
        if load not in self._loading:  # whatever a lost target said is void
            return
        if loss is not None:
            self.lose("target", loss)
        else:
            self._loading.remove(load)
            del self._load_strikes[load.adapter.digest]
            self._publish(self.scheduler.end_load(load, refusal))

    async def _compile(self, request: Request) -> None:
        assert request.grammar is not None
        try:
            compiled = await self._grammars.compile(request.grammar)
        except RequestError as error:
            self._end(request.request_id, Finish("error", error=str(error), param=error.param))
        else:
            if self._compiling.pop(request.request_id, None):
                self.scheduler.add(request, compiled)

    def _end(self, request_id: int, finish: Finish) -> None:
        if request := self._compiling.pop(request_id, None):
            self._publish([Update(request_id, index, finish=finish) for index in range(request.n)])
        else:
            self._publish(self.scheduler.end(request_id, finish))

    def _publish(self, updates: list[Update]) -> None:
        if updates:
            self._updates += updates
            self._has_news.set()

    def lose(self, part: WorkerKind, reason: str) -> None:
        """Without a target, requests wait. Without a draft, they go on."""
        if part not in self._lost:
            self._lost[part] = reason
            self._has_lost.set()
            if part == "target":
                self._blame(reason)
                self._loading.clear()
                self.scheduler.new_epoch()

    def _blame(self, reason: str) -> None:
        if self._verifying:
            self._publish(self.scheduler.blame(self._verifying[0], reason))
        if self._loading:
            load, strikes = self._loading[0], self._load_strikes
            strikes[load.adapter.digest] += 1
            if strikes[load.adapter.digest] > SUSPECT_STRIKES:
                error = f"the target was lost {strikes.pop(load.adapter.digest)} times while it loaded this adapter"
                self._publish(self.scheduler.end_load(load, f"{error}: {reason}"))

    def replace_target(self, target: Target) -> None:
        self.lose("target", "it was replaced")
        del self._lost["target"]
        self._workers.target = target
        self._wake()

    def replace_draft(self, draft: Draft) -> None:
        self._lost.pop("draft", None)
        self._next_draft = draft
        self._wake()

    def _draft_has_changed(self) -> bool:
        is_lost = self._workers.draft_error is not None or "draft" in self._lost
        return self._next_draft is not None or (is_lost and self._is_drafting)

    def _settle_draft(self) -> None:
        if not self._draft_has_changed():
            return
        if self._next_draft is not None:
            self._workers.draft, self._next_draft = self._next_draft, None
        elif self._workers.draft_error is not None:
            self.lose("draft", self._workers.draft_error)
        self._workers.draft_error, self._is_drafting = None, "draft" not in self._lost
        self.scheduler.set_drafting(self._is_drafting)

    async def losses(self, timeout_s: float, known: Collection[WorkerKind]) -> dict[WorkerKind, str]:
        """Waits up to that long for one that is not known. A worker that never ends a step is lost too."""
        if self._lost.keys() <= {*known}:
            self._has_lost.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_lost.wait(), timeout_s)
        for part, called_at in self._workers.called_at.items():
            if time.monotonic() - called_at > STEP_TIMEOUT_S:
                self.lose(part, f"the {part} did not finish a step within {STEP_TIMEOUT_S:g} s")
        return {part: reason for part, reason in self._lost.items() if part not in known}

    def stats(self) -> EngineStats:
        return replace(self.scheduler.stats(), decode_times=self._decode_times)

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        self._proposer.reset_memory(answers)

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.grammar is None:
                self.scheduler.add(request)
            else:
                self._compiling[request.request_id] = request
                self._start_errand(self._compile(request))
        self._wake()

    def has_begun(self, request_ids: Iterable[int]) -> bool:
        """Whether any of them has. One that is no longer here has ended, and its updates may be on their way."""
        return not all(key in self._compiling or self.scheduler.awaits_admission(key) for key in request_ids)

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._end(request_id, Finish("abort"))
        self._wake()

    async def next_updates(self) -> list[Update]:
        """Waits for news, and returns all since the last call, so messages never pile up behind a slow caller."""
        while not self._updates:
            if self._failure is not None:
                raise EngineError(f"the engine has stopped: {first_line(self._failure)}") from self._failure
            await self._has_news.wait()
            self._has_news.clear()
        updates, self._updates = self._updates, []
        return updates
