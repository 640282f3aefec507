"""State, compaction and the hosted environment."""

import base64
import io
import zipfile
from typing import Any

import openai
import pytest
from test_dialects import respond, user

MANIFEST = b"---\nname: total\ndescription: Adds up a column.\n---\nRun `sum FILE`.\n"
SCRIPT = b"#!/bin/sh\nawk -F, 'NR > 1 { sum += $2 } END { print sum }' \"$1\"\n"
SKILL = [("total/SKILL.md", MANIFEST), ("total/sum", SCRIPT)]


def zipped() -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as files:
        for name, content in SKILL:
            files.writestr(name, content)
    return archive.getvalue()


def test_a_csv_and_a_skill_become_a_result(client: openai.OpenAI, model: str, streamed: bool) -> None:
    table = client.files.create(file=("sales.csv", b"item,sum\ntea,40\njam,2\n"), purpose="user_data")
    skill = client.skills.create(files=SKILL)
    skills = [{"type": "skill_reference", "skill_id": skill.id}]
    tools = [{"type": "shell", "environment": {"type": "container_auto", "file_ids": [table.id], "skills": skills}}]
    command = "/run/agentd/skills/total/sum sales.csv | tee total.txt"
    response = respond(client, streamed, model=model, input=f"Run {command}", tools=tools)

    call, output, _ = response.output
    assert call.type == "shell_call"
    assert output.type == "shell_call_output"
    assert (call.action.commands, output.output[0].stdout) == ([command], "42\n")
    assert "42" in response.output_text
    assert call.environment
    assert call.environment.type == "container_reference"
    container = call.environment.container_id
    (made,) = (file for file in client.containers.files.list(container) if file.source == "assistant")
    assert made.path == "/mnt/data/total.txt"
    assert client.containers.files.content.retrieve(made.id, container_id=container).read() == b"42\n"


def test_containers_and_their_files(client: openai.OpenAI) -> None:
    source: Any = {"type": "base64", "media_type": "application/zip", "data": base64.b64encode(zipped()).decode()}
    container = client.containers.create(
        name="desk",
        memory_limit="4g",
        expires_after={"anchor": "last_active_at", "minutes": 5},
        skills=[{"type": "inline", "name": "total", "description": "Adds up a column.", "source": source}],
    )
    assert [found.id for found in client.containers.list(name="desk")] == [container.id]
    direct = client.containers.files.create(container.id, file=("a.csv", b"x,y\nz,7\n"))
    uploaded = client.files.create(file=("b.txt", b"b"), purpose="user_data")
    copied = client.containers.files.create(container.id, file_id=uploaded.id)
    assert client.containers.files.retrieve(copied.id, container_id=container.id).bytes == 1

    tools = [{"type": "shell", "environment": {"type": "container_reference", "container_id": container.id}}]
    response = respond(client, False, model="m", input="Run /run/agentd/skills/total/sum a.csv", tools=tools)
    assert response.output_text.startswith("Got 7")
    client.containers.files.delete(direct.id, container_id=container.id)
    assert [file.path for file in client.containers.files.list(container.id)] == ["/mnt/data/b.txt"]
    client.containers.delete(container.id)
    with pytest.raises(openai.NotFoundError):
        client.containers.retrieve(container.id)


def test_files_by_the_page(client: openai.OpenAI) -> None:
    ids = [client.files.create(file=(f"{number}.txt", b"text"), purpose="vision").id for number in range(5)]
    assert [file.id for file in client.files.list(purpose="vision", limit=2, order="asc")] == ids
    assert (client.files.retrieve(ids[0]).filename, client.files.content(ids[0]).read()) == ("0.txt", b"text")
    assert all(client.files.delete(file.id).deleted for file in client.files.list(purpose="vision", limit=2))
    assert not client.files.list(purpose="vision").data


def test_versions_of_a_skill(client: openai.OpenAI) -> None:
    skill = client.skills.create(files=("total.zip", zipped()))
    second = client.skills.versions.create(skill.id, files=[*SKILL, ("total/new.txt", b"new")])
    assert (second.version, client.skills.retrieve(skill.id).default_version) == ("2", "1")
    assert client.skills.update(skill.id, default_version="2").default_version == "2"
    assert "total/new.txt" in zipfile.ZipFile(io.BytesIO(client.skills.content.retrieve(skill.id).read())).namelist()
    first = client.skills.versions.content.retrieve("1", skill_id=skill.id).read()
    assert zipfile.ZipFile(io.BytesIO(first)).read("total/sum") == SCRIPT

    assert client.skills.versions.delete("1", skill_id=skill.id).deleted
    assert list(client.skills.versions.list(skill.id)) == [client.skills.versions.retrieve("2", skill_id=skill.id)]
    assert client.skills.delete(skill.id).deleted
    assert skill.id not in [left.id for left in client.skills.list()]


def test_stored_responses(client: openai.OpenAI, model: str) -> None:
    response = client.responses.create(model=model, input="Hi", metadata={"job": "7"})
    assert client.responses.retrieve(response.id) == response
    assert [item.type for item in client.responses.input_items.list(response.id)] == ["message"]
    client.responses.delete(response.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(response.id)

    tools: Any = [{"type": "shell", "environment": {"type": "container_auto"}}]
    slow = client.responses.create(model=model, input="Run sleep 60", tools=tools, background=True)
    assert (slow.status, client.responses.cancel(slow.id).status) == ("in_progress", "cancelled")


def test_compaction(client: openai.OpenAI, model: str, streamed: bool) -> None:
    turns = [[*user(f"Part {part}"), {"role": "assistant", "content": "word " * 400}] for part in range(20)]
    history: list[Any] = [item for turn in turns for item in turn]
    compacted = client.responses.compact(model=model, input=history)
    shorter: list[Any] = [*(item.to_dict() for item in compacted.output), *user("Hi")]
    before, after = (client.responses.input_tokens.count(input=items).input_tokens for items in (history, shorter))
    assert after < 0.6 * before
    assert respond(client, streamed, model=model, input=shorter, store=False).output_text == "Привет!"

    management = [{"type": "compaction", "compact_threshold": 4000}]
    response = respond(client, streamed, model=model, input=[*history, *user("Hi")], context_management=management)
    assert [item.type for item in response.output] == ["compaction", "message"]
