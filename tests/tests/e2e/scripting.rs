//! What scripts rely on: stdout, stdin, events, exit codes and signals.

mod recipes;

use std::{thread, time::Duration};

use agentd_tests::*;
use rustix::process::Signal;
use serde_json::json;

#[test]
fn stdout_holds_only_the_answer() {
    for api in Api::ALL {
        let mock = Mock::replying([Reply::text("Let me look.").and_shell("echo found"), Reply::text("The answer.")]);
        let world = World::with(&mock, api, "");
        let sent = world.ctl(&["send", "-c", "work", "hi"]).run();
        assert_eq!((sent.code, sent.stdout.as_str()), (0, "The answer.\n"));
        assert_eq!(sent.stderr, "conversation work\nLet me look.\n$ echo found\nfound\n");
        assert_eq!(mock.last_step().texts("tool"), ["found\n[exit code 0]"]);
    }
}

#[test]
fn json_mode_prints_events_as_they_happen_and_ends_with_the_result() {
    let gate = Gate::default();
    let mock = Mock::replying([
        Reply::shell("echo out").usage(Some(100)),
        Reply::text("Done.").usage(Some(200)).paused_by(&gate),
    ]);
    let world = World::new(&mock);
    let mut send = world.ctl(&["send", "--json", "-c", "j", "hi"]).start();
    assert!("Done.".starts_with(send.wait_for_event("text_delta")["text"].as_str().unwrap()));
    gate.open();
    let mut events = send.finish().events();

    let seqs: Vec<_> = events.iter().filter_map(|event| event["seq"].as_u64()).collect();
    assert_eq!(seqs, (1..=world.log("j").len() as u64).collect::<Vec<_>>());
    let text: String = events
        .iter()
        .filter(|event| event["type"] == "text_delta")
        .map(|event| event["text"].as_str().unwrap())
        .collect();
    assert_eq!(text, "Done.");
    let mut last = events.pop().unwrap();
    last.as_object_mut().unwrap().retain(|key, _| key != "time" && key != "seq");
    let usage = json!({"input_tokens": 300, "cached_tokens": 0, "output_tokens": 8});
    assert_eq!(
        last,
        json!({"type": "turn_finished", "conversation": "j", "turn": 1, "status": "completed", "text": "Done.", "usage": usage, "denied": []})
    );
}

#[test]
fn json_mode_ends_with_one_result_also_when_nothing_was_sent() {
    let mock = Mock::answering("unused");
    let world = World::with(&mock, Api::Chat, "auth.kind = \"api-key\"");
    let cases: [(&[&str], _, _); 4] = [
        (&["hi"], 3, "login_needed"),
        (&["-m", "nowhere/m", "hi"], 2, "invalid"),
        (&[], 2, "invalid"),
        (&["-C", "absent", "hi"], 2, "invalid"),
    ];
    for (arguments, code, status) in cases {
        let sent = world.ctl(&["send", "--json", "-c", "x"]).args(arguments).run();
        let results: Vec<_> = sent.events().into_iter().skip_while(|event| event["type"] != "turn_finished").collect();
        assert_eq!((sent.code, results.len()), (code, 1), "{sent:?}");
        assert_eq!((&results[0]["status"], &results[0]["conversation"]), (&json!(status), &json!("x")));
    }
    for verb in ["send", "resume", "attach"] {
        let misspelt = world.ctl(&[verb, "--json", "--no-such-flag"]).run();
        assert_eq!((misspelt.code, &misspelt.events()[0]["type"]), (2, &json!("turn_finished")));
    }
    assert_eq!(world.ctl(&["search", "send", "--json", "--no-such-flag"]).run().stdout, "");
    assert!(mock.requests().is_empty());
}

