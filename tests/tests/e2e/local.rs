//! The `local` provider, with a scripted hub and a scripted Ollama of the user's own.

mod real;

use std::{
    collections::BTreeMap,
    net::TcpListener,
    process::Command,
    sync::{Arc, Mutex},
};

use agentd_tests::*;
use serde_json::{Value, json};

use crate::login::support::*;

/// Serves the same bytes for each file whose path holds `offered`, by way of a redirect, as the real one does.
#[derive(Default)]
struct Hub {
    offered: &'static str,
    content: Vec<u8>,
    sha256: String,
    claimed_bytes: Option<u64>,
    breaks_off: bool,
    corrupts: bool,
    ranges: Vec<String>,
}

impl Hub {
    fn start(offered: &'static str, content: Vec<u8>) -> (Mock, Arc<Mutex<Self>>) {
        let sha256 = String::from_utf8(OpenSsl::new().run("dgst -sha256 -r input", &content)).unwrap()[..64].to_owned();
        let hub = Arc::new(Mutex::new(Self { offered, content, sha256, ..Self::default() }));
        let shared = hub.clone();
        (Mock::answering("unused").with_front(move |http| Some(shared.lock().unwrap().answer(http))), hub)
    }

    fn answer(&mut self, http: &Http) -> Reply {
        if http.path != "/storage" {
            let bytes = self.claimed_bytes.unwrap_or(self.content.len() as u64).to_string();
            let found = Reply::bytes(302, "").header("location", "/storage").header("x-linked-size", &bytes);
            return if http.path.contains(self.offered) {
                found.header("x-linked-etag", &format!("\"{}\"", self.sha256))
            } else {
                Reply::bytes(403, "")
            };
        } else if http.method == "HEAD" {
            return Reply::bytes(200, "").header("etag", "\"the-storage's-own\"");
        }
        self.ranges.push(http.header("range").to_owned());
        let from = http.header("range").trim_matches(|c: char| !c.is_ascii_digit()).parse().unwrap_or(0);
        let mut body = self.content[from..].to_vec();
        body[0] ^= u8::from(self.corrupts);
        let reply = Reply::bytes(if from > 0 { 206 } else { 200 }, body);
        if self.breaks_off { reply.broken_off() } else { reply }
    }
}

#[derive(Default)]
struct Ollama {
    blobs: BTreeMap<String, Vec<u8>>,
    created: Vec<Value>,
    chats: Vec<Value>,
}

impl Ollama {
    fn start() -> (Mock, Arc<Mutex<Self>>) {
        let ollama = Arc::new(Mutex::new(Self::default()));
        let shared = ollama.clone();
        (Mock::answering("unused").with_front(move |http| Some(shared.lock().unwrap().answer(http))), ollama)
    }

    fn answer(&mut self, http: &Http) -> Reply {
        let lines = |lines: &[Value]| {
            Reply::bytes(200, lines.iter().map(|line| format!("{line}\n")).collect::<String>())
                .header("content-type", "application/x-ndjson")
        };
        if let Some(digest) = http.path.strip_prefix("/api/blobs/") {
            self.blobs.extend((http.method == "POST").then(|| (digest.to_owned(), http.body.clone())));
            return Reply::bytes(if self.blobs.contains_key(digest) { 200 } else { 404 }, "");
        }
        match http.route() {
            "/api/tags" => lines(&[
                json!({"models": self.created.iter().map(|model| json!({"name": model["model"]})).collect::<Value>()}),
            ]),
            "/api/create" => {
                self.created.push(http.parsed());
                lines(&[json!({"status": "parsing"}), json!({"status": "success"})])
            }
            "/api/show" => match self.created.iter().find(|model| model["model"] == http.parsed()["model"]) {
                Some(model) => {
                    let capabilities = match () {
                        () if model["model"] == "embedder" => json!(["embedding"]),
                        () if model["template"].is_string() => json!(["completion", "tools"]),
                        () => json!(["completion"]),
                    };
                    lines(&[
                        json!({"capabilities": capabilities, "model_info": {"general.architecture": "a", "a.context_length": 8192}}),
                    ])
                }
                None => Reply::json(
                    404,
                    &json!({"error": format!("model '{}' not found", http.parsed()["model"].as_str().unwrap())}),
                ),
            },
            "/api/chat" => {
                let body = http.parsed();
                self.chats.push(body.clone());
                let last = body["messages"].as_array().unwrap().last().unwrap();
                let message = match last["content"].as_str().unwrap().strip_prefix("Run: ") {
                    Some(command) => {
                        json!({"tool_calls": [{"function": {"name": "shell", "arguments": {"command": command}}}]})
                    }
                    None => json!({"content": last["content"]}),
                };
                let end = json!({"done": true, "done_reason": "stop", "prompt_eval_count": 9, "eval_count": 1});
                if body["stream"] == true {
                    lines(&[json!({"message": message, "done": false}), end])
                } else {
                    lines(&[end])
                }
            }
            _ => Reply::bytes(404, ""),
        }
    }
}

