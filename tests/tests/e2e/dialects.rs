//! One table of conversations through every dialect, and what is particular to each.

mod guided;
mod lean;
mod quirks;
mod repairs;
mod waiting;

use agentd_tests::*;
use serde_json::{Value, json};

/// One pixel.
pub const PNG: &[u8] = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x01\0\0\0\x01\x08\0\0\0\0:~\x9bU\0\0\0\nIDATx\x9cc`\0\0\0\x02\0\x01H\xaf\xa4q\0\0\0\0IEND\xaeB`\x82";

const WINDOW: usize = 6000;

/// A model that does as the last message of the user says, whatever the dialect.
fn scripted() -> Mock {
    let has_broken_off = std::sync::atomic::AtomicBool::new(false);
    let script = move |request: &Request| {
        let asked =
            request.messages().iter().rposition(|message| message.role == "user" && message.text.contains("CASE "));
        let Some(asked) = asked.filter(|_| !request.is_summary()) else { return Reply::text("A summary.") };
        let case = request.messages()[asked].text.rsplit("CASE ").next().unwrap().split_whitespace().next().unwrap();
        let results: Vec<_> = request.messages()[asked..].iter().filter(|message| message.role == "tool").collect();
        let outputs = || results.iter().map(|result| result.text.lines().next().unwrap()).collect::<Vec<_>>().join(" ");
        match (case, results.len()) {
            ("text", _) => Reply::text("Привет, 世界."),
            ("parallel", 0) => Reply::text("Both.").and_shell("echo a").and_shell("echo b"),
            ("parallel", 1) => Reply::shell("echo b"),
            ("reasoning", 0) => Reply::shell("echo c").reasoning("First this."),
            ("parallel" | "reasoning", _) => Reply::text(&outputs()).reasoning("So."),
            ("image", _) if request.texts("image").iter().any(|image| image.contains("iVBORw0KGgo")) => {
                Reply::text("seen")
            }
            ("image", _) => Reply::text(if request.api == Api::Gigachat { "seen" } else { "missed" }),
            ("overflow", _) if request.text().contains("A summary.") => Reply::text("fits"),
            ("overflow", _) => Reply::shell("seq 1000").reasoning("More."),
            ("filter", _) => Reply::text("I cannot").filtered(),
            ("cut", _) if !has_broken_off.fetch_xor(true, std::sync::atomic::Ordering::Relaxed) => {
                Reply::text("Half").and_shell("touch ran").broken_off()
            }
            _ => Reply::text("whole"),
        }
    };
    Mock::start(script).with_window(WINDOW)
}

/// Each case's arguments, exit code and answer.
const CASES: [(&[&str], i32, &str); 8] = [
    (&["CASE text"], 0, "Привет, 世界.\n"),
    (&["CASE parallel"], 0, "a b\n"),
    (&["CASE reasoning"], 0, "c\n"),
    (&["CASE image", "-f", "../dot.png"], 0, "seen\n"),
    (&["CASE filter"], 4, ""),
    (&["CASE cut"], 0, "whole\n"),
    (&["CASE overflow"], 0, "fits\n"),
    (&["CASE reasoning"], 0, "c\n"),
];

fn world_with(mock: &Mock) -> World {
    let world = World::empty();
    world.write("dot.png", PNG);
    world.configure(&Api::EVERY.map(|api| mock.provider_table(&format!("via-{}", api.name()), api)).concat());
    world
}

/// The window is not configured, so the provider has to refuse a request before it is known.
#[track_caller]
fn assert_only_overflows(mock: &Mock) {
    let refusals = mock.take_refusals();
    assert!(
        !refusals.is_empty() && refusals.iter().all(|refusal| refusal.contains(&WINDOW.to_string())),
        "{refusals:?}"
    );
}