#[test]
fn each_cause_has_its_exit_code() {
    let cases = [
        (Reply::error(400, "bad", "Unknown parameter"), 1, "failed", "Unknown parameter"),
        (Reply::error(503, "overloaded", "Try later"), 1, "failed", "Try later"),
        (Reply::error(401, "invalid_api_key", "Bad key"), 3, "login_needed", "agentctl login mock"),
        (Reply::error(429, "insufficient_quota", "No credit"), 4, "quota", "No credit"),
        (Reply::text("I will").filtered(), 4, "content_filter", "content filter"),
        (Reply::shell("true"), 5, "step_limit", "agentctl resume"),
        (Reply::text("Half").cut_at_the_output_limit(), 5, "output_limit", "output limit"),
    ];
    for api in Api::ALL {
        let world = World::empty();
        for (reply, code, status, advice) in cases.clone() {
            let mock = Mock::replying([reply]);
            world.use_mock(&mock, api, "max_retries = 0");
            let sent = world.ctl(&["send", "--json", "--max-steps", "2", "hi"]).run();
            assert_eq!(sent.events().pop().unwrap()["status"], status);
            assert_contains(sent.exits(code), advice);
        }
    }
}

#[test]
fn piped_input_is_joined_to_the_prompt_however_it_was_saved() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    let utf16: Vec<u8> = "\u{feff}привет".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for input in ["привет".as_bytes(), "\u{feff}привет".as_bytes(), &utf16] {
        world.ctl(&["send", "review"]).run_with_stdin(input).ok();
        assert_eq!(mock.last_step().last().text, "review\n\nпривет");
    }
    assert_contains(world.ctl(&["send", "review"]).run_with_stdin(b"caf\xe9").exits(0), "not all UTF-8");
    assert_contains(world.ctl(&["send"]).run_with_stdin(b"\x89PNG\0\0").exits(2), "not text");
    assert_contains(world.ctl(&["send"]).run_with_stdin(vec![b'a'; 33 << 20]).exits(2), "32 MiB");
}

#[test]
fn a_silent_stdin_is_waited_for_aloud_unless_told_not_to() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    let mut send = world.ctl(&["send", "review"]).start_with_open_stdin();
    assert_contains(send.wait_for("waiting for stdin"), "-n");
    thread::sleep(Duration::from_secs(4));
    send.write(b"late input");
    send.finish().ok();
    assert_eq!(mock.last_step().last().text, "review\n\nlate input");

    world.ctl(&["send", "-n", "review"]).start_with_open_stdin().wait_for("ok");
}

#[test]
fn a_large_answer_arrives_whole_and_a_closed_pipe_is_no_error() {
    let answer: String = (0..100_000).map(|line| format!("line {line}\n")).collect();
    let mock = Mock::answering(&answer);
    let world = World::new(&mock);
    assert!(world.script("agentctl send hi | dd bs=512 status=none").run().ok() == answer);
    for script in
        ["agentctl send -c a hi | head -n 1", "agentctl send --json hi | head -n 1", "agentctl show a | head -n 1"]
    {
        let stderr = world.script(&format!("set -o pipefail; {script}")).run().exits(0);
        assert_lacks(stderr, "agentctl:");
    }
}

#[test]
fn a_signal_cancels_the_turn_with_its_processes() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    for signal in [Signal::INT, Signal::TERM] {
        let mut send = world
            .ctl(&["send", "-c", "c", "--json", "setsid sleep 7001$((5)) & echo started; sleep 7001$((5))"])
            .start();
        send.wait_for_event("output_delta");
        send.signal(signal);
        let sent = send.finish();
        assert_eq!((sent.code, &sent.events().pop().unwrap()["status"]), (130, &json!("cancelled")));
        assert_eq!(processes_matching("70015"), 0);
    }
    assert_eq!(world.send("c", "echo next"), "next\n[exit code 0]\n");
    assert_contains(mock.last_step().texts("tool")[0], "started\n[cancelled");
    assert_contains(mock.last_step().text(), "The user cancelled");
}

