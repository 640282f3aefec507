"""Each inbound dialect against each provider."""

import json
from collections.abc import Callable
from typing import Any

import anthropic
import openai
import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
PIXELS = "aW1hZ2U="
IMAGE = f"data:image/png;base64,{PIXELS}"


def user(content: Any) -> list[Any]:
    return [{"role": "user", "content": content}]


def respond(client: openai.OpenAI, streamed: bool, **request: Any) -> Response:
    if not streamed:
        whole: Response = client.responses.create(**request)
        return whole
    with client.responses.stream(**request) as stream:
        events = list(stream)
        response = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == response.output_text
    return response


def chat(client: openai.OpenAI, streamed: bool, **request: Any) -> ChatCompletion:
    if not streamed:
        whole: ChatCompletion = client.chat.completions.create(**request)
        return whole
    with client.chat.completions.stream(stream_options={"include_usage": True}, **request) as stream:
        return stream.get_final_completion()


def message(claude: anthropic.Anthropic, streamed: bool, **request: Any) -> Message:
    if not streamed:
        whole: Message = claude.messages.create(max_tokens=2000, **request)
        return whole
    with claude.messages.stream(max_tokens=2000, **request) as stream:
        return stream.get_final_message()


def text_of(reply: Message) -> str:
    return "".join(block.text for block in reply.content if block.type == "text")


def test_text_and_usage(client: openai.OpenAI, claude: anthropic.Anthropic, model: str, streamed: bool) -> None:
    response = respond(client, streamed, model=model, input="Hi", instructions="Be brief.")
    assert (response.output_text, response.model, response.status) == ("Привет!", model, "completed")
    assert response.usage
    assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (50, 20)

    completion = chat(client, streamed, model=model, messages=user("Hi"))
    choice = completion.choices[0]
    assert (choice.message.content, completion.model, choice.finish_reason) == ("Привет!", model, "stop")
    assert completion.usage
    assert completion.usage.prompt_tokens_details
    assert (completion.usage.prompt_tokens, completion.usage.prompt_tokens_details.cached_tokens) == (50, 20)

    reply = message(claude, streamed, model=model, messages=user("Hi"), system="Be brief.")
    assert (text_of(reply), reply.model, reply.stop_reason) == ("Привет!", model, "end_turn")
    assert (reply.usage.input_tokens, reply.usage.cache_read_input_tokens) == (30, 20)


def test_responses_tools_and_reasoning(client: openai.OpenAI, model: str, streamed: bool) -> None:
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
    first = respond(client, streamed, model=model, input="Weather?", tools=tools)
    reasoning, call = first.output
    assert reasoning.type == "reasoning"
    assert call.type == "function_call"
    assert (reasoning.summary[0].text, json.loads(call.arguments)) == ("I should look.", {"city": "Омск"})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "snow"}
    chained = respond(client, streamed, model=model, input=[result], tools=tools, previous_response_id=first.id)
    history = [*user("Weather?"), *(item.to_dict() for item in first.output), result]
    stateless = respond(client, streamed, model=model, input=history, tools=tools, store=False)
    assert "snow" in chained.output_text
    assert stateless.output_text == chained.output_text


def test_chat_tools_and_reasoning(client: openai.OpenAI, model: str, streamed: bool) -> None:
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    choice = chat(client, streamed, model=model, messages=user("Weather?"), tools=tools).choices[0]
    (call,) = choice.message.tool_calls or []
    assert call.type == "function"
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Омск"})
    assert choice.message.to_dict()["reasoning_content"] == "I should look."

    said = choice.message.to_dict(exclude_none=True)
    history = [*user("Weather?"), said, {"role": "tool", "tool_call_id": call.id, "content": "snow"}]
    assert "snow" in str(chat(client, streamed, model=model, messages=history, tools=tools).choices[0].message.content)


def test_messages_tools_and_reasoning(claude: anthropic.Anthropic, model: str, streamed: bool) -> None:
    settings = {
        "model": model,
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "thinking": {"type": "adaptive"},
    }
    first = message(claude, streamed, messages=user("Weather?"), **settings)
    thinking, call = first.content
    assert thinking.type == "thinking"
    assert call.type == "tool_use"
    assert (thinking.thinking, call.input, first.stop_reason) == ("I should look.", {"city": "Омск"}, "tool_use")

    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "snow"}])
    history = [*user("Weather?"), {"role": "assistant", "content": first.content}, *result]
    assert "snow" in text_of(message(claude, streamed, messages=history, **settings))


def test_images(client: openai.OpenAI, claude: anthropic.Anthropic, model: str) -> None:
    source = {"type": "base64", "media_type": "image/png", "data": PIXELS}
    for_responses = user([{"type": "input_image", "image_url": IMAGE}])
    for_chat = user([{"type": "image_url", "image_url": {"url": IMAGE}}])
    asks: list[Callable[[], str | None]] = [
        lambda: respond(client, False, model=model, input=for_responses).output_text,
        lambda: chat(client, False, model=model, messages=for_chat).choices[0].message.content,
        lambda: text_of(message(claude, False, model=model, messages=user([{"type": "image", "source": source}]))),
    ]
    for ask in asks:
        if model.startswith("to-gigachat"):
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="an image"):
                ask()
        else:
            assert ask() == "An image."


def test_errors(client: openai.OpenAI, claude: anthropic.Anthropic, model: str, streamed: bool) -> None:
    asks: list[Callable[[str], object]] = [
        lambda text: respond(client, streamed, model=model, input=text),
        lambda text: chat(client, streamed, model=model, messages=user(text)),
        lambda text: message(claude, streamed, model=model, messages=user(text)),
    ]
    for ask in asks:
        with pytest.raises((openai.RateLimitError, anthropic.RateLimitError), match="Slow down"):
            ask("Too fast")
        with pytest.raises((openai.APIError, anthropic.APIError), match="broke off"):
            ask("Break")


def test_models_and_counts(client: openai.OpenAI, claude: anthropic.Anthropic) -> None:
    assert [model.id for model in client.models.list()] == [model.id for model in claude.models.list()] == ["to-chat/m"]
    assert client.models.retrieve("to-chat/x").id == claude.models.retrieve("to-chat/x").id == "to-chat/x"
    tokens = client.responses.input_tokens.count(model="m", input="word " * 1000).input_tokens
    assert 1000 <= tokens == claude.messages.count_tokens(model="m", messages=user("word " * 1000)).input_tokens < 1100
