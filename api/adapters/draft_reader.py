"""Checks and reads an adapter's draft. Both block, and run on a thread of the calling process."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...core.errors import ConfigError, StorageError
from ...core.files import read_json
from ...core.requests import DraftRef
from ...model.drafts.own import check_draft, read_draft
from ...model.drafts.registry import drafter_of
from ..engine.protocol import Engine
from ..engine.resolve import Resolved
from ..inputs.tokenization import check_same_tokens, has_tokenizer, load_tokenizer
from ..inputs.tokenizer_info import files_digest
from .draft_files import UnfitDraftError, draft_folder
from .registry import DraftSource


class DraftReader:
    """Its methods raise UnfitDraftError for a draft that does not fit the engine, and ModelError for a damaged one."""

    def __init__(self, resolved: Resolved, engine: Engine) -> None:
        self._config = resolved.config
        self._tokenizer = resolved.tokenizer
        self._engine = engine
        self._matching_tokenizers: set[str] = set()  # These are digests of files, which most drafts have in common.

    def check(self, source: DraftSource) -> None:
        """Checks the config and the tokenizer, and fetches no weights."""
        with draft_folder(source, self._config, with_weights=False) as folder:
            self._check_small_files(folder, source.path)

    def read(self, source: DraftSource) -> tuple[DraftRef, int]:
        """Returns a reference to the weights, and their size in bytes."""
        with draft_folder(source, self._config, with_weights=True) as folder:
            self._check_small_files(folder, source.path)
            weights = read_draft(folder, source.path, self._config)
        return DraftRef(weights.digest, self._engine.share(weights)), weights.num_bytes

    def _check_small_files(self, folder: Path, name: str) -> None:
        read_json(folder / "config.json")  # A file that cannot be parsed is damaged, whatever it was meant to say.
        with _as_unfit():
            draft = check_draft(folder, name, self._config)
        if not drafter_of(draft).has_own_tokenizer or not has_tokenizer(folder):
            return
        if (digest := files_digest(folder)) not in self._matching_tokenizers:
            tokenizer = load_tokenizer(folder, name)
            with _as_unfit():
                check_same_tokens(tokenizer, self._tokenizer, name)
            self._matching_tokenizers.add(digest)


@contextmanager
def _as_unfit() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except ConfigError as error:
        raise UnfitDraftError(str(error)) from None
