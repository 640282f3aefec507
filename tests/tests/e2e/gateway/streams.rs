//! Streams as they come, and every way in which they fail.

use std::{
    io::{Read, Write},
    net::TcpListener,
    thread,
};

use agentd_tests::{gateway::*, *};
use serde_json::{Value, json};

use super::{NO_REPAIRS, add_tool};
use crate::login::support::{Idp, expire};

fn streaming() -> Value {
    json!({"stream": true})
}

/// Each pairing of dialects. Those of one dialect are passed through.
fn for_each_pairing(reply: impl Fn() -> Reply, check: impl Fn(Api, &Client)) {
    let world = World::empty();
    let client = world.key(&["k"]);
    for (upstream, api) in INBOUND.into_iter().flat_map(|upstream| INBOUND.map(|api| (upstream, api))) {
        let mock = Mock::replying([reply()]);
        world.use_mock(&mock, upstream, NO_REPAIRS);
        check(api, &client);
    }
}

/// The arguments of the calls in a Chat stream, by their index.
fn arguments_in(events: Answer) -> Vec<(String, String)> {
    let mut calls: Vec<(String, String)> = Vec::new();
    for call in events.map(|event| event["choices"][0]["delta"]["tool_calls"][0].clone()).filter(Value::is_object) {
        calls.extend(call["id"].as_str().map(|id| (id.into(), String::new())));
        calls[call["index"].as_u64().unwrap() as usize].1 += call["function"]["arguments"].as_str().unwrap();
    }
    calls
}

