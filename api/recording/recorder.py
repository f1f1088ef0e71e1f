"""Collects a replica's finished answers, and has a thread write them. Serving never waits for that thread."""

import errno
import logging
import math
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence

import msgspec

from ...core.config import EngineConfig
from ...core.errors import ConfigError
from ...core.storage_faults import is_wrong_path, reason
from ..inputs.prompts import Prepared
from ..outputs import RequestOutput
from .archive import Archive, Size, num_newest_within
from .file_format import Answer, Origin, tokenizer_digest
from .writer import Entry, Writer

logger = logging.getLogger(__name__)

WRITE_EVERY_S = 2.0
_PRUNE_ALL_EVERY_S = 600.0
_CLOSE_TIMEOUT_S = 15.0
_TOKENS_PER_ANSWER = 512  # The limit on tokens is this many for each answer of the limit on answers.
_SAMPLES_WAITING = 2  # The answers that wait to be written are at most this many times an adapter's limit.
_MAX_ANSWERS_PER_PROMPT = 8
# A longer prompt keeps its start, which holds the instructions, and its end, which holds the question.
_PROMPT_START = 512
_PROMPT_END = 1536
_MAX_ANSWER_TOKENS = 2048


def _shortened(prompt_ids: tuple[int, ...]) -> tuple[int, ...]:
    return prompt_ids[:_PROMPT_START] + prompt_ids[_PROMPT_START:][-_PROMPT_END:]


class Recorder:
    """Keeps the newest `max_answers` distinct answers of each adapter, and of the base model, at a location.

    One thread calls `add`, and only `add` does not block.
    """

    def __init__(self, location: str, max_answers: int, config: EngineConfig) -> None:
        archive = Archive(location)
        self._location = archive.location
        self._model = config.options.model
        self._tokenizer_digest = tokenizer_digest(config.tokenizer_json)
        self._limit = Size(max_answers, max_answers * _TOKENS_PER_ANSWER)
        self._writer = Writer(archive, self._limit)
        self._recent: OrderedDict[int, set[int]] = OrderedDict()  # A prompt's hash maps to the hashes of its answers.

        self._lock = threading.Lock()  # It guards the next two.
        self._waiting: deque[Entry] = deque()
        self._waiting_size = Size()

        self.num_recorded = 0  # This counts the answers that have reached storage.
        self.num_failures = 0
        self._is_failing = False
        self._failed_digest: str | None = ""  # The write of this adapter's answers was the last to fail.
        self._pruned_at = -math.inf
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="outrider-recorder", daemon=True)

    def check_location(self, joins: bool) -> None:
        """Raises ConfigError if the location is plainly wrong, and only warns of a failure that may pass.

        A replica that `joins` a running server only warns, because it is needed for serving.
        """
        try:
            self._writer.probe()
        except Exception as error:  # botocore's errors share no base class with the file system's.
            is_refused = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS
            if (is_refused or is_wrong_path(error)) and not joins:
                cause = "it is not a folder" if isinstance(error, FileExistsError) else reason(error)
                raise ConfigError(f"cannot record answers in {self._location}: {cause}", "record_answers") from None
            self._note_failure(error)

    def start(self) -> None:
        logger.warning("record_answers is on, so users' prompts and answers are stored in %s", self._location)
        self._thread.start()

    def close(self) -> None:
        """Writes the answers that are waiting. It gives up after a while, so that stalled storage cannot hold it."""
        self._closing.set()
        self._thread.join(_CLOSE_TIMEOUT_S)
        if self._thread.is_alive():
            logger.warning("The last answers were not recorded, because %s did not answer in time", self._location)

    def add(self, prepared: Prepared, output: RequestOutput, adapter_digest: str | None) -> None:
        """Queues the samples of a request that a draft can learn from, under the adapter that wrote them."""
        if not output.finished or output.error is not None:
            return
        lease = prepared.lease
        origin = Origin(
            model=self._model,
            tokenizer_digest=self._tokenizer_digest,
            vocab_size=prepared.tokenizer_info.vocab_size,
            adapter_name=lease.lora_request.lora_name if lease else None,
            adapter_digest=adapter_digest,
        )
        prompt_ids = _shortened(prepared.request.prompt_ids)
        seen = self._recent.setdefault(hash((origin.adapter_digest, prompt_ids)), set())
        if len(self._recent) > self._limit.num_answers:
            self._recent.popitem(last=False)
        for sample in output.outputs:
            answer_ids = tuple(sample.token_ids[:_MAX_ANSWER_TOKENS])
            # A draft never guesses an answer's first token, and a request that only scores its prompt has no other.
            is_useful = sample.finish_reason in ("stop", "length") and len(answer_ids) > 1
            if is_useful and len(seen) < _MAX_ANSWERS_PER_PROMPT and hash(answer_ids) not in seen:
                seen.add(hash(answer_ids))
                answer = Answer(prompt_ids, answer_ids, prepared.request.sampling.temperature)
                self._queue([Entry(origin, msgspec.json.encode(answer), Size(1, len(prompt_ids) + len(answer_ids)))])

    def _queue(self, entries: Sequence[Entry], are_older: bool = False) -> None:
        """Adds entries to those that wait, and drops the oldest beyond the bound."""
        with self._lock:
            if are_older:
                self._waiting.extendleft(reversed(entries))
            else:
                self._waiting.extend(entries)
            for entry in entries:
                self._waiting_size = self._waiting_size.plus(entry.size)
            while len(self._waiting) > 1 and not self._waiting_size.fits(self._limit.times(_SAMPLES_WAITING)):
                self._waiting_size = self._waiting_size.minus(self._waiting.popleft().size)

    def _run(self) -> None:
        while not self._closing.wait(WRITE_EVERY_S):
            self.flush()
        self.flush()

    def flush(self) -> None:
        """Writes the answers that wait, if there are any. After a failure, the rest wait for the next call."""
        if not (queues := self._take_waiting()):
            return
        try:
            # An adapter whose subfolder fails goes last, so that it does not hold up the others.
            for digest in sorted(queues, key=lambda digest: digest == self._failed_digest):
                self._write(digest, queues[digest])
            if time.monotonic() - self._pruned_at >= _PRUNE_ALL_EVERY_S:
                self._pruned_at = time.monotonic()
                self._writer.prune_all()
        except Exception as error:
            self._queue([entry for queue in queues.values() for entry in queue], are_older=True)
            self._note_failure(error)
        else:
            if self._is_failing:
                logger.warning("Answers are recorded in %s again", self._location)
            self._is_failing = False

    def _take_waiting(self) -> dict[str | None, deque[Entry]]:
        """Returns the waiting entries by adapter digest, without those that would be pruned as soon as written."""
        with self._lock:
            waiting = self._waiting
            self._waiting = deque()
            self._waiting_size = Size()
        by_adapter: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in waiting:
            by_adapter[entry.origin.adapter_digest].append(entry)
        return {
            digest: deque(entries, num_newest_within([entry.size for entry in entries], self._limit))
            for digest, entries in by_adapter.items()
        }

    def _write(self, digest: str | None, entries: deque[Entry]) -> None:
        num_entries = len(entries)
        try:
            self._writer.write(entries)
        except Exception:
            self._failed_digest = digest
            raise
        finally:
            self.num_recorded += num_entries - len(entries)

    def _note_failure(self, error: Exception) -> None:
        if not self._is_failing:
            logger.warning("Answers are not recorded until %s can be written: %s", self._location, reason(error))
        self._is_failing = True
        self.num_failures += 1