fn login(world: &World, hub: &str, ollama: &str, more: &[&str]) -> Command {
    let mut login = world.ctl(&[&["login", "local", "--ollama", ollama], more].concat());
    login.env("HF_ENDPOINT", hub);
    login
}

#[test]
fn a_download_resumes_is_checked_and_ends_in_the_users_own_ollama() {
    let content: Vec<u8> = (0..200_000u32).map(|number| (number % 251) as u8).collect();
    let ((hub_mock, hub), (ollama_mock, ollama), world) =
        (Hub::start("me/repo", content.clone()), Ollama::start(), World::empty());
    let attempt = |hub: &str| login(&world, hub, &ollama_mock.origin(), &["--model", "me/repo/Tiny-Q4.gguf"]).run();
    let nowhere = format!("http://{}", TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    assert_contains(attempt(&nowhere).exits(1), "Check the network");

    hub.lock().unwrap().claimed_bytes = Some(1 << 60);
    assert_contains(attempt(&hub_mock.origin()).exits(1), "make room in");
    hub.lock().unwrap().claimed_bytes = None;
    hub.lock().unwrap().corrupts = true;
    assert_contains(attempt(&hub_mock.origin()).exits(1), "does not match the hub's hash");
    hub.lock().unwrap().corrupts = false;
    hub.lock().unwrap().breaks_off = true;
    assert_contains(attempt(&hub_mock.origin()).exits(1), "the same command carries on");
    hub.lock().unwrap().breaks_off = false;
    let stderr = attempt(&hub_mock.origin()).exits(0);
    ["tiny-q4 is 1 MB", "still to come", "its tools through the prompt"]
        .iter()
        .for_each(|part| assert_contains(&stderr, part));
    assert_eq!(hub.lock().unwrap().ranges, ["", "", "bytes=100000-"]);
    assert!(ollama.lock().unwrap().blobs.values().eq([&content]));
    assert_eq!(world.state("local/downloads").read_dir().unwrap().count(), 0);

    assert_eq!(world.send("c", "Hello"), "Hello\n");
    let chat = ollama.lock().unwrap().chats.pop().unwrap();
    assert_eq!(
        [&chat["truncate"], &chat["shift"], &chat["options"]["num_ctx"], &chat["tools"]],
        [&json!(false), &json!(false), &json!(8192), &Value::Null]
    );
    assert_contains(chat["messages"][0]["content"].as_str().unwrap(), "<tool_call>");
    assert_contains(
        world.ctl(&["send", "-m", "local/other", "hi"]).run().exits(1),
        "agentctl login local --model other",
    );
    world.ctl(&["login", "local"]).env("HF_ENDPOINT", nowhere).run().ok();
}

#[test]
fn a_model_that_cannot_be_had_gives_way_to_a_smaller_one() {
    let ((hub, _), (ollama, _), world) = (Hub::start("135M", b"weights".into()), Ollama::start(), World::empty());
    let stderr = login(&world, &hub.origin(), &ollama.origin(), &[]).run().exits(0);
    ["Passing over qwen3-4b", "Passing over smollm2-1.7b", "is local/smollm2-135m"]
        .iter()
        .for_each(|part| assert_contains(&stderr, part));
}

#[test]
fn an_embedding_model_is_never_the_one_to_chat_with() {
    let ((mock, ollama), world) = (Ollama::start(), World::empty());
    ollama.lock().unwrap().created = vec![json!({"model": "embedder"}), json!({"model": "talker"})];
    assert_contains(login(&world, &mock.origin(), &mock.origin(), &[]).run().exits(0), "is local/talker");
}

#[test]
fn a_model_with_tools_runs_commands_through_the_native_chat() {
    let ((hub, _), (ollama_mock, ollama), world) =
        (Hub::start("Qwen", b"weights".into()), Ollama::start(), World::empty());
    let stderr = login(&world, &hub.origin(), &ollama_mock.origin(), &["--model", "qwen3-4b"]).run().exits(0);
    assert_contains(&stderr, "untested");
    assert_lacks(&stderr, "without tools");
    world.configure(&format!(
        "[providers.ollama]\nbase_url = {:?}\ncontext_window = 6000\noptions.num_thread = 1",
        ollama_mock.origin()
    ));
    assert_contains(world.ctl(&["send", "-m", "ollama/qwen3-4b", "Run: echo $((6 * 7))"]).run().ok(), "42");
    let chat = ollama.lock().unwrap().chats.pop().unwrap();
    assert_eq!(chat["options"], json!({"num_ctx": 6000, "num_thread": 1}));
    assert_eq!(chat["messages"][2]["tool_calls"][0]["function"]["arguments"], json!({"command": "echo $((6 * 7))"}));
}

#[test]
fn a_missing_or_failing_ollama_and_a_bad_model_each_name_the_next_step() {
    let (world, (ollama, _)) = (World::empty(), Ollama::start());
    assert_contains(world.ctl(&["login", "local"]).env("PATH", "/nowhere").run().exits(2), "needs Ollama");
    let path = install_script(&world, "ollama", "echo 'illegal instruction'; exit 1");
    assert_contains(
        world.ctl(&["login", "local"]).env("PATH", path).run().exits(1),
        "did not start (illegal instruction)",
    );
    for (model, problem) in
        [("nonsense", "is no model"), ("a/../b.gguf", "is no model"), ("/nowhere.gguf", "neither a GGUF file")]
    {
        assert_contains(login(&world, &ollama.origin(), &ollama.origin(), &["--model", model]).run().exits(2), problem);
    }
    assert!(!world.path("agentd/config.toml").exists());
}

/// With the programs built already: the build itself takes minutes.
#[test]
fn quickstart_takes_the_local_model_in_a_script_and_sets_nothing_up_twice() {
    let ((hub, _), (ollama_mock, ollama), world) =
        (Hub::start("135M", b"weights".into()), Ollama::start(), World::empty());
    world.configure(&format!("[providers.local]\nbase_url = {:?}", ollama_mock.origin()));
    let path = install_script(&world, "ollama", "exit 1");
    for name in ["agentd", "agentctl"] {
        std::os::unix::fs::symlink(program(name), world.path("tools").join(name)).unwrap();
    }
    let quickstart = |prompt| {
        let mut command = world.command(concat!(env!("CARGO_MANIFEST_DIR"), "/../contrib/quickstart"));
        command
            .arg(prompt)
            .env("PATH", &path)
            .env("AGENTD_BIN_DIR", world.path("tools"))
            .env("HF_ENDPOINT", hub.origin())
            .run()
    };
    assert_contains(quickstart("").exits(2), "usage");
    let first = quickstart("Say $(hello)");
    ["this will install", "a command ran in it", "smollm2-135m is"]
        .iter()
        .for_each(|part| assert_contains(&first.stderr, part));
    assert_eq!(first.ok(), "Say $(hello)\n");

    let second = quickstart("Again");
    assert_eq!((second.stderr.lines().count(), ollama.lock().unwrap().created.len()), (1, 1), "{}", second.stderr);
    assert_eq!(second.ok(), "Again\n");
}
