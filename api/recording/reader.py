"""Reads the answers that a server's replicas have recorded. The server may go on recording meanwhile."""

import logging
from contextlib import suppress

from ...core.errors import ConfigError, first_line, name_some
from .. import storage
from .archive import BASE_FOLDER, Archive, FileName, folder_of
from .file_format import Answer, AnswerFile, decode_file, tokenizer_digest

logger = logging.getLogger(__name__)

_MAX_LISTINGS = 5
_MAX_DESCRIBED = 8


def read_answers(location: str, adapter_digest: str | None, tokenizer_json: str) -> list[Answer]:
    """Returns the distinct answers of one version of an adapter, or of the base model for None, the oldest first.

    The same files always give the same list. A prompt may occur with several answers. It raises ConfigError if there
    are no answers, or if all of them were recorded with another tokenizer than the model's `tokenizer_json`.
    """
    archive = Archive(location)
    with storage.explaining(f"read {archive.location}", ConfigError):
        files = [file for file in _read_folder(archive, adapter_digest) if file.answers]
        if not files:
            raise ConfigError(_nothing_for(archive, adapter_digest))
    own_digest = tokenizer_digest(tokenizer_json)
    usable = [file for file in files if file.origin.tokenizer_digest == own_digest]
    if others := {repr(file.origin.model) for file in files if file.origin.tokenizer_digest != own_digest}:
        found = f"were recorded with the tokenizer of {name_some(others)}, which differs from this model's"
        if not usable:
            raise ConfigError(f"the answers in {archive.location} {found}")
        logger.warning("Some answers in %s are left out. They %s", archive.location, found)
    if len(models := {repr(file.origin.model) for file in usable}) > 1:
        logger.warning("The answers in %s come from several models: %s", archive.location, name_some(models))
    return list(dict.fromkeys(answer for file in usable for answer in file.answers))


def _read_folder(archive: Archive, adapter_digest: str | None) -> list[AnswerFile]:
    """Reads an adapter's files, the oldest first. It lists them again if one has gone, to find its replacement."""
    files: dict[FileName, AnswerFile | None] = {}
    for _ in range(_MAX_LISTINGS):
        names = [name for name in archive.files(folder_of(adapter_digest)) if not name.is_partial]
        for name in reversed(names):  # The newest files are those that replicas are about to replace.
            if name not in files:
                with suppress(FileNotFoundError):
                    files[name] = _read_file(archive, name)
        if all(name in files for name in names):
            break
    return [file for name in sorted(files) if (file := files[name]) is not None]


def _read_file(archive: Archive, name: FileName) -> AnswerFile | None:
    """Returns a file's content, or None with a warning if it is damaged."""
    path = f"{archive.location}/{name}"
    content = archive.read(name)
    try:
        file = decode_file(content, path)
        if folder_of(file.origin.adapter_digest) != name.folder:
            raise ValueError("it holds another adapter's answers")
    except ConfigError:
        raise
    except (ValueError, RecursionError) as error:
        logger.warning("%s is damaged, and is left out: %s", path, first_line(error))
        return None
    return file


def _nothing_for(archive: Archive, adapter_digest: str | None) -> str:
    """Returns the message for a location that has no answers of this adapter. It says whose answers there are."""
    folders = [folder for folder in archive.folders() if folder != folder_of(adapter_digest)]
    found = [text for folder in folders[:_MAX_DESCRIBED] if (text := _describe(archive, folder))]
    if len(folders) > _MAX_DESCRIBED:
        found.append(f"those of {len(folders) - _MAX_DESCRIBED} more")
    whose = "the base model" if adapter_digest is None else "this adapter"
    message = f"{archive.location} holds no answers of {whose}"
    if not found:
        return f"{message}. Name the location that a server got as --record-answers"
    hint = "" if adapter_digest is None else ". An adapter is known by the content of its files, not by its name"
    return f"{message}. It holds {', '.join(found)}{hint}"


def _describe(archive: Archive, folder: str) -> str | None:
    if not (names := [name for name in archive.files(folder) if not name.is_partial]):
        return None
    whose = "the base model" if folder == BASE_FOLDER else "an adapter"
    with suppress(FileNotFoundError, ValueError, RecursionError):
        if adapter_name := decode_file(archive.read(names[-1]), folder).origin.adapter_name:
            whose = f"the adapter {adapter_name!r}"
    return f"{sum(name.size.num_answers for name in names)} of {whose}"
