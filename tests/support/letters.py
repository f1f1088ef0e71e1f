"""A byte-level tokenizer that fits the tiny models, for tests in which the text must be JSON."""

import string

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from .zoo import VOCAB

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
SPECIAL = ["[TOOL_CALLS]", "<|python_tag|>"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}"
    "{% endfor %}assistant:{{ prefill }}"
)
_MERGES = [('"', ":"), ('"', ","), ("{", '"'), ('"', "}"), ("Ġ", '"'), ("}", "}"), ("Ġ", "Ġ"), ("n", "a"), ("na", "m")]


def save_letters(folder, special=SPECIAL):
    """Writes the tokenizer into a model's or an adapter's folder, and returns the folder."""
    merges = _MERGES + [(first, second) for first in "aeiout" for second in string.ascii_lowercase]
    tokens = ["<unk>", "<s>", "</s>", *map(chr, range(33, 127)), "Ġ", "Ċ"]
    merges = merges[: VOCAB - len(tokens) - len(MARKERS) - len(special)]
    tokens += [first + second for first, second in merges]
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    ends = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE, **ends)
    tokenizer.add_tokens(MARKERS)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder
