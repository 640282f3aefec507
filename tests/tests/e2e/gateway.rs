//! The gateway. This file has its keys, its port and its guards.

mod hosted;
mod peers;
mod state;
mod streams;
mod translation;

use std::net::{TcpListener, TcpStream};

use agentd_tests::{gateway::*, *};
use serde_json::{Value, json};

/// A request to each dialect is passed through to a provider of its own dialect with this.
const NO_REPAIRS: &str = "quirks = { text_calls = \"off\", parallel_calls = true }";

/// A tool `add`, as the dialect declares it.
fn add_tool(api: Api) -> Value {
    let schema = json!({"type": "object", "properties": {"note": {"type": "string"}}});
    match api {
        Api::Responses => json!([{"type": "function", "name": "add", "parameters": schema}]),
        Api::Messages => json!([{"name": "add", "input_schema": schema}]),
        _ => json!([{"type": "function", "function": {"name": "add", "parameters": schema}}]),
    }
}

fn status(world: &World) -> Value {
    world.ctl(&["gateway", "--json"]).run().json()
}

#[test]
fn it_is_off_until_a_key_is_made_and_then_keeps_its_port_and_keys() {
    let mock = Mock::answering("Hello.");
    let world = World::new(&mock);
    world.send("c", "hi");
    assert_eq!(status(&world), json!({"url": null, "keys": []}));
    assert!(!world.state("gateway").exists());

    let client = world.key(&["editor"]);
    assert_contains(world.ctl(&["gateway", "add", "editor"]).run().exits(2), "already");
    assert_contains(world.ctl(&["gateway", "add", "x", "-m", "nobody/m"]).run().exits(2), "no provider `nobody`");
    assert_eq!(world.state_files_holding(&client.key), "");
    world.kill_daemon();
    world.ctl(&["daemon", "start"]).run().ok();
    assert_eq!(client.ask(Api::Chat, "hi", json!({})).ok()["choices"][0]["message"]["content"], "Hello.");
    assert_contains(world.ctl(&["gateway"]).run().ok(), "editor");

    world.ctl(&["gateway", "revoke", "editor"]).run().ok();
    assert_contains(client.ask(Api::Chat, "hi", json!({})).fails(401), "agentctl gateway add");
    world.ctl(&["daemon", "restart"]).run().ok();
    assert_eq!(status(&world)["url"], Value::Null);
    assert_eq!(world.key(&["editor"]).address, client.address);
}

#[test]
fn a_port_that_is_taken_is_named_and_stops_nothing_else() {
    let mock = Mock::answering("Hello.");
    let world = World::new(&mock);
    let client = world.key(&["k"]);
    world.stop_daemon();
    let squatter = TcpListener::bind(&client.address).unwrap();
    assert_eq!(world.send("c", "hi"), "Hello.\n");
    for verb in [&["gateway"][..], &["exec", "--", "true"]] {
        let said = world.ctl(verb).run().exits(2);
        assert!(said.contains(&client.address) && said.contains("[gateway]"), "{said}");
    }
    drop(squatter);
    status(&world);
    client.ask(Api::Chat, "hi", json!({})).ok();

    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    world.use_mock(&mock, Api::Responses, &format!("[gateway]\nport = {port}"));
    assert_eq!(status(&world)["url"], format!("http://127.0.0.1:{port}"));
    eventually("the old port is closed", || TcpStream::connect(&client.address).is_err());
}

#[test]
fn exec_lends_a_key_that_ends_with_the_command() {
    let mock = Mock::answering("Hello.");
    let world = World::with(&mock, Api::Chat, "auth = { kind = \"api-key\", env = \"MOCK_KEY\" }");
    let script =
        "echo key $OPENAI_API_KEY $OPENAI_BASE_URL $ANTHROPIC_API_KEY $ANTHROPIC_BASE_URL $no_proxy; read -r _; exit 7";
    let mut exec = world.ctl(&["exec", "--", "sh", "-c", script]);
    let mut running = exec.env("MOCK_KEY", "the-provider-key").env("NO_PROXY", "intranet").start_with_open_stdin();
    let line = running.wait_for("key");
    let [_, key, base, twin_key, twin_base, exempt] = line.split_whitespace().collect::<Vec<_>>()[..] else {
        panic!("{line}")
    };
    assert_eq!((twin_key, format!("{twin_base}/v1"), exempt), (key, base.into(), "intranet,127.0.0.1"));
    let client = Client { address: twin_base.replace("http://", ""), key: key.into() };
    client.ask(Api::Messages, "hi", json!({})).ok();
    assert_eq!(mock.last_step().bearer(), "the-provider-key");
    assert_eq!(world.state_files_holding("the-provider-key"), "");

    world.ctl(&["daemon", "restart"]).run().ok();
    client.get("files").ok();
    running.finish().exits(7);
    client.get("files").fails(401);
    assert_eq!(status(&world)["keys"], json!([]));
    assert_contains(world.ctl(&["exec", "--", "no-such-tool"]).run().exits(127), "no-such-tool");
}

#[test]
fn a_request_needs_a_key_and_a_local_host_and_origin() {
    let mock = Mock::answering("Hello.");
    let world = World::new(&mock);
    let client = world.key(&["k"]);
    let cases: [(&[(&str, &str)], u16); 9] = [
        (&[("authorization", "")], 401),
        (&[("authorization", "Bearer wrong")], 401),
        (&[("authorization", "Bearer wrong"), ("x-api-key", &client.key)], 200),
        (&[("host", "localhost:1")], 200),
        (&[("host", "site.invalid")], 403),
        (&[("host", "127.0.0.1.site.invalid")], 403),
        (&[("origin", "https://site.invalid")], 403),
        (&[("origin", "null")], 403),
        (&[("origin", "http://localhost:3000")], 200),
    ];
    for (headers, status) in cases {
        assert_eq!(client.send("GET", "files", headers, b"").status, status, "{headers:?}");
    }
    assert_eq!(client.send("GET", "nothing", &[("authorization", "")], b"").status, 401);
    assert_contains(client.get("nothing").fails(404), "/v1");
    client.get("responses").fails(405);
}

