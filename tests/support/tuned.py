"""Adapters with any of PEFT's options, saved by the real peft as if every trainable weight had moved."""

import json

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

from . import zoo

WEIGHTS = "adapter_model.safetensors"
RESIZED = "resized_to.txt"  # tells the reference what a user of peft has to know
ADDED = ["<a>", "<b>", "<c>", "<end>"]
ADDED_TEMPLATE = "{% for m in messages %}<a> {{ m.content }} {% endfor %}{% if add_generation_prompt %}<b>{% endif %}"


def save_adapter(target, folder, seed=0, vocab_size=None, **options):
    torch.manual_seed(200 + seed)
    model = zoo.load(target)
    if vocab_size:
        first_new = model.config.vocab_size
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
        model.get_output_embeddings().weight.data[first_new:] *= 2  # so that the new tokens often win
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **options}))
    moved = set()
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.data_ptr() not in moved:
            moved.add(parameter.data_ptr())
            parameter.data += 0.12 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if vocab_size:
        (folder / RESIZED).write_text(str(vocab_size))
    return folder


def save_added_tokenizer(target, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(target)
    tokenizer.add_tokens(ADDED[:3])
    tokenizer.add_special_tokens({"eos_token": ADDED[3]})
    tokenizer.chat_template = ADDED_TEMPLATE
    tokenizer.save_pretrained(folder)


def as_new_embeddings(resized, folder, base_size):
    """The same adapter in the older layout: no whole tables, the new rows apart, and their tokens in a list."""
    tensors, rows = load_file(resized / WEIGHTS), {}
    for name, table in (("input_embeddings", "model.embed_tokens"), ("output_embeddings", "lm_head")):
        rows[name] = tensors.pop(f"base_model.model.{table}.base_layer.weight")[base_size:].clone()
    folder.mkdir()
    save_file(tensors, folder / WEIGHTS)
    save_file(rows, folder / "new_embeddings.safetensors")
    (folder / "adapter_config.json").write_bytes((resized / "adapter_config.json").read_bytes())
    (folder / "added_tokens.json").write_text(json.dumps({token: i for i, token in enumerate(ADDED, base_size)}))
    return folder
