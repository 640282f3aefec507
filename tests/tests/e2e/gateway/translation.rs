//! What reaches the provider and what comes back, for each pair of dialects.

use agentd_tests::{gateway::*, *};
use serde_json::{Value, json};

use super::{NO_REPAIRS, add_tool};

const IMAGE: &str = "data:image/png;base64,aW1hZ2U=";

/// Instructions, an image, two calls that are answered in the other order, and settings.
pub fn rich_request(api: Api) -> Value {
    let mut request = match api {
        Api::Responses => {
            json!({"instructions": "Be brief.", "max_output_tokens": 77, "reasoning": {"effort": "low"}, "input": [
                {"role": "developer", "content": "Be kind."},
                {"role": "user", "content": [{"type": "input_text", "text": "Look."}, {"type": "input_image", "image_url": IMAGE}]},
                {"type": "function_call", "call_id": "a", "name": "add", "arguments": "{}"},
                {"type": "function_call", "call_id": "b", "name": "add", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "b", "output": "second"},
                {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_text", "text": "first"}]},
            ]})
        }
        Api::Messages => json!({"max_tokens": 77, "output_config": {"effort": "low"},
            "system": [{"type": "text", "text": "Be brief.\n"}, {"type": "text", "text": "Be kind."}], "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Look."},
                {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aW1hZ2U="}}]},
            {"role": "assistant", "content": [
                {"type": "tool_use", "id": "a", "name": "add", "input": {}}, {"type": "tool_use", "id": "b", "name": "add", "input": {}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "b", "content": "second"}, {"type": "tool_result", "tool_use_id": "a", "content": "first"}]},
        ]}),
        _ => json!({"max_tokens": 77, "reasoning_effort": "low", "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "developer", "content": "Be kind."},
            {"role": "user", "content": [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {"url": IMAGE}}]},
            {"role": "assistant", "content": null, "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "add", "arguments": "{}"}},
                {"id": "b", "type": "function", "function": {"name": "add", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "b", "content": "second"},
            {"role": "tool", "tool_call_id": "a", "content": "first"},
        ]}),
    };
    (request["tools"], request["temperature"]) = (add_tool(api), json!(0.5));
    request
}

