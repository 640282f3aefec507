//! A real model behind a real llama-server. `contrib/check --real` installs both and names them in
//! the environment. The model is tiny: it proves the wire, not the agent.

use std::{env, fs, process::Command};

use agentd_tests::*;
use serde_json::Value;

use crate::dialects::PNG;

const DIALECTS: [Api; 3] = [Api::Responses, Api::Chat, Api::Messages];

struct LlamaServer {
    process: Running,
    url: String,
}

impl LlamaServer {
    fn start(world: &World, window: &str) -> Self {
        let variable = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run contrib/check --real"));
        let mut command: Command = world.command(variable("AGENTD_TEST_LLAMA_SERVER"));
        command.args([
            "-m",
            &variable("AGENTD_TEST_GGUF"),
            "-c",
            window,
            "-np",
            "1",
            "-t",
            "1",
            "--temp",
            "0",
            "-n",
            "60",
        ]);
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        command.args([
            "--no-webui",
            "--host",
            "127.0.0.1",
            "--port",
            &port.to_string(),
            "--log-verbose",
            "--log-file",
            "../llama.log",
        ]);
        let mut process = command
            .args(["--chat-template-file", concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/tools.jinja")])
            .start();
        process.wait_for("server is listening");
        Self { process, url: format!("http://127.0.0.1:{port}/v1") }
    }

    /// As one provider for each dialect, named after it. `more` continues each table.
    fn serve(&self, world: &World, more: &str) {
        let table =
            |api: Api| format!("[providers.{0}]\napi = \"{0}\"\nbase_url = {1:?}\n{more}\n", api.name(), self.url);
        world.configure(&DIALECTS.map(table).concat());
    }
}

fn run(world: &World, api: Api, arguments: &[&str]) -> Finished {
    world.ctl(arguments).args(["-m", &format!("{}/smol", api.name())]).run()
}

/// The model may ramble on to the limit, which is still an answer.
fn answers(world: &World, api: Api, arguments: &[&str]) {
    let sent = run(world, api, &[&["send", "--no-tools"], arguments].concat());
    assert!(!sent.stdout.trim().is_empty() && (sent.code == 0 || sent.stderr.contains("output limit")), "{sent:?}");
}

fn of_type<'a>(events: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["type"] == kind)
}

#[test]
#[ignore = "needs llama-server"]
fn llama_server_streams_an_answer_and_a_tool_call_runs_in_the_container() {
    let world = World::empty();
    let server = LlamaServer::start(&world, "4096");
    server.serve(&world, "");
    for api in DIALECTS {
        let word = format!("banana{}", api.name());
        world.write("work/note.txt", &word);
        let sent = run(&world, api, &["send", "--json", "--max-steps", "4", "Run this command: cat note.txt"]);
        let events = sent.events();
        assert_eq!(sent.code, 0, "{}", sent.stdout);

        assert_eq!(of_type(&events, "turn_started").next().unwrap()["sandbox"], "workspace");
        assert_eq!(of_type(&events, "tool_result").next().unwrap()["output"], word.as_str());
        // The word is in no prompt until the tool's output is, and the server logs its prompts.
        assert_contains(
            String::from_utf8_lossy(&fs::read(world.path("llama.log")).unwrap()),
            format!("{word}\\n[exit code 0]"),
        );

        let deltas: Vec<_> = of_type(&events, "text_delta").map(|delta| delta["text"].as_str().unwrap()).collect();
        let finished = events.last().unwrap();
        assert!(deltas.len() > 1 && deltas.concat().ends_with(finished["text"].as_str().unwrap()), "{deltas:?}");
        assert!(finished["usage"]["input_tokens"].as_u64().unwrap() > 500);
    }
    drop(server.process);
}

#[test]
#[ignore = "needs llama-server"]
fn llama_server_goes_on_in_one_dialect_from_a_call_made_in_another() {
    let world = World::empty();
    let server = LlamaServer::start(&world, "4096");
    server.serve(&world, "");
    world.write("work/note.txt", "банан");
    for (api, next) in DIALECTS.into_iter().zip(DIALECTS.into_iter().cycle().skip(1)) {
        run(&world, api, &["send", "-c", api.name(), "--max-steps", "1", "Run this command: cat note.txt"]).exits(5);
        run(&world, next, &["resume", api.name(), "--max-steps", "4"]).exits(0);
        assert_eq!(world.entries(api.name(), "tool_result")[0]["output"], "банан");
    }
}

/// The other cases of `dialects.rs` need a script: only a mock can filter, break off or reason on demand.
#[test]
#[ignore = "needs llama-server"]
fn llama_server_refuses_an_image_cuts_a_reply_and_overflows_in_every_dialect() {
    let world = World::empty();
    let server = LlamaServer::start(&world, "1024");
    world.write("dot.png", PNG);
    // Each window is too large and new, so the server has to refuse a request before the true one is known.
    for (window, api) in (100_000..).zip(DIALECTS) {
        server.serve(&world, &format!("context_window = {window}\nquirks.max_output_tokens = 2"));
        let [image, long] = ["image", "long"].map(|case| format!("{case}-{}", api.name()));
        answers(&world, api, &["-c", &image, "-f", "../dot.png", "Tell me a long story."]);
        assert_eq!(world.entries(&image, "images_dropped").len(), 1, "{api:?}");
        let reply = &world.entries(&image, "reply")[0];
        assert_eq!((&reply["usage"]["output_tokens"], reply["cut"].is_string()), (&2.into(), true), "{api:?}");

        answers(&world, api, &["-c", &long, &"Count the apples. ".repeat(500)]);
        assert_contains(world.entries(&long, "retry")[0]["reason"].to_string(), "context size (1024 tokens)");
    }
}

#[test]
#[ignore = "needs llama-server"]
fn llama_server_holds_a_guided_model_to_a_call_and_to_an_answers_schema() {
    let world = World::empty();
    let server = LlamaServer::start(&world, "4096");
    server.serve(&world, "quirks.tools = \"guided\"\nmax_retries = 0");
    world.write("work/note.txt", "banana\n");
    run(&world, Api::Chat, &["send", "-c", "call", "--max-steps", "1", "Show note.txt with cat."]).exits(5);
    assert_eq!(world.entries("call", "tool_result").len(), 1, "{:?}", world.log("call"));

    let schema = r##"{"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"const": 1}}}"##;
    world.write("schema.json", schema);
    run(&world, Api::Chat, &["send", "-c", "json", "--max-steps", "1", "--schema", "../schema.json", "Hello"]);
    assert_eq!(world.entries("json", "reply")[0]["flaw"], Value::Null);
}
