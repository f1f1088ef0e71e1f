"""Checks an activated LoRA, whose LoRA applies only from its invocation tokens on.

As in PEFT, the weights that it replaces apply to the whole text.
"""

from dataclasses import replace

from ...core.errors import AdapterError
from .files import AdapterFiles
from .weights import Adapter


def _cause_of_refusal(files: AdapterFiles, adapter: Adapter) -> str | None:
    config = files.config
    vocab_size = adapter.vocab_size or files.spec.vocab_size
    head = files.layout.head
    if config.task_type != "CAUSAL_LM":
        return f"needs task_type='CAUSAL_LM', because PEFT never activates the adapter with {config.task_type!r}"
    if (token_id := max(adapter.invocation_ids)) >= vocab_size:
        return f"holds the token {token_id}, but the vocabulary has only {vocab_size}"
    if config.use_dora or config.target_parameters:
        return f"cannot be combined with {'use_dora' if config.use_dora else 'target_parameters'}, in PEFT either"
    if table := next((table for table in files.tables if table != head and table in adapter.modules), None):
        return f"cannot be combined with a LoRA on {table}, in PEFT either"
    # The kernels apply a bias together with the LoRA, and the head's LoRA is merged into the rows of added tokens.
    if bias := next((name for name in adapter.tensors if name.endswith(".bias")), None):
        return f"is not supported together with a trained or saved bias, such as {bias}"
    if vocab_size > files.spec.vocab_size and head in adapter.modules:
        return f"is not supported together with both added tokens and a LoRA on {head}"
    return None


def checked_activated(files: AdapterFiles, adapter: Adapter) -> Adapter:
    """Returns the adapter with `changes_prefix` set, or refuses one for which PEFT has no result or another."""
    if cause := _cause_of_refusal(files, adapter):
        raise AdapterError(f"the option alora_invocation_tokens {cause}")
    return replace(adapter, changes_prefix=bool(adapter.tensors or adapter.tables.keys() - {files.layout.head}))
