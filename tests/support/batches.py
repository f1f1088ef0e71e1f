"""Writes the input of `outrider run-batch`, and reads its output."""

import json

from .zoo import prompt_ids


def completion(number, max_tokens=6, **body):
    """Returns an input line that asks for a greedy completion. `number` picks its id and its prompt."""
    settings = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": max_tokens}
    body = {"prompt": prompt_ids(5, number), **settings, **body}
    return {"custom_id": f"line-{number}", "method": "POST", "url": "/v1/completions", "body": body}


def as_text(lines):
    """Returns JSON Lines. A string is written as it is, so that a test can include a broken line."""
    return "".join(f"{line if isinstance(line, str) else json.dumps(line, ensure_ascii=False)}\n" for line in lines)


def answers(text):
    return [json.loads(line) for line in text.splitlines()]


def token_ids(text):
    """Returns each output line's generated tokens, by its custom_id."""
    return {a["custom_id"]: a["response"]["body"]["choices"][0]["token_ids"] for a in answers(text)}
