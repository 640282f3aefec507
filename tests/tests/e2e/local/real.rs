//! A real Ollama and a real, tiny model. `contrib/check --real` installs both and names them in the environment.

use std::{env, fs};

use agentd_tests::*;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use super::{Hub, login};

const WINDOW: u64 = 2048;

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run contrib/check --real"))
}

/// The hub's file is the test model, whichever is asked for. `more` continues the provider's table.
fn signed_in(model: &str, more: &str) -> World {
    let (world, (hub, _)) = (World::empty(), Hub::start("", fs::read(variable("AGENTD_TEST_GGUF")).unwrap()));
    let options = "{ num_thread = 1, temperature = 0, num_predict = 30 }";
    world.configure(&format!("[providers.local]\noptions = {options}\n{more}"));
    login(&world, &hub.origin(), &variable("AGENTD_TEST_OLLAMA"), &["--model", model]).run().ok();
    world
}

/// The server, its watcher and its runners, with their command lines. All have its home in their environment.
fn processes(world: &World) -> Vec<(Pid, String)> {
    let home = format!("HOME={}", world.state("local").display());
    let ours = |process: fs::DirEntry| {
        let read = |file| Some(String::from_utf8_lossy(&fs::read(process.path().join(file)).ok()?).into_owned());
        read("environ").filter(|environment| environment.contains(&home))?;
        Some((Pid::from_raw(process.file_name().to_str()?.parse().ok()?)?, read("cmdline")?))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(ours).collect()
}

/// The tiny model may ramble on to the limit, which is still an answer.
fn answers(world: &World, facts: &str) {
    let sent =
        world.ctl(&["send", "-c", "c", &format!("{facts}What is the capital of France? Answer in one word.")]).run();
    assert!(!sent.stdout.trim().is_empty() && (sent.code == 0 || sent.stderr.contains("output limit")), "{sent:?}");
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_comes_back_after_dying_and_outlives_neither_its_use_nor_the_daemon() {
    let world = signed_in(&variable("AGENTD_TEST_GGUF"), "");
    assert_contains(world.ctl(&["doctor"]).run().ok(), "it answers");
    let running = processes(&world);
    assert!(running.iter().any(|(_, line)| line.contains("runner")), "{running:?}");
    kill_process(running.iter().find(|(_, line)| line.ends_with("ollama\0serve\0")).unwrap().0, Signal::KILL).unwrap();
    eventually("its runner has gone too", || processes(&world).is_empty());
    answers(&world, "");

    world.kill_daemon();
    eventually("it has died with the daemon", || processes(&world).is_empty());
    world.configure(&world.read("agentd/config.toml").replace("options =", "keep_alive_secs = 1\noptions ="));
    answers(&world, "");
    eventually("it has stopped for idleness", || processes(&world).is_empty());
    assert!(world.daemon_pid().is_some());
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_is_never_reached_through_the_proxy_for_downloads() {
    let proxy = Mock::answering("unused").with_front(|_| panic!("the proxy was asked"));
    answers(&signed_in(&variable("AGENTD_TEST_GGUF"), &format!("proxy = {:?}", proxy.origin())), "");
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_renders_a_whole_prompt_by_the_template_of_each_built_in_model() {
    let tool = json!({"type": "function", "function": {"name": "shell", "description": "Run \"it\"", "parameters": {
        "type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"],
    }}});
    let call = json!({"name": "shell", "arguments": {"command": "echo \"a\""}});
    let messages = json!([
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [{"function": call}]},
        {"role": "tool", "content": "a"},
    ]);
    for model in ["qwen3-4b", "smollm3-3b"] {
        let world = signed_in(model, "");
        let request = json!({"model": model, "messages": messages, "tools": [tool], "_debug_render_only": true});
        let log = fs::read_to_string(world.state("logs/ollama.log")).unwrap();
        let address = log.split_once("Listening on ").unwrap().1.split(' ').next().unwrap();
        let mut curl = world.command("curl");
        let answer = curl.args(["-sS", "-d", &request.to_string(), &format!("http://{address}/api/chat")]).run().json();
        let prompt = answer["_debug_info"]["rendered_template"].as_str().unwrap();

        let json_in = |start: &str, end: &str| -> Value {
            serde_json::from_str(prompt.rsplit_once(start).unwrap().1.split_once(end).unwrap().0).unwrap()
        };
        assert_eq!(json_in("<tools>", "</tools>"), tool);
        assert_eq!(json_in("<tool_call>", "</tool_call>"), call);
        assert!(prompt.starts_with("<|im_start|>system\nBe brief.\n"), "{prompt}");
        assert_contains(prompt, "<|im_end|>\n<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n");
        let end = "<tool_response>\na\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n";
        assert!(prompt.ends_with(end), "{prompt}");
    }
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_runs_a_model_that_fails_the_trial_without_tools() {
    let world = World::empty();
    // No call can be written without these.
    world.configure("[providers.local]\noptions = { num_thread = 1, stop = [\"name\", \"ticket\", \"\\n\"] }");
    let (ollama, model) = (variable("AGENTD_TEST_OLLAMA"), variable("AGENTD_TEST_GGUF"));
    let said = world.ctl(&["login", "local", "--ollama", &ollama, "-m", &model]).run().exits(0);
    assert_contains(said, "It can only chat.");
    assert_contains(world.ctl(&["status"]).run().ok(), "chat only");
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_holds_even_the_tiniest_model_to_a_call() {
    let world = signed_in("me/repo/tiny.gguf", "models.tiny.quirks.tools = \"none\"");
    world.configure(&world.read("agentd/config.toml").replace("\"none\"", "\"guided\""));
    world.write("work/note.txt", "banana\n");
    world.ctl(&["send", "-c", "c", "--max-steps", "1", "Show note.txt with cat."]).run().exits(5);
    assert_eq!(world.entries("c", "tool_result").len(), 1, "{:?}", world.log("c"));
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_keeps_nothing_of_a_damaged_file_and_replaces_a_model_only_by_one_that_loads() {
    let world = signed_in("me/repo/cut.gguf", "");
    let blobs = || world.state("local/models/blobs").read_dir().unwrap().count();
    let before = blobs();
    let whole = fs::read(variable("AGENTD_TEST_GGUF")).unwrap();
    for bytes in [1000, whole.len() / 2] {
        world.write("work/cut.gguf", &whole[..bytes]);
        let said = world.ctl(&["login", "local", "--ollama", &variable("AGENTD_TEST_OLLAMA"), "-m", "cut.gguf"]).run();
        assert_contains(said.exits(1), "download it again");
        assert_eq!(blobs(), before);
    }
    answers(&world, "");
    world.write("work/cut.gguf", whole);
    assert_contains(world.ctl(&["login", "local", "-m", "cut.gguf"]).run().exits(0), "is local/cut.");
    assert_lacks(world.ctl(&["models"]).run().ok(), "cut-2");
}

#[test]
#[ignore = "needs Ollama"]
fn ollama_keeps_answering_past_its_window_and_never_cuts_a_prompt() {
    let world = signed_in(&variable("AGENTD_TEST_GGUF"), &format!("context_window = {WINDOW}"));
    let mut said = 0;
    for turn in 0.. {
        let facts: String =
            (0..20).map(|fact| format!("Box {turn}-{fact} holds {} apples. ", turn * 31 + fact)).collect();
        answers(&world, &facts);
        said += mock::count_tokens(&facts) as u64;
        if said > 3 * WINDOW {
            break;
        }
    }
    let (replies, compactions) = (world.entries("c", "reply"), world.entries("c", "compaction").len());
    let largest = replies.iter().map(|reply| reply["usage"]["input_tokens"].as_u64().unwrap()).max().unwrap();
    assert!(compactions >= 3 && largest < WINDOW, "{compactions} compactions, {largest} tokens");
    assert_lacks(fs::read_to_string(world.state("logs/ollama.log")).unwrap(), "truncating");
    println!(
        "{} answers to {said} tokens, {compactions} compactions, at most {largest} tokens a prompt",
        replies.len()
    );
}
