//! The ways in which providers stream, fail and differ.

use std::time::Duration;

use agentd_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

fn chunk(delta: Value, finish: Option<&str>) -> Value {
    json!({"choices": [{"delta": delta, "finish_reason": finish}]})
}

fn append(letter: &str) -> String {
    json!({"command": format!("echo {letter} >> runs")}).to_string()
}

#[test]
fn a_silent_stream_is_retried_visibly_and_comments_are_not_progress() {
    let mock = Mock::replying([Reply::raw(": ping\n\n").paused_by(&Gate::default()), Reply::text("Second try.")]);
    let world = World::with(&mock, Api::Chat, "idle_timeout_secs = 1");
    let sent = world.ctl(&["send", "hi"]).run();
    assert_eq!(sent.stdout, "Second try.\n");
    assert_contains(sent.exits(0), "idle_timeout_secs); trying again");
}

#[test]
fn a_broken_stream_is_never_a_success_and_its_retry_repeats_nothing() {
    for api in Api::ALL {
        let broken = Reply::text("Discarded.").and_shell("touch ran").broken_off();
        let mock = Mock::replying([broken, Reply::raw(""), Reply::text("Whole.")]);
        let world = World::with(&mock, api, "");
        assert_eq!(world.send("c", "hi"), "Whole.\n");
        assert_lacks(world.ctl(&["show", "c", "--json"]).run().ok(), "Discarded");
        assert_eq!((world.entries("c", "retry").len(), world.path("work/ran").exists()), (2, false));
    }
}

#[test]
fn retries_are_bounded_and_a_dead_provider_is_named() {
    let mock = Mock::replying([Reply::error(500, "server_error", "Oops").header("retry-after-ms", "1")]);
    let world = World::new(&mock);
    assert_contains(world.ctl(&["send", "hi"]).run().exits(1), "HTTP 500 Internal Server Error: Oops");
    assert_eq!(mock.requests().len(), 5);

    // Bound but not listening, so that nothing else can have the port.
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
    rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let address = std::net::SocketAddr::try_from(rustix::net::getsockname(&socket).unwrap()).unwrap();
    world.configure(&format!("[providers.down]\napi = \"chat\"\nbase_url = \"http://{address}/v1\"\nmax_retries = 1"));
    assert_contains(
        world.ctl(&["send", "-m", "down/m", "hi"]).run().exits(1),
        format!("cannot reach http://{address}/v1: Connection refused"),
    );
}

#[test]
fn retry_after_is_waited_out_visibly_and_can_be_cancelled() {
    let limited = |seconds| Reply::error(429, "rate_limit_exceeded", "Slow down").header("retry-after", seconds);
    let mock = Mock::replying([limited("2"), Reply::text("ok"), limited("100"), limited("259200")]);
    let world = World::new(&mock);
    assert_contains(world.ctl(&["send", "hi"]).run().exits(0), "Slow down; trying again in 2.0 s");
    assert!(mock.steps()[1].at - mock.steps()[0].at >= Duration::from_secs(2));

    let mut send = world.ctl(&["send", "hi"]).start();
    send.wait_for("trying again in 100.0 s");
    send.signal(Signal::INT);
    send.finish().exits(130);

    assert_contains(world.ctl(&["send", "hi"]).run().exits(4), "Slow down (try again after ");
    assert_eq!(mock.steps().len(), 4);
}

#[test]
fn an_error_inside_a_stream_means_the_same_as_before_it() {
    let error = json!({"code": "insufficient_quota", "message": "No credit"});
    let cases = [
        (Api::Responses, Reply::events([json!({"type": "response.failed", "response": {"error": error}})])),
        (
            Api::Responses,
            Reply::events([json!({"type": "error", "code": "insufficient_quota", "message": "No credit"})]),
        ),
        (Api::Chat, Reply::events([chunk(json!({"content": "So"}), None), json!({"error": error})])),
        (Api::Chat, Reply::json(200, &json!({"error": error}))),
    ];
    let world = World::empty();
    for (api, reply) in cases {
        let mock = Mock::replying([reply]);
        world.use_mock(&mock, api, "");
        assert_contains(world.ctl(&["send", "hi"]).run().exits(4), "No credit");
        assert_eq!(mock.requests().len(), 1);
    }
}

#[test]
fn a_filters_error_in_a_relayed_stream_reaches_the_caller() {
    let error = json!({"error": {"code": "invalid_prompt", "message": "Flagged"}});
    let mock = Mock::replying([Reply::events([chunk(json!({"content": "So"}), None), error])]);
    let world = World::with(&mock, Api::Chat, "");
    let client = world.key(&["k"]);
    assert_contains(client.ask(Api::Chat, "hi", json!({})).fails(400), "Flagged");
    assert_contains(client.ask(Api::Chat, "hi", json!({"stream": true})).text(), "Flagged");
}

