"""The step loop: plan, propose, verify, commit."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import replace

from tokenizers import Tokenizer

from ..core.config import STEP_TIMEOUT_S, SchedulerConfig
from ..core.draft_pool import DraftPool
from ..core.errors import EngineError, RequestError
from ..core.messages import SHARED_DRAFT, DraftBatch, StateSharing, Verdict, VerifyBatch, VerifyReply
from ..core.requests import DraftRef, Finish, PastAnswer, Request, Update
from ..core.stats import EngineStats, StepTimes
from .adapter_loader import AdapterLoader
from .background import BackgroundTasks
from .detokenizer import Vocabulary
from .draft_loader import DraftLoader
from .draft_slots import DraftLoad
from .executor import TimedExecutor
from .grammars import Grammars
from .host_time import HostTime
from .outputs import OutputQueue
from .plan import NO_PROPOSAL, Plan, Proposals, ScheduledSequence
from .recovery import Recovery
from .scheduler import Scheduler
from .slots import AdapterLoad
from .speculation.calibration import calibrate_first_draft
from .speculation.combined import CombinedProposer
from .speculation.proposer import NoProposer, Proposer
from .workers import Target

# Requests and updates pass while a step waits for its workers. A pause lets them through even if no step does wait.
_STEPS_BETWEEN_PAUSES = 16

# These are the target's verdicts, and a reference to any states that it shared. A lost target gives neither.
_Verified = tuple[dict[ScheduledSequence, Verdict], object]


class EngineCore:
    """It lives on one event loop. Requests arrive and are cancelled while a step waits for the workers."""

    def __init__(
        self,
        config: SchedulerConfig,
        executor: TimedExecutor,
        tokenizer_json: str | None,
        grammars: Grammars | None = None,
    ) -> None:
        self._config = config
        self._executor = executor
        self.recovery = Recovery(executor, self._on_target_lost, self._on_draft_lost, self._wake)
        self._proposer: Proposer = NoProposer()
        if config.speculation.method != "none":
            self._proposer = CombinedProposer(config, executor.costs, self.recovery)
        vocabulary = Vocabulary(Tokenizer.from_str(tokenizer_json)) if tokenizer_json else None
        self.scheduler = Scheduler(config, self._proposer, vocabulary)
        self._outputs = OutputQueue()
        self._loader = AdapterLoader(self.scheduler, self._outputs)
        self._draft_loader = DraftLoader(self.scheduler.drafts, executor, self.recovery)
        # Without a shared draft, the first own draft sets up the pool. It waits here until no plan is in flight.
        self._first_draft: tuple[str, DraftPool] | None = None
        self._sharing: StateSharing | None = None  # This is set while such a pool is in use.
        self._grammars = grammars or Grammars(tokenizer_json or "")
        self._compiling: dict[int, Request] = {}  # These requests reach the scheduler once their grammar is compiled.
        self._background = BackgroundTasks(self._on_task_done)
        self._step_loop: asyncio.Task[None] | None = None
        self._verifying: dict[Plan, Proposals] = {}  # The target takes these in order.
        self._decode_times = StepTimes()
        self._prefill_times = StepTimes()
        self._host_time = HostTime()
        self._is_paused = False  # While this is True, no step and no load begins.

    async def step(self, plan: Plan) -> None:
        proposals = await self._proposer.propose(plan)  # The draft never sees an adapter.
        verifying = self._verify(plan, proposals)  # Each request's adapter applies here.
        if (drafting := self._proposer.overlap(plan, proposals)) is None:
            verified = await verifying
        else:
            verified, proposals = await asyncio.gather(verifying, drafting)
        self._commit(plan, proposals, verified)

    async def _run_ahead(self) -> bool:
        """Sends each step while the one before it runs, for as long as that pays. Returns False if it ran no step."""
        running = await self._send_ahead()
        has_run = running is not None
        while running is not None:
            plan, verifying = running
            running = await self._send_ahead()
            self._commit(plan, {}, await verifying)
        return has_run

    async def _send_ahead(self) -> tuple[Plan, Awaitable[_Verified]] | None:
        is_draft_changing = self.recovery.has_draft_change or self._first_draft is not None
        if is_draft_changing or not self.scheduler.wants_run_ahead(self._host_time):
            return None
        if (plan := self._plan(is_ahead=True)) is None:
            return None
        verifying = self._verify(plan, {})
        await asyncio.sleep(0)  # This sends the step.
        await self._proposer.propose(plan)  # It has no room to propose anything, but it keeps its books.
        return plan, verifying

    def _commit(self, plan: Plan, proposals: Proposals, verified: _Verified) -> None:
        verdicts, states = verified
        committed = [scheduled for scheduled in verdicts if scheduled.is_live]
        updates = self.scheduler.commit(plan, proposals, verdicts, states)
        self._outputs.put(updates)
        self._proposer.observe(plan, committed)
        self._book_times(plan, sum(len(update.token_ids) for update in updates))

    def _book_times(self, plan: Plan, num_tokens: int) -> None:
        times = self._executor.timer.read(len(plan.scheduled), num_tokens)
        self._executor.timer.restart()
        if plan.only_decodes:
            self._decode_times += times
            self._host_time.add(times.scheduler_s + times.messages_s, len(plan.scheduled), plan.is_ahead)
        else:
            self._prefill_times += times

    def _verify(self, plan: Plan, proposals: Proposals) -> Awaitable[_Verified]:
        """Builds the step's message now, since planning ahead changes the tables that it is made from."""
        live = plan.live()
        proposed = ((scheduled, proposals.get(scheduled, NO_PROPOSAL)) for scheduled in live)
        items = tuple(scheduled.verify_item(own.token_ids, own.siblings) for scheduled, own in proposed)
        call = None
        if items:
            self._verifying[plan] = proposals
            call = self._executor.verify(VerifyBatch(plan.tag, items, self._sharing), plan.is_ahead)
        return self._await_verdicts(plan, live, call)

    async def _await_verdicts(
        self, plan: Plan, live: list[ScheduledSequence], call: Awaitable[VerifyReply] | None
    ) -> _Verified:
        if call is None:
            return {}, None
        try:
            reply = await call
        except EngineError as error:
            if plan.tag.epoch == self.scheduler.epoch:
                self.recovery.lose("target", str(error))
            return {}, None
        finally:
            del self._verifying[plan]
        return (dict(zip(live, reply.verdicts, strict=True)), reply.states) if reply.tag == plan.tag else ({}, None)

    def _plan(self, is_microbatch: bool = False, is_ahead: bool = False) -> Plan | None:
        if self._is_paused or "target" in self.recovery.lost or (is_microbatch and self.recovery.has_draft_change):
            return None
        for load in self._loader.new_loads():
            self._background.start(self._load(load, self._executor.target))
        for draft_load in () if self.recovery.has_draft_change else self.scheduler.start_draft_loads():
            self._background.start(self._load_draft(draft_load))
        return None if self._loader.is_quarantined else self.scheduler.plan(is_microbatch, is_ahead)

    async def _run_microbatches(self) -> None:
        """Keeps two microbatches in flight for as long as that pays, and returns once both have completed."""
        in_flight: set[asyncio.Task[None]] = set()
        try:
            while True:
                while len(in_flight) < 2 and self.scheduler.wants_microbatches() and (plan := self._plan(True)):
                    in_flight.add(asyncio.create_task(self.step(plan)))
                if not in_flight:
                    return
                completed, in_flight = await asyncio.wait(in_flight, return_when=asyncio.FIRST_COMPLETED)
                for task in completed:
                    task.result()
        finally:
            for task in in_flight:
                task.cancel()

    async def _run(self) -> None:
        """Runs steps until nothing can be planned. `_wake` starts it again."""
        try:
            self._executor.timer.restart()
            while True:
                await self._run_microbatches()
                if self._first_draft is not None and not self.recovery.has_draft_change:
                    await self._use_draft_pool(*self._first_draft)
                if self.recovery.has_draft_change:
                    self._reset_draft(self.recovery.apply_draft_change())
                if await self._run_ahead():
                    continue
                if (plan := self._plan()) is None:
                    break
                await self.step(plan)
                if plan.tag.step_id % _STEPS_BETWEEN_PAUSES == 0:
                    await asyncio.sleep(0)
            if not (self._is_paused or self._background.running or "target" in self.recovery.lost):
                self.scheduler.check_idle()
        except Exception as error:
            self._outputs.fail(error)

    def _reset_draft(self, has_draft: bool) -> None:
        self.scheduler.reset_draft(has_draft)
        self._first_draft = None
        self._sharing = None

    def _wake(self) -> None:
        if self._outputs.failure is None and (self._step_loop is None or self._step_loop.done()):
            self._step_loop = asyncio.create_task(self._run())

    def _on_task_done(self, error: BaseException | None) -> None:
        if error is not None:
            self._outputs.fail(error)
        self._wake()

    def _on_target_lost(self, reason: str) -> None:
        if self._verifying:
            plan, *later = self._verifying
            ahead = next((other for other in later if other.is_ahead), None)
            self._outputs.put(self.scheduler.record_crash(plan, self._verifying[plan], reason, ahead))
        self._loader.record_crash(reason)
        self.scheduler.new_epoch()

    async def _load(self, load: AdapterLoad, target: Target) -> None:
        if (reason := await self._loader.run(load, target)) is not None:
            self.recovery.lose("target", reason)

    def _on_draft_lost(self, reason: str, call: DraftBatch | None) -> bool:
        digests = {item.draft_id for item in call.items} - {SHARED_DRAFT} if call else set()
        digests.update(filter(None, [self._draft_loader.loading, self._first_draft[0] if self._first_draft else None]))
        self.scheduler.drafts.slots.record_crash(digests, reason)
        return bool(digests)

    async def _load_draft(self, load: DraftLoad) -> None:
        pool = await self._draft_loader.run(load)
        if pool is not None and self._config.draft_spec is None and self._sharing is None:
            self._first_draft = self._first_draft or (load.draft.digest, pool)

    async def _use_draft_pool(self, digest: str, pool: DraftPool) -> None:
        """Sets the engine up for the first draft's kind. It is timed between steps, since a step would slow it."""
        executor = self._executor
        config = self._config.for_draft_pool(pool)
        assert executor.draft is not None
        timing = calibrate_first_draft(executor.costs, config, executor.draft, digest, pool.state_width, executor.clock)
        try:
            await asyncio.wait_for(timing, STEP_TIMEOUT_S)
        except (EngineError, TimeoutError) as error:
            self.recovery.fail_draft(str(error) or f"the draft did not finish a step within {STEP_TIMEOUT_S:g} s")
            return
        self.scheduler.set_draft_pool(config)
        self._proposer.set_draft_pool(config)
        self._sharing = StateSharing.of(pool.spec)
        self._first_draft = None
        executor.timer.restart()

    async def _compile(self, request: Request) -> None:
        assert request.grammar is not None
        try:
            compiled = await self._grammars.compile(request.grammar)
        except RequestError as error:
            self._end(request.request_id, Finish("error", error=str(error), param=error.param))
        else:
            if current := self._compiling.pop(request.request_id, None):  # Its draft may have changed meanwhile.
                self.scheduler.add(current, compiled)

    def _end(self, request_id: int, finish: Finish) -> None:
        if request := self._compiling.pop(request_id, None):
            self._outputs.put([Update(request_id, index, finish=finish) for index in range(request.n)])
        else:
            self._outputs.put(self.scheduler.end(request_id, finish))

    def submit(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.grammar is None:
                self.scheduler.add(request)
            else:
                self._compiling[request.request_id] = request
                self._background.start(self._compile(request))
        self._wake()

    def abort(self, request_ids: Iterable[int]) -> None:
        for request_id in request_ids:
            self._end(request_id, Finish("abort"))
        self._wake()

    def set_draft(self, request_ids: Iterable[int], draft: DraftRef | None) -> None:
        for request_id in request_ids:
            if request := self._compiling.get(request_id):
                self._compiling[request_id] = replace(request, draft=draft)
            else:
                self.scheduler.set_draft(request_id, draft)
        self._wake()

    def has_begun(self, request_ids: Iterable[int]) -> bool:
        """True if any of these requests has left the queue. An unknown one has ended, so it counts too."""
        return not all(key in self._compiling or self.scheduler.awaits_admission(key) for key in request_ids)

    async def next_updates(self) -> list[Update]:
        """Waits for output, and returns all that has come since the last call."""
        return await self._outputs.take_all()

    async def wait_until_idle(self) -> None:
        """Waits until no step or background task is under way, and raises the error that stopped the engine, if any."""
        while pending := [task for task in (self._step_loop, *self._background.running) if task and not task.done()]:
            await asyncio.wait(pending)
        if self._outputs.failure is not None:
            raise self._outputs.failure

    async def pause(self) -> None:
        """Returns once the workers have no call to answer. Until `resume`, requests only arrive and are aborted."""
        self._is_paused = True
        await self.wait_until_idle()

    def resume(self) -> None:
        self._is_paused = False
        self._wake()

    async def reset_prefix_cache(self, preempts: bool) -> bool:
        """Does what `Scheduler.reset_prefix_cache` does, between two steps."""
        was_paused = self._is_paused
        await self.pause()
        is_reset = self.scheduler.reset_prefix_cache(preempts)
        if not was_paused:
            self.resume()
        return is_reset

    def forget_device_memory(self) -> None:
        """Forgets the blocks, adapters and own drafts that the workers are about to free. It must be paused."""
        self.scheduler.new_epoch()
        self._reset_draft(self.recovery.has_draft)

    def stats(self) -> EngineStats:
        return replace(self.scheduler.stats(), decode_times=self._decode_times, prefill_times=self._prefill_times)

    def reset_memory(self, answers: Iterable[PastAnswer]) -> None:
        """Makes any suffix memory hold these answers alone. Benchmarks use this."""
        self._proposer.reset_memory(answers)
