"""Loads tokenizers, and checks that a draft's agrees with the target's."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ...core.errors import ModelError, first_line

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in VOCABULARY_FILES)


def load_tokenizer(folder: Path, name: str) -> Any:
    if not has_tokenizer(folder):  # transformers would otherwise make an empty tokenizer.
        raise ModelError(f"{name} has no tokenizer files; name a tokenizer with the tokenizer option")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # transformers and tokenizers raise many types, even a plain Exception.
        raise ModelError(f"cannot load the tokenizer of {name}: {first_line(error)}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(
            f"the tokenizer of {name} is a {type(tokenizer).__name__}; one with a tokenizer.json is needed"
        )
    return tokenizer


def token_text(tokenizer: Any, token_id: int) -> str:
    """Returns the token as it reads inside a text. Decoded alone, it might lose its leading space."""
    anchor = tokenizer.encode("a", add_special_tokens=False)
    before = tokenizer.decode(anchor)
    after = tokenizer.decode([*anchor, token_id])
    return str(after.removeprefix(before) if after.startswith(before) else tokenizer.decode([token_id]))


def check_same_tokens(draft: Any, target: Any, draft_name: str) -> None:
    """Raises ModelError if an id stands for different tokens in the two. One may have more tokens than the other."""
    target_tokens = {token_id: token for token, token_id in target.get_vocab().items()}
    differing = [(i, token) for token, i in draft.get_vocab().items() if target_tokens.get(i, token) != token]
    if differing:
        token_id, token = min(differing)
        raise ModelError(
            f"the draft {draft_name} has another tokenizer than the target: {len(differing)} ids differ, "
            f"such as {token_id}, which is {token!r} in the draft and {target_tokens[token_id]!r} in the target"
        )