#[test]
fn a_turn_outlives_its_client_and_any_number_attach_to_it() {
    let gate = Gate::default();
    let mock = Mock::replying([Reply::text("Still here.").paused_by(&gate)]);
    let world = World::new(&mock);
    let mut send = world.ctl(&["send", "-c", "c", "--json", "hi"]).start();
    send.wait_for_event("text_delta");
    send.signal(Signal::HUP);
    send.finish();

    let [mut leaver, mut stayer] = [0, 1].map(|_| world.ctl(&["attach", "c", "--json"]).start());
    leaver.wait_for_event("text_delta");
    leaver.signal(Signal::INT);
    leaver.finish();
    assert_eq!(stayer.wait_for_event("text_delta")["text"], "Still here.");
    gate.open();
    assert_eq!(stayer.finish().events().pop().unwrap()["status"], "completed");
    assert_eq!(world.ctl(&["attach", "c"]).run().ok(), "Still here.\n");
}

#[test]
fn detach_prints_the_name_and_cancel_keeps_the_text_so_far() {
    let mock = Mock::replying([Reply::text("Half a thought").paused_by(&Gate::default()), Reply::text("A whole one.")]);
    let world = World::new(&mock);
    let name = world.ctl(&["send", "--detach", "hi"]).run().ok();
    let name = name.trim();
    let mut attach = world.ctl(&["attach", name, "--json"]).start();
    attach.wait_for("thought");
    assert_eq!(world.list()[0]["status"], "running");

    world.ctl(&["cancel", name]).run().ok();
    attach.finish().exits(130);
    assert_contains(world.ctl(&["show", name]).run().ok(), "Half a thought\n[cut short]");
    assert_eq!(world.ctl(&["resume", name]).run().ok(), "A whole one.\n");
    assert_eq!(mock.last_step().last().text, "hi");
    assert_contains(world.ctl(&["resume", name]).run().exits(2), "no unfinished turn");
}

#[test]
fn a_key_makes_a_send_run_once() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let send = || world.ctl(&["send", "--key", "nightly", "echo run >> runs; cat runs"]);
    let together: Vec<_> = (0..4).map(|_| send().start()).collect();
    together.into_iter().for_each(|send| assert_eq!(send.finish().ok(), "run\n[exit code 0]\n"));
    world.stop_daemon();
    assert_eq!(send().run().ok(), "run\n[exit code 0]\n");
    assert_eq!((world.read("work/runs").as_str(), world.list().len()), ("run\n", 1));
    assert_contains(world.ctl(&["send", "--key", "nightly", "something else"]).run().exits(2), "another request");
}

#[test]
fn a_terminal_gets_streamed_text_with_its_control_characters_spelt_out() {
    let gate = Gate::default();
    let mock = Mock::replying([
        Reply::shell(r"printf '\033]0;title\007'"),
        Reply::text("\x1b[2Jfirst\nsecond").paused_by(&gate),
    ]);
    let world = World::new(&mock);
    let mut send = world.script("NO_COLOR=1 script -qec 'agentctl send hi' /dev/null").start_with_open_stdin();
    send.wait_for("first");
    gate.open();
    send.wait_for("second");
    let screen = send.finish().ok();
    assert_contains(&screen, "\\u{1b}]0;title\\u{7}");
    assert_eq!(screen.matches("\\u{1b}[2Jfirst\r\nsecond\r\n").count(), 1, "{screen}");
    assert_lacks(&screen, "\x1b");
}

#[test]
fn a_failure_that_a_retry_mends_is_no_failure_and_a_first_send_prints_only_the_answer() {
    let overloaded = Reply::error(503, "overloaded", "Try later").header("retry-after", "0");
    let mock = Mock::replying([
        Reply::text("ok"),
        overloaded,
        Reply::shell(r"printf '\033[31mred'"),
        Reply::text("**Fine.**"),
    ]);
    let world = World::with(&mock, Api::Chat, "auth = { kind = \"command\", command = [\"/bin/echo\", \"token\"] }");
    world.ctl(&["login", "mock"]).run().ok();
    world.stop_daemon();
    let sent = world.ctl(&["send", "hi"]).env("TERM", "xterm").run();
    assert_eq!((sent.code, &*sent.stdout), (0, "**Fine.**\n"), "{}", sent.stderr);
    assert_contains(&sent.stderr, "trying again");
    assert_lacks(&sent.stderr, "\x1b");
}