#[test]
fn every_dialect_holds_the_same_conversation() {
    for api in Api::EVERY {
        let mock = scripted();
        let world = world_with(&mock);
        for (arguments, code, answer) in CASES {
            let sent = world.ctl(&["send", "-c", "c", "-m", &format!("via-{}/m", api.name())]).args(arguments).run();
            assert_eq!((sent.code, sent.stdout.as_str()), (code, answer), "{api:?} {arguments:?}: {}", sent.stderr);
        }
        assert!(!world.path("work/ran").exists());
        assert_only_overflows(&mock);
    }
}

#[test]
fn the_provider_can_change_at_every_step() {
    let mock = scripted();
    let world = world_with(&mock);
    let mut models = Api::EVERY.map(|api| format!("via-{}/m", api.name())).into_iter().cycle();
    for (arguments, code, answer) in CASES {
        let mut step = |verb: &[&str]| world.ctl(verb).args(["--max-steps", "1", "-m", &models.next().unwrap()]).run();
        let mut sent = step(&[&["send", "-c", "c"], arguments].concat());
        while sent.code == 5 {
            sent = step(&["resume", "c"]);
        }
        assert_eq!((sent.code, sent.stdout.as_str()), (code, answer), "{arguments:?}: {}", sent.stderr);
    }
    assert_only_overflows(&mock);
}

