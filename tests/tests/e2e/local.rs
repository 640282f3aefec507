//! The `local` provider, with a scripted hub and a scripted Ollama of the user's own.

mod real;
mod servers;

use std::{net::TcpListener, process::Command};

use agentd_tests::*;
use serde_json::{Value, json};

use self::servers::{Hub, Ollama};
use crate::login::support::*;

fn login(world: &World, hub: &str, ollama: &str, more: &[&str]) -> Command {
    let mut login = world.ctl(&[&["login", "local", "--ollama", ollama], more].concat());
    login.env("HF_ENDPOINT", hub);
    login
}

fn downloads(world: &World) -> usize {
    world.state("local/downloads").read_dir().unwrap().count()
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
    assert_eq!(downloads(&world), 0);
    hub.lock().unwrap().breaks = 1;
    let stderr = attempt(&hub_mock.origin()).exits(0);
    ["tiny-q4 is 1 MB", "Ready.", "used the result"].iter().for_each(|part| assert_contains(&stderr, part));
    assert_eq!(hub.lock().unwrap().ranges, ["", "", "bytes=100000-"]);
    assert!(ollama.lock().unwrap().blobs.values().eq([&content]));
    assert_eq!(downloads(&world), 0);

    assert_eq!(world.send("c", "Hello"), "Hello\n");
    let chat = ollama.lock().unwrap().chats.pop().unwrap();
    assert_eq!(
        [&chat["truncate"], &chat["shift"], &chat["options"]["num_ctx"], &chat["tools"]],
        [&json!(false), &json!(false), &json!(8192), &Value::Null]
    );
    assert_eq!(chat["options"]["repeat_penalty"], 1.0);
    assert_contains(chat["format"].to_string(), r#"{"const":"shell"}"#);
    assert_contains(
        world.ctl(&["send", "-m", "local/other", "hi"]).run().exits(1),
        "agentctl login local --model other",
    );
    world.ctl(&["login", "local"]).env("HF_ENDPOINT", nowhere).run().ok();
}

#[test]
fn a_download_that_is_interrupted_goes_on_and_one_that_fails_leaves_nothing() {
    let ((hub_mock, hub), (ollama, _), world) = (Hub::start("", vec![7; 200_000]), Ollama::start(), World::empty());
    let attempt = || login(&world, &hub_mock.origin(), &ollama.origin(), &["--model", "me/repo/a.gguf"]);
    hub.lock().unwrap().breaks = 1;
    hub.lock().unwrap().is_down = true;
    let interrupted = attempt().start();
    let part = world.state("local/downloads").join(&hub.lock().unwrap().sha256);
    eventually("half of it has come", || part.metadata().is_ok_and(|part| part.len() == 100_000));
    world.kill_daemon();
    interrupted.finish();

    let stderr = attempt().run().exits(1);
    ["still to come", "502", "run the command again"].iter().for_each(|part| assert_contains(&stderr, part));
    assert_eq!(downloads(&world), 0);
}

#[test]
fn a_model_that_does_not_import_load_or_stop_leaves_nothing() {
    let cases = [
        ("/api/create", None, "the import failed"),
        ("/api/chat", None, "if memory is short"),
        ("", Some(json!(["<s>", "</s>"])), "no chat template"),
    ];
    for (fails_at, vocabulary, problem) in cases {
        let ((hub, _), (mock, ollama), world) = (Hub::start("", b"weights".into()), Ollama::start(), World::empty());
        *ollama.lock().unwrap() = Ollama { fails_at, vocabulary, ..Ollama::default() };
        let stderr = login(&world, &hub.origin(), &mock.origin(), &["--model", "me/repo/a.gguf"]).run().exits(1);
        assert_contains(stderr, problem);
        assert_eq!((downloads(&world), ollama.lock().unwrap().created.len()), (0, 0), "{problem}");
        assert!(!world.path("agentd/config.toml").exists());
    }
}

#[test]
fn a_file_without_a_template_gets_the_one_that_its_vocabulary_calls_for() {
    for can_think in [false, true] {
        let ((mock, ollama), world) = (Ollama::start(), World::empty());
        let tokens = ["<|im_start|>", "<|im_end|>", if can_think { "<think>" } else { "a" }];
        ollama.lock().unwrap().vocabulary = Some(json!(tokens));
        world.write("work/bare.gguf", "GGUF and so on");
        login(&world, &mock.origin(), &mock.origin(), &["--model", "bare.gguf"]).run().ok();
        let model = ollama.lock().unwrap().created.pop().unwrap();
        assert_eq!(model["parameters"]["stop"], json!(["<|im_start|>", "<|im_end|>"]));
        assert_eq!(model["template"].as_str().unwrap().contains("<think>"), can_think);
    }
}

#[test]
fn a_namesake_in_the_users_own_ollama_is_neither_replaced_nor_removed() {
    let ((mock, ollama), world) = (Ollama::start(), World::empty());
    ollama.lock().unwrap().created = vec![json!({"model": "mine"})];
    world.write("work/mine.gguf", "GGUF and so on");
    let attempt = || login(&world, &mock.origin(), &mock.origin(), &["--model", "mine.gguf"]).run();
    ollama.lock().unwrap().fails_at = "/api/chat";
    attempt().exits(1);
    ollama.lock().unwrap().fails_at = "";
    assert_contains(attempt().exits(0), "is local/mine-2");
    assert_eq!(ollama.lock().unwrap().created[0], json!({"model": "mine"}));
}

#[test]
fn an_interrupted_login_ends_the_converter() {
    let ((hub, _), (ollama, _), world) =
        (Hub::start("HuggingFaceTB", b"weights".into()), Ollama::start(), World::empty());
    let marker = format!("600.{}", std::process::id());
    let path = install_script(&world, "llama-convert-hf-to-gguf", &format!("sleep {marker}; exit 1"));
    let running = login(&world, &hub.origin(), &ollama.origin(), &[]).env("PATH", path).start();
    eventually("it runs", || processes_matching(&marker) == 1);
    running.signal(rustix::process::Signal::INT);
    eventually("it has ended", || processes_matching(&marker) == 0);
}

#[test]
fn safetensors_in_shards_are_found_by_their_index() {
    let index = json!({"weight_map": {"a": "one.safetensors", "b": "two.safetensors", "c": "one.safetensors"}});
    let ((hub, _), (mock, ollama), world) = (Hub::start("", index.to_string().into()), Ollama::start(), World::empty());
    login(&world, &hub.origin(), &mock.origin(), &["--model", "me/sharded"]).run().ok();
    let model = ollama.lock().unwrap().created.pop().unwrap();
    let shards = model["files"].as_object().unwrap().keys().filter(|name| name.ends_with(".safetensors"));
    assert_eq!(Vec::from_iter(shards), ["one.safetensors", "two.safetensors"]);
}

#[test]
fn where_the_hub_has_no_gguf_file_llama_cpps_converter_makes_one() {
    let ((hub, _), (mock, ollama), world) =
        (Hub::start("HuggingFaceTB/SmolLM3", b"weights".into()), Ollama::start(), World::empty());
    let attempt = |script| {
        let path = install_script(&world, "llama-convert-hf-to-gguf", script);
        login(&world, &hub.origin(), &mock.origin(), &["--model", "smollm3-3b"]).env("PATH", path).run()
    };
    assert_contains(attempt("echo 'No module named torch' >&2; exit 1").exits(1), "No module named torch");
    assert_eq!(downloads(&world), 0);
    assert_contains(attempt(r#"{ printf GGUF; cat "$1/model.safetensors"; } > "$5""#).exits(0), "Ready.");
    assert!(ollama.lock().unwrap().blobs.values().eq([b"GGUFweights"]));
    assert_eq!(downloads(&world), 0);
}

#[test]
fn a_model_that_only_chats_keeps_its_login_and_its_replies_are_bounded() {
    let ((hub, _), (mock, ollama), world) = (Hub::start("", b"weights".into()), Ollama::start(), World::empty());
    ollama.lock().unwrap().only_chats = true;
    let stderr = login(&world, &hub.origin(), &mock.origin(), &["--model", "me/repo/a.gguf"]).run().exits(0);
    assert_contains(&stderr, "It can only chat.");
    assert_lacks(&stderr, "Ready");
    assert_eq!(world.send("c", "Hello"), "Hello\n");
    let chat = ollama.lock().unwrap().chats.pop().unwrap();
    assert_eq!([&chat["format"], &chat["options"]["num_predict"]], [&Value::Null, &json!(2048)]);
}

#[test]
fn a_model_that_cannot_be_had_gives_way_to_a_smaller_one() {
    let ((hub, _), (ollama, _), world) = (Hub::start("135M", b"weights".into()), Ollama::start(), World::empty());
    let stderr = login(&world, &hub.origin(), &ollama.origin(), &[]).run().exits(0);
    ["Passing over qwen3-4b", "Passing over smollm3-3b", "Passing over smollm2-1.7b", "is local/smollm2-135m"]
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
    assert_eq!(chat["options"], json!({"num_ctx": 6000, "num_predict": 1500, "num_thread": 1}));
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
    world.write("work/page.gguf", "<html>Not found</html>");
    for (model, problem) in [
        ("nonsense", "is no model"),
        ("a/../b.gguf", "is no model"),
        ("/nowhere.gguf", "neither a GGUF file"),
        ("page.gguf", "neither a GGUF file"),
    ] {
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
