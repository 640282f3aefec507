//! `tools = "guided"`, with each feature that it crosses, and how `login` and `probe` come to choose it.

use std::sync::atomic::{AtomicUsize, Ordering};

use agentd_tests::*;
use serde_json::{Value, json};

pub const GUIDED: &str = "quirks.tools = \"guided\"\n";

pub fn call(name: &str, arguments: Value) -> Reply {
    Reply::text(&json!({"name": name, "arguments": arguments}).to_string())
}

pub fn shell(command: &str) -> Reply {
    call("shell", json!({"command": command}))
}

pub fn answer(answer: impl Into<Value>) -> Reply {
    Reply::text(&json!({"answer": answer.into()}).to_string())
}

fn schema_of(request: &Request) -> &Value {
    &request.json()["response_format"]["json_schema"]["schema"]
}

/// The tools that the request's schema allows, and `answer` if it allows one.
pub fn allowed(request: &Request) -> Vec<&str> {
    let choices = schema_of(request)["anyOf"].as_array().into_iter().flatten();
    choices.map(|choice| choice["properties"]["name"]["const"].as_str().unwrap_or("answer")).collect()
}

/// Reads the file that it is asked about, and tells what it found: guided, or else natively if `is_native`.
fn reader(request: &Request, is_native: bool) -> Reply {
    let (last, is_guided) = (request.last(), !allowed(request).is_empty());
    let result = if last.role == "tool" { Some(&*last.text) } else { last.text.strip_prefix("The tool's result:") };
    let command = match result.unwrap_or(&last.text) {
        text if text.contains("ticket.txt") => Some("cat ticket.txt".into()),
        text => text.split('\'').nth(1).map(|file| format!("cat '{file}'")),
    };
    match command {
        Some(command) if is_guided => shell(&command),
        None if is_guided => answer(result.unwrap_or("Hm.")),
        Some(command) if is_native => Reply::shell(&command),
        _ => Reply::text(result.unwrap_or("You could use cat.")),
    }
}