#[test]
fn a_denial_is_said_at_once_and_an_empty_answer_after_it_is_no_success() {
    let asking = Reply::call("shell", json!({"command": "true", "outside_sandbox": true}));
    let mock = Mock::replying([asking, Reply::text("")]);
    let world = World::with(&mock, Api::Responses, "max_retries = 0");
    assert_contains(world.ctl(&["send", "hi"]).run().exits(1), "denied: run outside the sandbox");
}

#[test]
fn a_schema_holds_for_a_new_a_continued_and_a_resumed_turn() {
    let mock = Mock::start(|request| {
        let said = request.texts("user");
        match () {
            () if said.contains(&"stubborn") => Reply::text("No."),
            () if said.contains(&"sloppy") && request.texts("assistant").len() == 1 => Reply::text(r#"{"n": "one"}"#),
            () => Reply::text("```json\n{\"n\": 1}\n```"),
        }
    });
    let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]});
    for api in Api::ALL {
        let world = World::with(&mock, api, "");
        world.write("work/schema.json", format!("\u{feff}{schema}\r\n"));
        let send = |arguments: &[&str]| world.ctl(&["send", "--schema", "schema.json"]).args(arguments).run();
        assert_eq!(send(&["-c", "a", "hi"]).json(), json!({"n": 1}));
        assert_contains(mock.last_step().json().to_string(), "integer");
        assert_eq!(send(&["--continue", "sloppy"]).json(), json!({"n": 1}));
        assert_eq!(world.entries("a", "correction").len(), 1);
        assert_contains(world.send("a", "hi"), "```json");

        let broken = send(&["-c", "b", "--json", "stubborn"]);
        assert_eq!((broken.code, &broken.events().pop().unwrap()["status"]), (6, &json!("schema_mismatch")));
        assert_eq!(world.entries("b", "reply").len(), 3);
        world.ctl(&["resume", "b"]).run().exits(6);
    }
}

#[test]
fn a_faulty_flag_is_refused_before_anything_is_sent() {
    let mock = Mock::answering("unused");
    let world = World::new(&mock);
    world.write("work/yaml", "type: object");
    world.write("work/wrong", r#"{"type": "text"}"#);
    let cases = [
        ("--schema", "absent", "No such file"),
        ("--schema", "yaml", "not JSON"),
        ("--schema", "wrong", "schema"),
        ("--timeout", "0", "no limit"),
        ("--timeout", "soon", "--timeout"),
        ("--effort", "huge", "medium"),
    ];
    for (flag, value, complaint) in cases {
        assert_contains(world.ctl(&["send", flag, value, "hi"]).run().exits(2), complaint);
    }
    assert!(mock.requests().is_empty());
}

#[test]
fn flags_work_when_continuing_too() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("elsewhere/here", "");
    world.send("a", "true");
    let send = |arguments: &[&str]| world.ctl(&["send", "-c", "a"]).args(arguments).run();
    assert_eq!(send(&["-C", "../elsewhere", "--effort", "HIGH", "ls"]).ok(), "here\n[exit code 0]\n");
    assert_eq!(mock.last_step().json()["reasoning"]["effort"], "high");

    assert_contains(send(&["--timeout", "300ms", "sleep 7003$((1))"]).exits(5), "time");
    assert_eq!((processes_matching("70031"), &world.list()[0]["status"]), (0, &json!("timeout")));
    assert_eq!(world.send("a", "echo next"), "next\n[exit code 0]\n");
}

