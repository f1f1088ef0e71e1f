"""A tiny model that writes whatever a request chooses, for tests that need tool calls or reasoning."""

import safetensors.torch
import transformers
from tokenizers import Tokenizer, decoders, models


def _vocabulary(tokens):
    return {token: index for index, token in enumerate(dict.fromkeys(["<unk>", "<s>", "</s>", *tokens]))}


def save_scripted(zoo, tokens, special=()):
    """Returns a model whose logits are all zero, so that a request's biases alone decide which tokens it writes."""
    folder = zoo.copy(zoo.model(tie_word_embeddings=False))
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"] * 0
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    backend = Tokenizer(models.WordLevel(_vocabulary(tokens), "<unk>"))
    backend.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template="{{ tools }}{{ messages }}", bos_token="<s>", eos_token="</s>"
    )
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def writing(tokens, answer):
    """Returns the request fields that make the model saved with `tokens` write `answer`, in which none comes twice.

    Each token has a slightly lower bias than the one before, which the presence penalty removes once it is written.
    """
    ids = _vocabulary(tokens)
    biases = {str(ids[token]): 50 - place / 20 for place, token in enumerate([*answer, "</s>"])}
    return {"logit_bias": biases, "presence_penalty": 2, "temperature": 0}