#[test]
fn a_guided_model_runs_a_command_and_its_answer_streams_without_the_json() {
    let gate = Gate::default();
    let pieces = [r#"{"answer": "It is \"4"#, r#"2\".\nDone."}"#].map(String::from);
    let mock = Mock::replying([shell("echo $((6 * 7))"), Reply::deltas(pieces).paused_by(&gate)]);
    let world = World::with(&mock, Api::Chat, &format!("{GUIDED}quirks.lean = false"));
    let mut send = world.ctl(&["send", "--json", "-c", "a", "Work it out"]).start();
    send.wait_for(r#""It is \"4"#);
    gate.open();
    assert_eq!(send.finish().events().last().unwrap()["text"], "It is \"42\".\nDone.");

    let step = mock.last_step();
    assert_eq!(allowed(&step), ["shell", "process", "edit", "plan", "recall", "answer"]);
    assert_eq!(step.tools(), &Value::Null);
    assert_eq!(step.texts("assistant"), [r#"{"name": "shell", "arguments": {"command":"echo $((6 * 7))"}}"#]);
    assert_contains(&step.last().text, "42");
    // A server has the model write the properties in this order.
    assert_contains(String::from_utf8_lossy(&step.body), r#""properties":{"name":{"const":"edit"},"arguments":"#);
    assert_contains(String::from_utf8_lossy(&step.body), r#""properties":{"path":{"type":"string"},"new":"#);
}

#[test]
fn a_reply_that_breaks_the_schema_is_sent_back_and_prose_is_an_answer() {
    let mock = Mock::replying([call("shell", json!({"command": 1})), call("fly", json!({})), Reply::text("Plain.")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    assert_eq!(world.send("a", "hi"), "Plain.\n");
    assert_contains(&mock.steps()[1].last().text, "do not fit `shell`");
    assert_contains(&mock.steps()[2].last().text, "no tool `fly`");
    assert_eq!(world.entries("a", "tool_result"), [] as [Value; 0]);
}

#[test]
fn an_answers_schema_is_enforced_beside_the_tools_and_alone_without_them() {
    let mock =
        Mock::replying([shell("true"), answer(json!({"n": "x"})), answer(json!({"n": 1})), Reply::text("{\"n\":2}")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    world.write("work/schema.json", schema.to_string());
    assert_eq!(world.ctl(&["send", "--schema", "schema.json", "hi"]).run().json(), json!({"n": 1}));
    assert_eq!(schema_of(&mock.steps()[0])["anyOf"][3]["properties"]["answer"], schema);
    assert_eq!(allowed(&mock.last_step()), ["answer"]);

    assert_eq!(world.ctl(&["send", "--no-tools", "--schema", "schema.json", "hi"]).run().json(), json!({"n": 2}));
    assert_eq!(schema_of(&mock.last_step()), &schema);
}

#[test]
fn a_summary_can_only_be_an_answer_and_is_written_without_the_examples() {
    let mock = Mock::start(|request| {
        if request.is_summary() { answer("In short.") } else { answer(format!("{:?}", Vec::from_iter(0..300))) }
    });
    let world = World::with(&mock, Api::Chat, GUIDED);
    world.send("a", "one");
    world.send("a", "two");
    world.ctl(&["compact", "a"]).run().ok();
    let summary = mock.summaries().pop().unwrap();
    assert_eq!(allowed(&summary), ["answer"]);
    assert_contains(mock.last_step().text(), "Hamlet");
    assert_lacks(summary.text(), "Hamlet");
    assert_eq!(world.entries("a", "compaction")[0]["summary"], "In short.");
    world.send("a", "three");
    assert_contains(mock.last_step().text(), "In short.");
    assert!(allowed(&mock.last_step()).contains(&"recall"));
}

#[test]
fn the_gateway_lends_a_guided_model_as_one_with_native_calls() {
    let mock = Mock::replying([call("weather", json!({"city": "Oslo"})), answer("Cold.")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    let client = world.key(&["tool"]);
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string", "pattern": "O"}}});
    let tools = json!([{"type": "function", "function": {"name": "weather", "parameters": parameters}}]);
    let first = client.ask(Api::Chat, "Weather?", json!({"tools": tools, "tool_choice": "required"})).ok();
    let message = &first["choices"][0]["message"];
    assert_eq!(message["tool_calls"][0]["function"], json!({"name": "weather", "arguments": r#"{"city":"Oslo"}"#}));
    assert_eq!(allowed(&mock.last_step()), ["weather"]);
    assert_eq!(mock.last_step().texts("user"), ["Weather?"]);

    let result = json!({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "-3"});
    let messages = json!([{"role": "user", "content": "Weather?"}, message, result]);
    let second = client.ask(Api::Chat, "", json!({"tools": tools, "messages": messages, "stream": true})).text();
    assert_contains(second, r#""content":"Cold.""#);
    assert_contains(client.ask(Api::Chat, "hi", json!({"tools": tools, "stop": ["\n"]})).fails(400), "stop");
}

#[test]
fn login_keeps_the_first_way_that_works_and_tries_guidance_first_on_a_small_model() {
    let cases = [(true, 70e9, false), (false, 70e9, true), (true, 3e9, true)];
    for (is_native, parameters, is_guided) in cases {
        let models = json!({"data": [{"id": "m", "meta": {"n_params": parameters as u64}}]});
        let mock = Mock::start(move |request| reader(request, is_native)).with_page("/v1/models", models);
        let world = World::with(&mock, Api::Chat, "");
        assert_contains(world.ctl(&["login", "mock"]).run().exits(0), "Ready.");
        assert_eq!(world.read("agentd/config.toml").contains("tools = \"guided\""), is_guided, "{parameters}");
        world.write("work/ticket.txt", "8080");
        assert_contains(world.send("a", "Read ticket.txt"), "8080");
    }
}

#[test]
fn a_model_that_guesses_or_never_stops_keeps_its_login_and_is_not_called_ready() {
    for reply in
        [Reply::text("It is 12345."), shell("cat ticket.txt"), Reply::text("On and on").cut_at_the_output_limit()]
    {
        let mock = Mock::replying([reply]);
        let world = World::with(&mock, Api::Chat, "");
        let said = world.ctl(&["login", "mock"]).run().exits(0);
        assert_contains(&said, "It can only chat.");
        assert_lacks(&said, "Ready");
        assert!(mock.steps().iter().all(|step| step.json()["max_tokens"].is_u64()));
    }
}

#[test]
fn login_leaves_a_way_that_the_user_chose_and_that_works() {
    let models = json!({"data": [{"id": "m", "meta": {"n_params": 1}}]});
    let mock = Mock::start(|request| reader(request, true)).with_page("/v1/models", models);
    let world = World::with(&mock, Api::Chat, "quirks.tools = \"native\"");
    assert_contains(world.ctl(&["login", "mock"]).run().exits(0), "Ready.");
    assert_lacks(world.read("agentd/config.toml"), "guided");
}

#[test]
fn the_probe_keeps_the_way_that_works() {
    let mock = Mock::start(|request| reader(request, false));
    let world = World::with(&mock, Api::Chat, "");
    assert_contains(world.ctl(&["probe", "mock/m", "--steps", "2"]).run().ok(), "is now in config.toml");
    assert_contains(world.read("agentd/config.toml"), "tools = \"guided\"");
}

#[test]
fn detection_waits_for_a_server_that_is_loading_its_model() {
    let asked = AtomicUsize::new(0);
    let mock = Mock::answering("ok").with_front(move |http| {
        (http.path == "/props").then(|| match asked.fetch_add(1, Ordering::Relaxed) {
            0 | 1 => Reply::error(503, "unavailable_error", "Loading model"),
            _ => Reply::json(200, &json!({"chat_template_caps": {"supports_tools": false}})),
        })
    });
    let world = World::with(&mock, Api::Chat, "quirks.tools = \"detect\"\nmax_retries = 0");
    world.send("a", "hi");
    assert_contains(mock.last_step().instructions(), "<tool_call>");
}