#[test]
fn a_name_maps_to_an_alias_or_the_default_within_what_the_key_may_use() {
    let mock = Mock::answering("Hello.")
        .with_page("/v1/models", json!({"data": [{"id": "big", "context_length": 5000}, {"id": "m"}]}));
    let aliases = "[gateway.aliases]\nfast = \"mock/small\"\n\"cl*-opus\" = \"mock/big\"\n\"o*\" = \"mock/*\"";
    let world = World::with(&mock, Api::Chat, aliases);
    let (all, own, limited) =
        (world.key(&["all"]), world.key(&["own", "-m", "mock/own"]), world.key(&["few", "--only", "mock/big"]));
    let cases = [
        (&all, "mock/a/b", "a/b"),
        (&all, "gpt-5", "m"),
        (&all, "fast", "small"),
        (&all, "claude-opus", "big"),
        (&all, "o9", "o9"),
        (&own, "gpt-5", "own"),
        (&limited, "gpt-5", "big"),
        (&limited, "fast", "big"),
    ];
    for (api, (client, asked, answering)) in INBOUND.into_iter().cycle().zip(cases) {
        assert_eq!(client.ask(api, "hi", json!({"model": asked})).ok()["model"], format!("mock/{answering}"));
        assert_eq!(mock.last_step().json()["model"], answering);
    }
    assert_contains(limited.ask(Api::Chat, "hi", json!({"model": "mock/m"})).fails(403), "only mock/big");

    let listed = |client: &Client| {
        Vec::from_iter(client.get("models").ok()["data"].as_array().unwrap().iter().map(|it| it["id"].clone()))
    };
    assert_eq!(listed(&all), ["mock/m", "mock/big", "fast"]);
    assert_eq!(listed(&limited), ["mock/big"]);
    let usage = world.ctl(&["usage", "--json"]).run().json();
    let of_key = usage.as_array().unwrap().iter().find(|row| row["key"] == "few").unwrap();
    assert_eq!((&of_key["model"], &of_key["requests"]), (&json!("big"), &json!(2)));
    assert_contains(
        world.ctl(&["gateway", "settings", "codex", "-m", "mock/big"]).run().ok(),
        "model_context_window = 5000\n",
    );
}

#[test]
fn a_bad_request_gets_a_quick_refusal_in_its_dialect() {
    let mock = Mock::answering("Hello.");
    let world = World::with(&mock, Api::Gigachat, "");
    let client = world.key(&["k"]);
    for api in INBOUND {
        let (path, _) = request(api, "", &json!({}));
        let list = if api == Api::Responses { "input" } else { "messages" };
        let with = |more: Value| request(api, "hi", &more).1.to_string();
        let cases = [
            ("{".into(), "not a JSON object"),
            ("[]".into(), "not a JSON object"),
            (format!("{{\"a\":{}", "[".repeat(100_000)), "recursion limit"),
            ("{}".into(), list),
            (with(json!({list: [5]})), "[0]`: expected an object"),
            (with(json!({list: [{"role": "robot", "content": "hi"}]})), "[0].role`"),
            (with(json!({list: [{"role": "user", "content": [{"type": "input_audio"}]}]})), "`input_audio`"),
            (with(json!({"stream": "yes"})), "`stream`"),
            (with(json!({"tools": {}})), "`tools`: expected an array"),
        ];
        for (body, cause) in cases {
            let error = client.send("POST", path, &[], body.as_bytes()).with_status(400);
            assert_contains(error["error"]["message"].as_str().unwrap(), cause);
            assert_eq!(
                (&error["error"]["type"], error["type"] == "error"),
                (&json!("invalid_request_error"), api == Api::Messages)
            );
        }
        // No body follows, so an answer shows that none was waited for.
        assert_contains(client.send("POST", path, &[("content-length", "1000000000")], b"").fails(413), "64 MiB");
        client.send("POST", path, &[("content-encoding", "zstd")], b"{}").fails(415);
    }
    assert_eq!(mock.requests().len(), 0);
}

/// Whatever stands in any one place of a good request, it is answered or refused.
#[test]
fn no_value_in_a_request_breaks_the_server() {
    fn places(value: &Value, path: String, all: &mut Vec<String>) {
        value.as_object().into_iter().flatten().for_each(|(name, inner)| places(inner, format!("{path}/{name}"), all));
        value
            .as_array()
            .into_iter()
            .flatten()
            .enumerate()
            .for_each(|(index, inner)| places(inner, format!("{path}/{index}"), all));
        all.push(path);
    }
    let mock = Mock::answering("Hello.").lax();
    let world = World::with(&mock, Api::Chat, NO_REPAIRS);
    let client = world.key(&["k"]);
    for api in INBOUND {
        let (path, good) = request(api, "", &translation::rich_request(api));
        let mut all = Vec::new();
        places(&good, String::new(), &mut all);
        for (place, value) in all
            .iter()
            .flat_map(|place| [json!(null), json!(-1), json!("я"), json!([[]]), json!({})].map(|it| (place, it)))
        {
            let mut body = good.clone();
            *body.pointer_mut(place).unwrap() = value;
            let answer = client.post(path, &body);
            assert!([200, 400].contains(&answer.status), "{body}: {}", answer.text());
        }
    }
}
