"""`LLM` and `AsyncLLM` from the caller's side: prompts, chats, defaults, streams, aborts and closing."""

import asyncio
import json
import subprocess
import sys

import pytest

from outrider import LLM, AsyncLLM, ConfigError, EngineError, LoRARequest, RequestError, SamplingParams
from outrider.api.notices import warn_once
from support import local, reference
from support.local import drafted_by, greedy, inside, last, tokens
from support.zoo import END, edit_json, prompt_ids, words

PROMPT = prompt_ids(6)
HELLO = [{"role": "user", "content": "w10 w11"}]


@pytest.fixture(scope="module")
def llm(target):
    with local.start(LLM, target) as llm:
        yield llm
        local.check_idle(llm)


def test_every_form_of_prompt_gives_the_same_output(llm, target):
    expected = reference.greedy(target, PROMPT, 5)
    for prompt in (words(PROMPT), PROMPT, {"prompt": words(PROMPT)}, {"prompt_token_ids": PROMPT}):
        for given in (prompt, [prompt]):
            [output] = llm.generate(given, greedy(5))
            assert (output.prompt_token_ids, output.finished) == (PROMPT, True)
            assert (output.outputs[0].token_ids, output.outputs[0].text) == (expected, " " + words(expected))
    assert llm.generate([]) == []


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "the prompt is empty"),
        ("\ud800", "not valid Unicode"),
        (None, "the prompt is empty"),
        (3.5, "a prompt is a string or a list of token ids"),
        ([[1.5]], "prompt_token_ids holds 1.5"),
        ({"promt": "w5"}, "did you mean 'prompt'"),
        ({"prompt": "w5", "cache_salt": 3}, "cache_salt must be a string"),
        (prompt_ids(256), "256 tokens.*max_model_len=256"),
    ],
)
def test_a_bad_prompt_is_refused(llm, prompt, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(prompt)


def test_settings_are_checked_again_when_they_are_used(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p=7"):
        llm.generate("w5", params)
    with pytest.raises(RequestError, match="sampling_params has 1 entries for 2 prompts"):
        llm.generate(["w5", "w6"], [SamplingParams()])


def test_the_progress_bar_can_be_turned_off(llm, capsys):
    capsys.readouterr()
    llm.generate(["w5", "w6"], greedy(2), use_tqdm=False)
    assert capsys.readouterr().err == ""
    llm.generate(["w5", "w6"], greedy(2))
    assert "2/2" in capsys.readouterr().err


def test_chat_applies_the_template(llm, target):
    parts = [{"role": "user", "content": [{"type": "text", "text": "w10"}, {"type": "text", "text": "w11"}]}]
    outputs = llm.chat([HELLO, parts], greedy(4))
    assert tokens(outputs) == [reference.greedy(target, [4, 10, 11, 5], 4)] * 2

    def prompt_of(messages=HELLO, **options):
        return llm.chat(messages, greedy(1), **options)[0].prompt_token_ids

    assert prompt_of(add_generation_prompt=False) == [4, 10, 11]
    assert prompt_of(add_generation_prompt=False, continue_final_message=True) == [4, 10, 11]
    with_variables = "w{{ n }} w{{ tools | length }}"
    assert prompt_of(chat_template=with_variables, tools=[{}] * 9, chat_template_kwargs={"n": 8}) == [8, 9]
    with_parts = "{{ messages[0].content[0].text }}"
    assert prompt_of(chat_template=with_parts, chat_template_content_format="openai") == [10, 11]
    with pytest.raises(RequestError, match="only text"):
        prompt_of([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
    with pytest.raises(RequestError, match="unsafe"):
        prompt_of(chat_template="{{ messages.__class__.__mro__ }}")


def test_tools_that_the_template_leaves_out_get_one_warning(llm, caplog):
    warn_once.cache_clear()
    llm.chat(HELLO, greedy(1), tools=[{}], chat_template="w{{ tools | length + 4 }}")
    llm.chat(HELLO, greedy(1), chat_template="w5")
    assert "no place for tools" not in caplog.text
    llm.chat([HELLO, HELLO], greedy(1), tools=[{}], chat_template="w5")
    assert caplog.text.count("no place for tools") == 1


def test_the_chat_template_can_be_replaced(engine, zoo, target, tmp_path):
    bare = zoo.copy(target)
    (bare / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        engine(bare).chat(HELLO)
    (tmp_path / "own.jinja").write_text("w9 {{ messages[0].content }}", encoding="utf-8-sig")
    assert engine(bare, chat_template=tmp_path / "own.jinja").chat(HELLO)[0].prompt_token_ids == [9, 10, 11]
    with pytest.raises(ConfigError, match="neither a file nor a Jinja template"):
        engine(bare, chat_template="absent.jinja")
    with pytest.raises(ConfigError, match="not valid Jinja"):
        engine(bare, chat_template="{% if %}")


def test_generation_config_supplies_defaults_and_can_be_overridden(engine, zoo, target, tmp_path):
    model = zoo.copy(target)
    text = reference.greedy(target, PROMPT, 8)
    edit_json(model / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=8, eos_token_id=[END, text[5]])
    llm = engine(model)
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=8)
    assert tokens(llm.generate([PROMPT])) == [text[:6]]

    neutral = engine(model, generation_config="vllm")
    assert neutral.get_default_sampling_params() == SamplingParams()
    assert tokens(neutral.generate([PROMPT], SamplingParams(temperature=0))) == [text[:6]]

    (tmp_path / "generation_config.json").write_text(json.dumps({"do_sample": False, "max_new_tokens": 3}))
    assert tokens(engine(model, generation_config=tmp_path).generate([PROMPT])) == [text[:3]]
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_p": 2}))
    with pytest.raises(ConfigError, match=r"generation_config\.json.*top_p=2"):
        engine(model, generation_config=tmp_path)


def test_a_stream_grows_to_the_whole_output_and_never_shows_a_stop_string(engine, target):
    llm = engine(target, AsyncLLM)
    text = reference.greedy(target, PROMPT, 12)
    snapshots = []

    async def main():
        loop = asyncio.get_running_loop()
        seen = asyncio.Semaphore(1)

        async def wait_for_the_reader(_):
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(seen.acquire(), loop))

        inside(llm).before_verify = wait_for_the_reader
        async for output in llm.generate(PROMPT, greedy(20, stop=words(text[9:12])), "mine"):
            snapshots.append(output)
            seen.release()

    asyncio.run(main())
    assert tokens(snapshots) == [text[:length] for length in range(1, 13)]
    assert [output.finished for output in snapshots] == [False] * 11 + [True]
    final = snapshots[-1].outputs[0].text
    assert final == f" {words(text[:9])} " and snapshots[-1].request_id == "mine"
    assert all(final.startswith(output.outputs[0].text) for output in snapshots)


@pytest.mark.parametrize("how", ["abort", "close the stream", "cancel the task"])
def test_a_cancelled_request_frees_what_it_held_and_others_go_on(engine, zoo, target, how):
    model = zoo.model(max_position_embeddings=8192)
    llm = engine(model, AsyncLLM, max_num_seqs=3, enable_lora=True, speculative_config=drafted_by(zoo.small_draft(), 2))
    lora = LoRARequest("a", 1, zoo.adapter(target))

    async def main():
        stream = llm.generate(PROMPT, greedy(8000, n=4), "first", lora_request=lora)
        await anext(stream)
        other = asyncio.create_task(last(llm.generate(PROMPT, greedy(12))))  # It has to wait for the first request.
        if how == "abort":
            await llm.abort("first")
            assert [sample.finish_reason for sample in (await last(stream)).outputs] == ["abort"] * 4
        elif how == "close the stream":
            await stream.aclose()
        else:
            reader = asyncio.create_task(last(stream))
            await asyncio.sleep(0)
            reader.cancel()
        return await other, await llm.stats()

    other, stats = asyncio.run(main())
    assert tokens([other]) == [reference.greedy(model, PROMPT, 12)]
    assert stats.num_generation_tokens < 8000 and stats.num_running == stats.num_waiting == 0


def test_an_abort_is_not_lost_while_the_prompt_is_being_tokenized(engine, zoo):
    llm = engine(zoo.model(max_position_embeddings=8192), AsyncLLM, max_num_seqs=1)

    async def main():
        reader = asyncio.create_task(last(llm.generate(words(PROMPT), greedy(8000), "early")))
        await asyncio.sleep(0)
        await llm.abort("early")
        return await reader

    assert asyncio.run(main()).outputs[0].finish_reason == "abort"


def test_a_request_for_too_many_logprobs_is_refused(llm):
    with pytest.raises(RequestError, match="logprobs=-1 at 20000 positions"):
        llm.generate([PROMPT], greedy(200, n=100, logprobs=-1))


def test_closing_ends_open_requests_and_later_calls(zoo):
    llm = local.start(AsyncLLM, zoo.model(max_position_embeddings=8192), max_num_seqs=1)

    async def main():
        async with llm:
            stream = llm.generate(PROMPT, greedy(8000))
            await anext(stream)
        for pending in (stream, llm.generate(PROMPT)):
            with pytest.raises(EngineError, match="closed"):
                await last(pending)

    asyncio.run(main())
    llm.close()


def test_a_failed_step_keeps_finished_outputs_and_stops_the_engine(target):
    async def fail_later(batch):
        if batch.tag.step_id == 3:
            raise MemoryError("out of memory")

    with local.start(LLM, target) as llm:
        inside(llm).before_verify = fail_later
        done, cut_off = llm.generate([PROMPT] * 2, [greedy(2), greedy(8)])
        assert tokens([done]) == [reference.greedy(target, PROMPT, 2)]
        assert cut_off.error == "the engine has stopped: out of memory" and len(cut_off.outputs[0].token_ids) == 3
        with pytest.raises(EngineError, match="out of memory"):
            llm.generate([PROMPT])


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("outrider", "torch ray"),
        ("outrider.actors.scheduler", "torch"),
        pytest.param("outrider.cluster.in_process", "ray transformers", marks=pytest.mark.slow),  # It loads torch.
    ],
)
def test_a_layer_imports_no_more_than_it_needs(module, absent, tmp_path):
    code = f"import sys, {module}; print(*set({absent.split()}) & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "\n"
