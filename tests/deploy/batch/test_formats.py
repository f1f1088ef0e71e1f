"""A line that was written for another provider is answered if its meaning is plain, and refused by name if not."""

from pathlib import Path

from openai.types.responses import Response

from support.batches import answers, as_text

SETTINGS = {"max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
USER = {"role": "user", "content": "w10 w11"}
CHAT = {**SETTINGS, "seed": 3, "messages": [USER]}
TEXT = {**SETTINGS, "seed": 3, "prompt": "w10 w11"}
AZURE = "https://example.invalid/openai/deployments"


def without(body, name):
    return {key: value for key, value in body.items() if key != name}


def answer(run, lines, *flags):
    Path("in").write_text(as_text([{"custom_id": f"line-{n}", **line} for n, line in enumerate(lines)]))
    assert run("--max-failure-rate", 1, *flags) == 0
    return answers(Path("out").read_text())


def test_a_line_with_a_plain_meaning_gets_the_answer_of_openais_form(run, zoo, target):
    chat_urls = [
        "/chat/completions",
        "v1/chat/completions",
        "/v1/chat/completions/",
        "/openai/v1/chat/completions",
        "https://example.invalid/inference/v1/chat/completions",
        f"{AZURE}/my-deployment/chat/completions?api-version=2024-10-21",
        "",
        None,
    ]
    text_urls = ["/completions", "/v1/completions?x=1", f"{AZURE}/chat-1/completions", None]
    with_system = {**CHAT, "messages": [{"role": "system", "content": "w12"}, USER]}
    begun = {**CHAT, "messages": [USER, {"role": "assistant", "content": "w13"}]}
    continued = {**begun, "continue_final_message": True, "add_generation_prompt": False}
    anthropic = {"anthropic_version": "bedrock-2023-05-31"}
    pairs = [
        *(({"url": url, "body": CHAT}, CHAT) for url in chat_urls),
        *(({"url": url, "body": TEXT}, TEXT) for url in text_urls),
        ({"url": f"{AZURE}/tuned/chat/completions", "body": CHAT}, {**CHAT, "model": "tuned"}),
        ({"method": " post ", "body": CHAT}, CHAT),
        ({"method": None, "body": CHAT}, CHAT),
        ({"body": {**without(CHAT, "seed"), "random_seed": 3, "safe_prompt": False}}, CHAT),
        ({"modelInput": CHAT}, CHAT),
        ({"modelInput": {**without(TEXT, "max_tokens"), "max_gen_len": 6}}, TEXT),
        ({"modelInput": {**CHAT, **anthropic, "system": "w12"}}, with_system),
        ({"modelInput": {**CHAT, **anthropic, "stop_sequences": ["w"]}}, {**CHAT, "stop": ["w"]}),
        ({"params": begun}, continued),
        ({"params": {**CHAT, "service_tier": "auto", "thinking": None}}, CHAT),
        ({"request": {**CHAT, "anthropic_version": "vertex-2023-10-16"}}, CHAT),
        ({"body": {**CHAT, "typical_p": 1.0}}, CHAT),
        *(
            ({"body": {**CHAT, "messages": [USER, {**begun["messages"][1], mark: is_set}]}}, body)
            for mark in ("prefix", "partial")
            for is_set, body in [(True, continued), (False, begun)]
        ),
    ]
    lines = [line for line, _ in pairs]
    for _, body in pairs:
        url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        lines.append({"method": "POST", "url": url, "body": body})
    results = answer(run, lines, "--lora-modules", f"tuned={zoo.adapter(target)}")
    assert [result["error"] for result in results] == [None] * len(lines)
    bodies = [result["response"]["body"] for result in results]
    contents = [(body["model"], body["choices"], body["usage"]["prompt_tokens"]) for body in bodies]
    assert contents[: len(pairs)] == contents[len(pairs) :]


def test_a_line_for_the_responses_route_gets_the_text_of_its_chat(run):
    settings = {"seed": 3, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "w5"}], "max_tokens": 4, **settings}
    asked = {"input": "w5", "max_output_tokens": 4, **settings}
    lines = [{"body": chat}, *({"url": url, "body": asked} for url in ("/v1/responses", "/openai/responses?v=1"))]
    completion, *responses = (result["response"]["body"] for result in answer(run, lines))
    for response in map(Response.model_validate, responses):
        assert response.output_text == completion["choices"][0]["message"]["content"] != ""
        assert response.usage.total_tokens == completion["usage"]["total_tokens"]


def test_an_id_comes_back_as_it_was_written(run):
    ids = [0, 7, "7", 2**70, 1.5]
    lines = [*({"custom_id": name, "body": TEXT} for name in ids), {"custom_id": None, "recordId": "r", "body": TEXT}]
    results = answer(run, lines)
    assert [(result["custom_id"], result["error"]) for result in results] == [(name, None) for name in [*ids, "r"]]


def test_a_line_without_a_plain_meaning_is_refused_by_name(run):
    refused = [
        ("/v1/embeddings", {"url": "/v1/embeddings", "body": {"input": "w5"}}),
        ("background", {"url": "/v1/responses", "body": {"input": "w5", "background": True}}),
        ("previous_response_id", {"url": "/v1/responses", "body": {"input": "w5", "previous_response_id": "r"}}),
        ("web_search", {"url": "/v1/responses", "body": {"input": "w5", "tools": [{"type": "web_search"}]}}),
        ("/v1/agents/completions", {"url": "/v1/agents/completions", "body": CHAT}),
        ("/v1/fim/completions", {"url": "/v1/fim/completions", "body": TEXT}),
        ("http://[", {"url": "http://[", "body": TEXT}),
        ("messages or prompt", {"body": {"input": "w5"}}),
        ("messages or prompt", {"body": {**CHAT, **TEXT}}),
        ("inputText", {"modelInput": {"inputText": "w5"}}),
        ("inferenceConfig", {"modelInput": {**CHAT, "inferenceConfig": {"maxTokens": 2}}}),
        ("thinking", {"params": {**CHAT, "thinking": {"type": "enabled"}}}),
        ("safe_prompt", {"body": {**CHAT, "safe_prompt": True}}),
        ("needs tools", {"body": {**CHAT, "tool_choice": "any"}}),
        ("typical_p", {"body": {**CHAT, "typical_p": 0.5}}),
        ("data_sources", {"url": "/chat/completions", "body": {**CHAT, "data_sources": [{"type": "azure_search"}]}}),
        ("random_seed and seed", {"body": {**CHAT, "random_seed": 4}}),
        ("no body", CHAT),
        ("custom_id", {"custom_id": True, "body": CHAT}),
        ("custom_id", {"custom_id": float("nan"), "body": CHAT}),
    ]
    for (cause, _), result in zip(refused, answer(run, [line for _, line in refused]), strict=True):
        assert result["response"]["status_code"] == 400 and cause in result["error"]["message"]