#[test]
fn a_failure_is_named_and_retried_only_if_that_can_help() {
    let cases = [
        (Api::Chat, json!({"error": {"grpcCode": 3, "httpCode": 400, "message": "Bad field"}}), "Bad field", 1),
        (Api::Responses, json!({"type": "response.failed", "response": {"error": null}}), "gave no reason", 2),
    ];
    let world = World::empty();
    for (api, event, problem, requests) in cases {
        let mock = Mock::replying([Reply::events([event])]);
        world.use_mock(&mock, api, "max_retries = 1");
        assert_contains(world.ctl(&["send", "hi"]).run().exits(1), problem);
        assert_eq!(mock.requests().len(), requests);
    }
    let website = Mock::answering("unused").with_front(|_| Some(Reply::bytes(200, "<p>Welcome</p>")));
    world.use_mock(&website, Api::Chat, "");
    assert_contains(world.ctl(&["models", "mock"]).run().exits(1), "not JSON, so check base_url and api: <p>Welcome");
}

#[test]
fn the_tokens_of_a_stream_that_breaks_off_are_booked() {
    let mock = Mock::replying([Reply::text("Half").usage(Some(700)).broken_off(), Reply::text("ok")]);
    let world = World::with(&mock, Api::Messages, "");
    world.send("c", "hi");
    let retries = &world.ctl(&["usage", "--json"]).run().json()[1];
    assert_eq!((&retries["kind"], &retries["input_tokens"]), (&json!("retry"), &json!(700)));
}

#[test]
fn any_split_of_a_stream_gives_the_same_text() {
    let text = "日本語 и 🦀";
    let unusual = format!(
        "data:{}\r\n\r\n: ping\r\n\r\ndata:{}\r\n\r\n",
        chunk(json!({"content": text}), None),
        chunk(json!({}), Some("stop"))
    );
    let world = World::empty();
    for (api, reply) in
        [(Api::Responses, Reply::text(text)), (Api::Chat, Reply::text(text)), (Api::Chat, Reply::raw(unusual))]
    {
        let mock = Mock::start(move |request| reply.clone().in_chunks_of(1 + request.step * 3));
        world.use_mock(&mock, api, "");
        (0..3).for_each(|_| assert_eq!(world.ctl(&["send", "hi"]).run().ok(), format!("{text}\n")));
    }
}

#[test]
fn calls_stay_apart_and_run_once_however_the_server_numbers_them() {
    let call = |index: Option<u8>, id: Option<&str>, arguments: Value| json!({"index": index, "id": id, "function": {"name": "shell", "arguments": arguments}});
    let calls = |calls: Value, finish| chunk(json!({"tool_calls": calls}), finish);
    let (a, b) = (json!(append("a")), json!(append("b")));
    let finish = |reason| chunk(json!({}), Some(reason));
    let fragment =
        |index: u8, text: &str| calls(json!([{"index": index, "id": "", "function": {"arguments": text}}]), None);
    let both = json!([call(Some(0), Some("x"), a.clone()), call(Some(1), Some("y"), b.clone())]);
    let streams = [
        vec![
            calls(json!([call(Some(0), Some("x"), a.clone())]), None),
            calls(json!([call(Some(0), Some("y"), b.clone())]), None),
            finish("tool_calls"),
        ],
        vec![calls(json!([call(None, None, a.clone()), call(None, None, b.clone())]), None), finish("stop")],
        vec![calls(
            json!([
                call(Some(0), Some("same"), a.clone()),
                call(Some(1), Some("same"), json!({"command": "echo b >> runs"}))
            ]),
            Some("stop"),
        )],
        vec![calls(both.clone(), None), calls(json!([call(Some(1), None, json!(""))]), Some("tool_calls"))],
        vec![calls(both.clone(), Some("tool_calls")), calls(both, Some("tool_calls"))],
        vec![
            calls(json!([call(Some(0), Some("x"), json!("")), call(Some(1), Some("y"), Value::Null)]), None),
            fragment(1, &append("b")[..5]),
            fragment(0, &append("a")),
            fragment(1, &append("b")[5..]),
            finish("tool_calls"),
            finish("tool_calls"),
        ],
    ];
    let world = World::empty();
    for (number, stream) in streams.into_iter().enumerate() {
        let mock = Mock::replying([Reply::events(stream), Reply::text("done")]);
        world.use_mock(&mock, Api::Chat, "");
        world.send("c", "go");
        assert_eq!(world.script("sort runs; rm runs").run().ok(), "a\nb\n", "stream {number}");
        assert_eq!(mock.last_step().texts("call").len(), 2 * (number + 1), "stream {number}");
    }
}