/// The request that gives a reply's one call the result `done`, as a client that drops reasoning sends it.
fn answer_call(api: Api, reply: &Value) -> Value {
    let user = json!({"role": "user", "content": "hi"});
    let find = |list: &str, kind: &str| reply[list].as_array().unwrap().iter().find(|it| it["type"] == kind).unwrap();
    let mut request = match api {
        Api::Responses => {
            let call = find("output", "function_call");
            json!({"input": [user, call, {"type": "function_call_output", "call_id": call["call_id"], "output": "done"}]})
        }
        Api::Messages => {
            let result =
                json!({"type": "tool_result", "tool_use_id": find("content", "tool_use")["id"], "content": "done"});
            json!({"messages": [user, {"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]})
        }
        _ => {
            let calls = &reply["choices"][0]["message"]["tool_calls"];
            json!({"messages": [user, {"role": "assistant", "tool_calls": calls}, {"role": "tool", "tool_call_id": calls[0]["id"], "content": "done"}]})
        }
    };
    request["tools"] = add_tool(api);
    request
}

#[test]
fn every_dialect_reaches_every_other_whole() {
    for upstream in INBOUND {
        let mock = Mock::replying([Reply::text("Hello.").usage(Some(50)).cached(20)]);
        let world = World::with(&mock, upstream, "");
        let client = world.key(&["k"]);
        for api in INBOUND {
            let reply = client.ask(api, "", rich_request(api)).ok();
            let (sent, usage) = (mock.last_step(), &reply["usage"]);
            assert_eq!((sent.instructions(), sent.texts("tool")), ("Be brief.\n\nBe kind.", vec!["first", "second"]));
            for part in ["aW1hZ2U=", ":77", "\"low\"", "\"temperature\":0.5", "\"note\""] {
                assert_contains(sent.json().to_string(), part);
            }
            let (text, uncached, cached) = match api {
                Api::Responses => (
                    &reply["output"][0]["content"][0]["text"],
                    &usage["input_tokens"],
                    &usage["input_tokens_details"]["cached_tokens"],
                ),
                Api::Messages => {
                    (&reply["content"][0]["text"], &usage["input_tokens"], &usage["cache_read_input_tokens"])
                }
                _ => (
                    &reply["choices"][0]["message"]["content"],
                    &usage["prompt_tokens"],
                    &usage["prompt_tokens_details"]["cached_tokens"],
                ),
            };
            assert_eq!(
                json!([text, uncached, cached]),
                json!(["Hello.", if api == Api::Messages { 30 } else { 50 }, 20])
            );
        }
    }
}

#[test]
fn a_signature_goes_back_with_its_call_even_after_a_restart() {
    for (upstream, state) in
        [(Api::Responses, "sealed-by"), (Api::Messages, "signed-by"), (Api::Chat, "A private thought.")]
    {
        let mock = Mock::start(|request| match request.last().role {
            "tool" => Reply::text("Done."),
            _ => Reply::call("add", json!({"note": "x"})).reasoning("A private thought."),
        });
        let world = World::with(&mock, upstream, "");
        let (client, other) = (world.key(&["k"]), world.key(&["other"]));
        let replies = INBOUND.map(|api| client.ask(api, "hi", json!({"tools": add_tool(api)})).ok());
        world.kill_daemon();
        world.ctl(&["daemon", "start"]).run().ok();
        assert_eq!(world.state_files_holding("private thought"), "");
        for (api, reply) in INBOUND.into_iter().zip(replies) {
            client.ask(api, "", answer_call(api, &reply)).ok();
            assert_contains(mock.last_step().json().to_string(), state);
            other.ask(api, "", answer_call(api, &reply)).ok();
            assert_lacks(mock.last_step().json().to_string(), state);
        }
    }
}

#[test]
fn state_that_the_provider_refuses_is_dropped() {
    let stale = Reply::error(400, "invalid_encrypted_content", "It could not be verified.");
    let mock = Mock::replying([Reply::call("add", "{}").reasoning("Hm."), stale, Reply::text("Done.")]);
    let world = World::new(&mock);
    let client = world.key(&["k"]);
    let reply = client.ask(Api::Chat, "hi", json!({"tools": add_tool(Api::Chat)})).ok();
    assert_eq!(
        client.ask(Api::Chat, "", answer_call(Api::Chat, &reply)).ok()["choices"][0]["message"]["content"],
        "Done."
    );
    assert_lacks(mock.last_step().json().to_string(), "sealed-by");
}

#[test]
fn within_one_dialect_unknown_fields_pass_both_ways() {
    let streams = [
        json!([{"type": "response.novelty", "x": 1}, {"type": "response.completed", "response": {"status": "completed", "novel": 7, "output": []}}]),
        json!([{"novel": 7, "choices": [{"index": 0, "delta": {"content": "Hi"}, "finish_reason": "stop"}]}]),
        json!([{"type": "message_start", "message": {"novel": 7}}, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"}]),
    ];
    for (api, events) in INBOUND.into_iter().zip(streams) {
        let mock = Mock::replying([Reply::events(events.as_array().unwrap().clone())]);
        let world = World::with(&mock, api, NO_REPAIRS);
        let client = world.key(&["k"]);
        let mut more =
            json!({"future": {"prompt": 1}, "tools": [{"type": "web_search_9", "input_examples": [{"file_id": "a"}]}]});
        assert_eq!(client.ask(api, "hi", more.clone()).ok()["novel"], 7);
        more["stream"] = json!(true);
        assert_contains(client.ask(api, "hi", more.clone()).text(), "\"novel\":7");
        let sent = mock.last_step();
        assert_eq!((&sent.json()["future"], &sent.json()["tools"]), (&more["future"], &more["tools"]));

        // What the user keeps at the provider is not the key's.
        let tools = json!({"tools": [{"type": "file_search", "vector_store_ids": ["vs_1"]}]});
        assert_contains(client.ask(api, "hi", tools).fails(400), "`vector_store_ids`");
        assert_contains(client.ask(api, "hi", json!({"prompt": {"id": "pmpt_1"}})).fails(400), "`prompt`");
    }
}

#[test]
fn hints_are_left_out_by_name_and_constraints_refused() {
    let mock = Mock::answering("Hello.");
    let world = World::with(&mock, Api::Gigachat, "quirks = { reasoning_effort = false, structured_output = false }");
    let client = world.key(&["k"]);
    let hints = json!({"tools": [{"type": "web_search"}], "reasoning": {"effort": "high"}, "text": {"verbosity": "low"}, "new\r\nfield": 1});
    let answer = client.ask(Api::Responses, "hi", hints);
    let names = "new%0D%0Afield, reasoning.effort, text.verbosity, tools.web_search";
    assert_eq!((answer.status, answer.header("x-agentd-omitted")), (200, names));
    assert_contains(world.ctl(&["daemon", "logs"]).run().ok(), names);
    assert_eq!(client.ask(Api::Chat, "hi", json!({"n": 1, "logprobs": false})).header("x-agentd-omitted"), "");

    let pdf = json!([{"role": "user", "content": [{"type": "input_file", "file_data": "data:application/pdf;base64,JVBERi0="}]}]);
    let cases = [
        (Api::Chat, json!({"n": 2}), "`n`"),
        (Api::Chat, json!({"stop": "END"}), "`stop`"),
        (Api::Chat, json!({"response_format": {"type": "json_object"}}), "`format`"),
        (Api::Messages, rich_request(Api::Messages), "an image"),
        (Api::Responses, json!({"input": pdf}), "`input[0].content[0]`: a file"),
        (Api::Responses, json!({"tool_choice": {"type": "web_search"}}), "`tool_choice`"),
    ];
    for (api, more, name) in cases {
        assert_contains(client.ask(api, "hi", more).fails(400), name);
    }
    assert_eq!(mock.requests().len(), 2);
}

#[test]
fn other_kinds_of_tool_become_functions_and_back() {
    let patch = json!({"type": "delete_file", "path": "a"});
    let calls = Reply::call("edit", json!({"input": "*** \"raw\"\n"}))
        .and_call("goals__set", json!({"goal": "x"}))
        .and_shell("ls")
        .and_call("apply_patch", &patch)
        .and_call("tool_search", json!({"query": "mail"}));
    let mock = Mock::replying([calls, Reply::text("Done.")]);
    let world = World::with(&mock, Api::Chat, "");
    let client = world.key(&["k"]);
    let tools = json!([
        {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": "start: TEXT"}},
        {"type": "namespace", "name": "goals", "tools": [{"type": "function", "name": "set"}]},
        {"type": "shell", "environment": {"type": "local"}},
        {"type": "apply_patch"},
        {"type": "tool_search", "execution": "client"},
    ]);
    let reply = client.ask(Api::Responses, "hi", json!({"tools": tools, "store": true})).ok();
    let [custom, function, shell, patched, search] = &reply["output"].as_array().unwrap()[..] else {
        panic!("{reply}")
    };
    assert_contains(mock.last_step().tools().to_string(), "start: TEXT");
    assert_eq!(
        json!([
            custom["input"],
            function["namespace"],
            function["name"],
            shell["action"]["commands"],
            patched["operation"],
            search["arguments"]
        ]),
        json!(["*** \"raw\"\n", "goals", "set", ["ls"], patch, {"query": "mail"}])
    );

    let ran = json!([{"stdout": "a\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 2}}]);
    let results = json!([
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "edited"},
        {"type": "function_call_output", "call_id": function["call_id"], "output": "set"},
        {"type": "shell_call_output", "call_id": shell["call_id"], "output": ran},
        {"type": "apply_patch_call_output", "call_id": patched["call_id"], "status": "completed"},
        {"type": "tool_search_output", "call_id": search["call_id"], "tools": [{"type": "function", "name": "send_mail"}]},
    ]);
    client.post("responses", &json!({"tools": tools, "input": results, "previous_response_id": reply["id"]})).ok();
    let sent = mock.last_step();
    assert_eq!(sent.texts("tool")[..4], ["edited", "set", "a\n[exit code 2]", "completed"]);
    assert_eq!(sent.texts("call")[0], json!({"input": "*** \"raw\"\n"}).to_string());
    assert_contains(sent.tools().to_string(), "send_mail");

    let mock = Mock::replying([Reply::call("edit", json!({"input": "raw"}))]);
    world.use_mock(&mock, Api::Messages, "");
    let reply = client.ask(Api::Chat, "hi", json!({"tools": [{"type": "custom", "custom": {"name": "edit"}}]})).ok();
    assert_eq!(reply["choices"][0]["message"]["tool_calls"][0]["custom"], json!({"name": "edit", "input": "raw"}));
}

#[test]
fn a_model_behind_a_filter_gets_plain_instructions_and_its_calls_are_recovered() {
    let mock = Mock::replying([Reply::text("Let me see.").and_call("add", json!({"note": "it's"}))]).like_yandex();
    let world = World::with(&mock, Api::Chat, "quirks = { text_calls = \"fenced\", plain_instructions = true }");
    let rules: String = (0..3000).map(|number| format!("Rule {number}.\n")).collect();
    let input = json!([
        {"role": "developer", "content": format!("<shell>bash</shell>\n{rules}")},
        {"role": "user", "content": rules},
        {"role": "developer", "content": "Late."},
    ]);
    let more = json!({"input": input, "tools": add_tool(Api::Responses), "stream": true});
    let response = world.key(&["k"]).ask(Api::Responses, "", more).wait_for("response.completed");
    let output = &response["response"]["output"];
    assert_eq!(
        json!([output[0]["content"][0]["text"], output[1]["arguments"]]),
        json!(["Let me see.", "{\"note\":\"it's\"}"])
    );
    let sent: String = mock.last_step().messages().iter().map(|message| message.text.as_str()).collect();
    assert!(sent == format!("[shell]bash[/shell]\n{rules}{rules}Late."));
}
