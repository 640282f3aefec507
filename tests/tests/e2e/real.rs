//! A real model behind a real llama-server. `contrib/check --real` installs both and names them in
//! the environment. The model is tiny: it proves the wire, not the agent.

use std::{env, fs, process::Command};

use agentd_tests::*;
use serde_json::Value;

struct LlamaServer {
    process: Running,
    url: String,
}

impl LlamaServer {
    fn start(world: &World) -> Self {
        let variable = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run contrib/check --real"));
        let mut command: Command = world.command(variable("AGENTD_TEST_LLAMA_SERVER"));
        command.args([
            "-m",
            &variable("AGENTD_TEST_GGUF"),
            "-c",
            "4096",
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
}

fn of_type<'a>(events: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    events.iter().filter(move |event| event["type"] == kind)
}

#[test]
#[ignore = "needs llama-server"]
fn llama_server_streams_an_answer_and_a_tool_call_runs_in_the_container() {
    let world = World::empty();
    let server = LlamaServer::start(&world);
    for api in [Api::Responses, Api::Chat, Api::Messages] {
        let word = format!("banana{}", api.name());
        world.write("work/note.txt", &word);
        world.configure(&format!(
            "model = \"llama/smol\"\n[providers.llama]\napi = \"{}\"\nbase_url = \"{}\"",
            api.name(),
            server.url
        ));
        let sent = world.ctl(&["send", "--json", "--max-steps", "4", "Run this command: cat note.txt"]).run();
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