#[test]
fn half_a_surrogate_pair_costs_one_call_and_not_the_reply() {
    let start = chunk(
        json!({"tool_calls": [{"id": "x", "function": {"name": "shell", "arguments": "{\"command\":\"touch HALF\"}"}}]}),
        Some("tool_calls"),
    );
    let mock =
        Mock::replying([Reply::raw(format!("data: {start}\n\n").replace("HALF", "\\ud83d")), Reply::text("done")]);
    let world = World::with(&mock, Api::Chat, "");
    world.send("c", "go");
    assert_contains(&mock.last_step().last().text, "not run: invalid arguments");
}

#[test]
fn an_empty_reply_is_reported() {
    let world = World::empty();
    let cases = [
        (Api::Responses, Reply::default().reasoning("Hm."), "empty"),
        (Api::Chat, Reply::text(" \n"), "empty"),
        (Api::Chat, Reply::events([chunk(json!({"content": "Now:"}), Some("tool_calls"))]), "sent none"),
        (Api::Chat, Reply::json(200, &json!({"hello": "world"})), "check base_url"),
    ];
    for (api, reply, problem) in cases {
        let mock = Mock::replying([reply]);
        world.use_mock(&mock, api, "max_retries = 0");
        assert_contains(world.ctl(&["send", "hi"]).run().exits(1), problem);
    }
}

#[test]
fn signatures_go_back_unchanged_after_a_restart_and_only_to_their_issuer() {
    let signature = json!({"google": {"thought_signature": "c2ln"}});
    let call = json!({"id": "x", "function": {"name": "shell", "arguments": append("a")}, "extra_content": signature});
    let details = json!([{"type": "reasoning.encrypted", "data": "abc"}]);
    let signed = chunk(
        json!({"reasoning_content": "Think.", "reasoning": "Think.", "reasoning_details": details, "tool_calls": [call]}),
        Some("stop"),
    );
    let (mock, other) = (Mock::replying([Reply::events([signed]), Reply::text("ok")]), Mock::answering("ok"));
    let world = World::with(&mock, Api::Chat, &other.provider_table("other", Api::Chat));
    world.send("c", "one");
    world.stop_daemon();
    world.send("c", "two");
    let message = mock.last_step().items()[2].clone();
    assert_eq!((&message["reasoning_content"], &message["reasoning_details"]), (&json!("Think."), &details));
    assert_eq!(message["tool_calls"][0]["extra_content"], signature);

    world.ctl(&["send", "-c", "c", "-m", "other/m", "three"]).run().ok();
    ["c2ln", "Think.", "abc"].iter().for_each(|state| assert_lacks(other.last_step().items()[2].to_string(), state));
}

#[test]
fn a_conversation_moves_between_providers_and_dialects_with_its_reasoning() {
    let script = |request: &Request| match request.last().role {
        "tool" => Reply::text("ok").reasoning("So."),
        _ => Reply::text("Looking.").and_shell("true").and_shell("false").reasoning("Hm."),
    };
    let (a, b) = (Mock::start(script), Mock::start(script));
    let tables = [
        a.provider_table("a", Api::Responses),
        b.provider_table("b", Api::Responses),
        b.provider_table("chat", Api::Chat),
    ];
    let world = World::empty();
    world.configure(&tables.concat());
    for model in ["a/m", "b/m", "chat/m", "a/m"] {
        world.ctl(&["send", "-c", "c", "-m", model, "go"]).run().ok();
    }
    let request = a.last_step();
    assert_eq!(request.texts("tool").len(), 8);
    assert_eq!(request.items().iter().filter(|item| item["type"] == "reasoning").count(), 3);
    assert_eq!(request.items()[2]["phase"], "commentary");
}

#[test]
fn reasoning_that_is_refused_is_dropped_for_good() {
    let mock = Mock::start(|request| match request.items().iter().any(|item| item["summary"][0]["text"] == "Old.") {
        true => Reply::error(400, "invalid_encrypted_content", "It could not be verified."),
        false if request.step == 0 => Reply::shell("true").reasoning("Old."),
        false => Reply::text("ok"),
    });
    let world = World::new(&mock);
    assert_eq!(world.send("c", "one"), "ok\n");
    world.stop_daemon();
    world.send("c", "two");
    assert_eq!(mock.steps().len(), 4);
}

#[test]
fn a_filtered_message_does_not_spoil_the_conversation() {
    let mock = Mock::start(|request| {
        if request.text().contains("forbidden") {
            Reply::error(400, "invalid_prompt", "Flagged")
        } else {
            Reply::text("ok")
        }
    });
    let world = World::new(&mock);
    world.send("c", "harmless");
    world.ctl(&["send", "-c", "c", "something forbidden"]).run().exits(4);
    world.write("work/notes.txt", "forbidden");
    world.ctl(&["send", "-c", "c", "-f", "notes.txt", "a harmless question"]).run().exits(4);
    assert_eq!(world.send("c", "harmless again"), "ok\n");
    assert_eq!(mock.last_step().texts("user")[0], "harmless");
}