#[test]
fn no_tools_offers_none_for_its_turn() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    let offers_tools = |flags: &[&str]| {
        world.ctl(&["send", "-c", "a", "hi"]).args(flags).run().ok();
        mock.last_step().json()["tools"].as_array().is_some_and(|tools| !tools.is_empty())
    };
    assert_eq!([offers_tools(&["--no-tools"]), offers_tools(&[]), offers_tools(&["--no-tools"])], [false, true, false]);
}

#[test]
fn a_steer_is_heard_at_the_next_step_also_when_the_answer_was_being_written() {
    let gate = Gate::default();
    let mock = Mock::replying([Reply::text("In English.").paused_by(&gate), Reply::text("По-русски.")]);
    let world = World::new(&mock);
    let send = world.ctl(&["send", "-c", "a", "hi"]).start();
    mock.wait_for(|_| true);
    world.ctl(&["steer", "a", "in", "Russian"]).run().ok();
    gate.open();
    assert_eq!(send.finish().ok(), "По-русски.\n");
    assert_eq!(mock.last_step().texts("user"), ["hi", "in Russian"]);
    assert_contains(world.ctl(&["steer", "a", "late"]).run().exits(2), "no running turn");
}

#[test]
fn a_steer_that_a_cancelled_turn_never_heard_comes_before_the_next_message() {
    let mock = Mock::replying([Reply::text("Hm").paused_by(&Gate::default()), Reply::text("ok")]);
    let world = World::new(&mock);
    world.ctl(&["send", "--detach", "-c", "a", "first"]).run().ok();
    mock.wait_for(|_| true);
    world.script("agentctl steer a stale && agentctl cancel a").run().ok();
    world.send("a", "second");
    let step = mock.last_step();
    assert!(
        matches!(step.texts("user")[..], ["first", "stale", note, "second"] if note.contains("cancelled")),
        "{}",
        step.text()
    );
}

#[test]
fn list_says_what_a_parked_turn_waits_for() {
    let mock = Mock::replying([Reply::error(429, "insufficient_quota", "No credit")]);
    let world = World::new(&mock);
    world.ctl(&["send", "--json", "--wait", "1h", "hi"]).start().wait_for_event("parked");
    let reason = world.list()[0]["reason"].as_str().unwrap().to_owned();
    assert_contains(world.ctl(&["list"]).run().ok(), format!("[{reason}] hi"));
}

#[test]
fn what_a_turn_produced_is_named_on_stderr() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let sent = world.ctl(&["send", "-o", "out", "echo 1 > /mnt/data/result.txt"]).run();
    assert_eq!(sent.stdout, "[exit code 0]\n");
    assert_contains(sent.exits(0), format!("saved {} (2 ", world.path("work/out/result.txt").display()));
}

#[test]
fn each_verbs_help_starts_with_its_own_description() {
    let world = World::empty();
    let overview = world.ctl(&["--help"]).run().ok();
    let commands = overview.split("\n\n").find_map(|part| part.strip_prefix("Commands:\n")).unwrap();
    let verbs = commands.lines().filter_map(|line| line.strip_prefix("  ")?.split_once("  "));
    for (verb, description) in verbs.filter(|(verb, _)| !["", "help"].contains(verb)) {
        let help = world.ctl(&[verb, "--help"]).run().ok();
        assert!(help.starts_with(description.trim()), "{verb}: {help}");
    }
}

#[test]
fn a_mistake_is_answered_with_what_to_do() {
    let mock = Mock::answering("ok");
    let world = World::new(&mock);
    world.send("a", "hi");
    let cases = [
        ("agentctl 'fix the bug'", 2, "put `send` or `chat` before it"),
        ("agentctl diff", 0, "`a`, this folder's latest"),
        ("agentctl files get a", 0, "no files"),
        ("agentctl show a >/dev/full", 1, "cannot write to stdout"),
        (r"printf 'caf\351' | agentctl secret set KEY --host example.org", 2, "not UTF-8"),
    ];
    for (script, code, advice) in cases {
        assert_contains(world.script(script).run().exits(code), advice);
    }
}