#[test]
fn no_delta_waits_for_the_end() {
    let gate = std::cell::RefCell::new(Gate::default());
    let reply = || {
        gate.replace(Gate::default());
        Reply::deltas(["один ".into(), "два".into()])
            .and_call("add", r#"{"note": "last piece"}"#)
            .paused_by(&gate.borrow())
    };
    for_each_pairing(reply, |api, client| {
        let mut events = client.ask(api, "hi", json!({"stream": true, "tools": add_tool(api)}));
        ["один", "два", "piece"].into_iter().for_each(|part| drop(events.wait_for(part)));
        gate.borrow().open();
        events.wait_for(if api == Api::Messages { "message_stop" } else { "[DONE]" });
    });
}

#[test]
fn streamed_arguments_add_up_to_the_mended_ones() {
    let broken =
        [r#"{"note": "it\'s"}"#, "{\"note\": \"a\nb\"}", r#" {"note": "x", }"#, r#"{"note": "\\", "b": [1, 2]}"#, ""];
    let mended = json!([{"note": "it's"}, {"note": "a\nb"}, {"note": "x"}, {"note": "\\", "b": [1, 2]}, {}]);
    let mock = Mock::start(move |request| {
        let piece = |call: Value| json!({"choices": [{"delta": {"tool_calls": [call]}}]});
        let calls = (0..broken.len()).flat_map(|index| {
            let start = piece(json!({"index": index, "id": "same", "function": {"name": "add"}}));
            let characters = broken[(index + request.step) % broken.len()].chars();
            [start]
                .into_iter()
                .chain(characters.map(move |c| piece(json!({"index": index, "function": {"arguments": c}}))))
        });
        Reply::events(calls.chain([json!({"choices": [{"delta": {}, "finish_reason": "stop"}]})]))
    });
    let world = World::with(&mock, Api::Chat, "");
    let client = world.key(&["k"]);
    for step in 0..broken.len() {
        let mut calls =
            arguments_in(client.ask(Api::Chat, "hi", json!({"stream": true, "tools": add_tool(Api::Chat)})));
        let mut parsed: Vec<Value> = calls.iter().map(|(_, json)| serde_json::from_str(json).unwrap()).collect();
        parsed.rotate_right(step);
        assert_eq!(json!(parsed), mended);
        calls.dedup_by_key(|(id, _)| id.clone());
        assert_eq!(calls.len(), broken.len());
    }
}

#[test]
fn a_reset_upstream_is_an_error_and_never_a_finish() {
    for_each_pairing(
        || Reply::text("Half of it").broken_off(),
        |api, client| {
            let text = client.ask(api, "hi", streaming()).text();
            assert!(text.contains("Half") && text.contains("\"error\":{"), "{text}");
            ["response.completed", "message_stop", "end_turn", "\"stop\""]
                .iter()
                .for_each(|end| assert_lacks(&text, end));
            assert_contains(client.ask(api, "hi", json!({})).fails(502), "broke off");
        },
    );
}

#[test]
fn a_cut_or_filtered_reply_says_so_and_half_a_call_is_not_done() {
    let name = |api, names: [&'static str; 3]| names[INBOUND.iter().position(|it| *it == api).unwrap()];
    for_each_pairing(
        || Reply::text("No.").filtered(),
        |api, client| {
            assert_contains(
                client.ask(api, "hi", streaming()).text(),
                name(api, ["content_filter", "content_filter", "refusal"]),
            )
        },
    );
    let mock = Mock::replying([Reply::call("add", r#"{"note": "cu"#).cut_at_the_output_limit()]);
    let world = World::with(&mock, Api::Chat, "");
    let client = world.key(&["k"]);
    for (api, is_streaming) in INBOUND.into_iter().flat_map(|api| [(api, true), (api, false)]) {
        let text = client.ask(api, "hi", json!({"stream": is_streaming, "tools": add_tool(api)})).text();
        assert_contains(&text, name(api, ["max_output_tokens\"}", "length", "max_tokens"]));
        assert_lacks(&text, if is_streaming { "output_item.done" } else { "\"cu" });
    }
}

#[test]
fn a_refusal_keeps_its_status_its_body_and_its_wait() {
    let refusal =
        || Reply::json(400, &json!({"error": {"message": "Too warm.", "code": "bad_value", "param": "temperature"}}));
    for_each_pairing(refusal, |api, client| {
        let error = &client.ask(api, "hi", streaming()).with_status(400)["error"];
        assert_eq!(
            json!([error["message"], error["code"], error["param"]]),
            json!(["Too warm.", "bad_value", "temperature"])
        );
    });
    for_each_pairing(
        || Reply::error(429, "rate_limit_exceeded", "Slow down.").header("retry-after", "2"),
        |api, client| {
            let answer = client.ask(api, "hi", json!({"store": api == Api::Responses}));
            assert_eq!(answer.header("retry-after"), "2");
            let error = &answer.with_status(429)["error"];
            assert_eq!(json!([error["type"], error["message"]]), json!(["rate_limit_error", "Slow down."]));
        },
    );
    for_each_pairing(
        || Reply::bytes(422, "number of input tokens must be no more than 32768"),
        |api, client| {
            let error = client.ask(api, "hi", streaming()).with_status(400).to_string();
            assert_contains(error, if api == Api::Messages { "prompt is too long" } else { "context_length_exceeded" });
        },
    );
}

#[test]
fn a_client_that_hangs_up_closes_its_upstream() {
    let (upstream, mock) = (TcpListener::bind("127.0.0.1:0").unwrap(), Mock::answering("Hello."));
    let table =
        format!("[providers.slow]\napi = \"chat\"\nbase_url = \"http://{}/v1\"", upstream.local_addr().unwrap());
    let world = World::with(&mock, Api::Chat, &table);
    let client = world.key(&["k"]);
    for api in INBOUND {
        let mut provider = thread::scope(|scope| {
            let asking = scope.spawn(|| client.ask(api, "hi", json!({"model": "slow/m", "stream": true})));
            let (mut provider, _) = upstream.accept().unwrap();
            provider.set_read_timeout(Some(PATIENCE)).unwrap();
            assert_ne!(provider.read(&mut [0; 1]).unwrap(), 0);
            let start = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\ndata: {\"choices\":[{\"delta\":{\"content\":\"Well\"}}]}\n\n";
            provider.write_all(start.as_bytes()).unwrap();
            let mut events = asking.join().unwrap();
            events.wait_for("Well");
            client.ask(api, "hi", json!({})).ok();
            provider
        });
        provider.read_to_end(&mut Vec::new()).unwrap();
    }
}

#[test]
fn a_revoked_key_or_a_stop_ends_a_stream_with_an_error_and_a_restart_waits() {
    let gate = Gate::default();
    let mock = Mock::replying([Reply::text("Hello.").paused_by(&gate)]);
    let world = World::new(&mock);
    for (name, verb, cause) in
        [("a", &["gateway", "revoke", "a"][..], "revoked"), ("b", &["daemon", "stop"], "stopping")]
    {
        let mut events = world.key(&[name]).ask(Api::Messages, "hi", streaming());
        world.ctl(verb).run().ok();
        assert_eq!(events.wait_for(cause)["type"], "error");
    }
    let mut events = world.key(&["c"]).ask(Api::Messages, "hi", streaming());
    world.connect().call("daemon/stop", json!({"restart": true}));
    gate.open();
    events.wait_for("message_stop");
}

#[test]
fn twenty_clients_share_one_refresh_and_an_ended_login_names_the_way_in() {
    let idp = Idp::start(3600);
    let world = idp.signed_in();
    let client = world.key(&["k"]);
    expire(&world, "work");
    world.ctl(&["daemon", "start"]).run().ok();
    thread::scope(|scope| {
        for api in INBOUND.into_iter().cycle().take(18) {
            let client = &client;
            scope.spawn(move || client.ask(api, "hi", json!({})).ok());
        }
        scope.spawn(|| world.send("a", "hi"));
        scope.spawn(|| world.send("b", "hi"));
    });
    assert_eq!(idp.state().refreshes, 1);

    idp.state().accepts_nothing = true;
    for api in INBOUND {
        assert_contains(client.ask(api, "hi", streaming()).fails(401), "agentctl login work");
    }
}

#[test]
fn an_error_that_quotes_the_providers_token_does_not_reach_the_client() {
    let quote = |request: &Request| json!({"error": {"message": format!("{} is odd", request.bearer())}});
    let mock = Mock::start(move |request| match request.step % 2 {
        0 => Reply::json(400, &quote(request)),
        _ => Reply::events([json!({"choices": [{"delta": {"content": "Hi"}}]}), quote(request)]),
    });
    let world = World::with(&mock, Api::Chat, "auth = { kind = \"api-key\", env = \"MOCK_KEY\" }");
    let key = json!({"name": "exec:test", "pid": std::process::id(), "env": {"MOCK_KEY": "the-secret-token"}});
    let address = world.key(&["k"]).address;
    let client = Client {
        address,
        key: world.connect().greeted().call("gateway/add", key)["result"]["key"].as_str().unwrap().into(),
    };
    for api in INBOUND.into_iter().flat_map(|api| [api, api]) {
        let text = client.ask(api, "hi", streaming()).text();
        assert!(text.contains("is odd") && !text.contains("secret-token"), "{text}");
    }
}