#[test]
fn any_split_of_any_stream_gives_the_same_items() {
    let reply = Reply::text("Смотрю 🦀").and_shell("echo 'ё'").reasoning("Хм.");
    for api in Api::EVERY {
        let (reply, random) = (reply.clone(), std::sync::Mutex::new(fastrand::Rng::with_seed(7)));
        let mock = Mock::start(move |_| reply.clone().in_chunks_of(random.lock().unwrap().usize(1..40)));
        let world = World::with(&mock, api, "");
        world.ctl(&["send", "-c", "c", "--max-steps", "12", "go"]).run().exits(5);
        for reply in world.entries("c", "reply") {
            let parts = reply["parts"]
                .as_array()
                .unwrap()
                .iter()
                .map(|part| part.get("text").unwrap_or(&part["arguments"]).as_str().unwrap());
            assert_eq!(parts.collect::<Vec<_>>(), ["Хм.", "Смотрю 🦀", r#"{"command":"echo 'ё'"}"#], "{api:?}");
        }
    }
}

#[test]
fn effort_a_schema_and_serial_calls_are_asked_for_in_each_dialects_words() {
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": false});
    let cases = [
        (Api::Responses, "/reasoning/effort", "/text/format/schema", Some(("/parallel_tool_calls", false))),
        (Api::Chat, "/reasoning_effort", "/response_format/json_schema/schema", Some(("/parallel_tool_calls", false))),
        (
            Api::Messages,
            "/output_config/effort",
            "/output_config/format/schema",
            Some(("/tool_choice/disable_parallel_tool_use", true)),
        ),
        (Api::Gigachat, "/reasoning_effort", "/response_format/schema", None),
    ];
    for (api, effort, format, serial) in cases {
        let mock = Mock::answering("{\"n\": 1}");
        let world = World::with(&mock, api, "models.\"wide-*\".quirks.parallel_calls = true");
        world.write("schema.json", schema.to_string());
        let sent = |arguments: &[&str], pointer: &str| {
            world.ctl(&["send", "go"]).args(arguments).run().ok();
            mock.last_step().json().pointer(pointer).cloned()
        };
        assert_eq!((sent(&[], effort), sent(&["--effort", "high"], effort)), (None, Some(json!("high"))));
        assert_eq!(
            sent(&["--schema", "../schema.json", "--no-tools"], format).unwrap()["properties"],
            schema["properties"]
        );
        if let Some((pointer, value)) = serial {
            assert_eq!((sent(&[], pointer), sent(&["-m", "mock/wide-1"], pointer)), (Some(json!(value)), None));
        }
    }
}

#[test]
fn thinking_goes_back_while_all_before_it_is_unchanged_and_never_after_a_rewrite() {
    let mock = Mock::start(|request| match request.last().role {
        _ if request.is_summary() => Reply::text("A summary."),
        "tool" => Reply::text(&"done ".repeat(200)).reasoning("So.").cached(100),
        _ => Reply::shell("true").reasoning("Hm."),
    });
    let world = World::with(&mock, Api::Messages, "");
    let thoughts =
        || mock.last_step().items().iter().filter(|message| message["content"][0]["type"] == "thinking").count();
    world.send("c", "one");
    world.stop_daemon();
    world.send("c", "two");
    assert_eq!(thoughts(), 3);
    let request = mock.last_step();
    assert_eq!(
        [&request.json()["cache_control"], &request.json()["system"][0]["cache_control"]],
        [&json!({"type": "ephemeral"}); 2]
    );
    let usage = &world.entries("c", "reply")[3]["usage"];
    assert_eq!((&usage["input_tokens"], &usage["cached_tokens"]), (&json!(request.tokens), &json!(100)));

    world.ctl(&["compact", "c"]).run().ok();
    world.send("c", "three");
    assert_eq!((thoughts(), mock.last_step().texts("assistant").is_empty()), (1, false));
    assert_eq!(world.entries("c", "retry"), [Value::Null; 0]);
}

#[test]
fn pings_are_not_progress() {
    let pings = "event: ping\ndata: {\"type\":\"ping\"}\n\n".repeat(3);
    let mock = Mock::replying([Reply::raw(pings).paused_by(&Gate::default()), Reply::text("ok")]);
    let world = World::with(&mock, Api::Messages, "idle_timeout_secs = 1");
    assert_contains(world.ctl(&["send", "hi"]).run().exits(0), "nothing came for 1 s");
}

#[test]
fn the_native_shell_runs_its_commands_in_order_and_gets_one_output_for_each() {
    let commands =
        json!({"commands": ["echo a > f; exit 3", "cat f", "sleep 60"], "timeout_ms": 1500, "max_output_length": 500});
    let mock = Mock::replying([
        Reply::shell("echo other"),
        Reply::text("ok"),
        Reply::call("shell", &commands).reasoning("Hm."),
        Reply::text("ok"),
    ]);
    let world = World::with(&mock, Api::Responses, "models.native.quirks.native_shell = true");
    world.send("c", "one");
    world.ctl(&["send", "-c", "c", "-m", "mock/native", "two"]).run().ok();

    let request = mock.last_step();
    assert_eq!(request.tools()[0], json!({"type": "shell", "environment": {"type": "local"}}));
    let [.., call, output] = request.items() else { panic!() };
    assert_eq!((&call["action"], &output["max_output_length"]), (&commands, &json!(500)));
    let outcomes: Vec<_> = output["output"].as_array().unwrap().iter().map(|output| &output["outcome"]).collect();
    let exit = |code| json!({"type": "exit", "exit_code": code});
    assert_eq!(
        (outcomes, &output["output"][1]["stdout"]),
        (vec![&exit(3), &exit(0), &json!({"type": "timeout"})], &json!("a\n"))
    );
    assert_eq!(request.items()[1]["action"]["commands"], json!(["echo other"]));

    world.ctl(&["send", "-c", "c", "-m", "mock/m", "three"]).run().ok();
    assert_lacks(mock.last_step().json().to_string(), "shell_call");
}

#[test]
fn a_response_that_fills_its_limit_is_cut_whatever_its_status() {
    let mock = Mock::answering("Once");
    let world = World::with(&mock, Api::Responses, "quirks.max_output_tokens = 2");
    assert_contains(world.ctl(&["send", "hi"]).run().stderr, "output limit");
}

#[test]
fn cumulative_snapshots_with_no_type_are_a_stream_too() {
    let snapshot = |status, text| json!({"response": {"status": status, "output": [{"type": "message", "content": [{"type": "output_text", "value": text}]}]}});
    let mock = Mock::replying([Reply::events([
        snapshot("in_progress", "Сбор"),
        snapshot("in_progress", "Сборка"),
        snapshot("completed", ""),
    ])]);
    assert_eq!(World::new(&mock).send("c", "hi"), "Сборка\n");
}
