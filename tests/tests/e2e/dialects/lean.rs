//! The set-up for small models: what it is shown, what it may reply, and its tools.

use agentd_tests::*;
use serde_json::json;

use super::guided::{GUIDED, allowed, answer, call, shell};

const CALLS: [&str; 3] = ["shell", "edit", "write"];
const ANYTHING: [&str; 4] = ["shell", "edit", "write", "answer"];

#[test]
fn the_model_is_shown_the_named_files_after_a_start_that_every_workspace_shares() {
    let mock = Mock::replying([answer("ok")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    world.send("bare", "hello");
    let bare = mock.last_step();
    assert_eq!(allowed(&bare), ANYTHING);

    let settings: String = (0..100).map(|number| format!("option_{number} = {number}\n")).collect();
    world.write("work/conf/app.ini", settings + "max_depth = 3\n");
    world.write("work/test_sum.py", "import adder\n");
    world.write("work/lib/adder.py", "def add(): pass\n");
    world.write("work/Sales.CSV", "day,amount\n1,2\n");
    world.write("work/unrelated.txt", "not asked for");
    world.write("work/.env", "TOKEN=hunter2\n");
    world.write("work/AGENTS.md", "Be brief.");
    std::os::unix::fs::symlink(".env", world.path("work/link.txt")).unwrap();
    for sandbox in ["workspace", "off"] {
        let prompt = "See test_sum.py, Sales.CSV, .env, link.txt and max_depth in app.ini.";
        world.ctl(&["send", "--sandbox", sandbox, prompt]).run().ok();
        let step = mock.last_step();
        let (last, start) = step.messages().split_last().unwrap();
        assert_eq!(*start, bare.messages()[..start.len()]);
        assert_eq!(allowed(&step), CALLS);
        assert!(last.text.ends_with(prompt), "{}", last.text);
        for shown in
            ["Be brief.", "unrelated.txt", "import adder", "def add()", "$2 = amount", "option_2 =", "max_depth = 3"]
        {
            assert_contains(&last.text, shown);
        }
        for hidden in ["not asked for", "option_3 =", "hunter2"] {
            assert_lacks(&last.text, hidden);
        }
    }
}

#[test]
fn a_failure_is_followed_by_a_call_a_repeat_by_a_word_and_a_loop_by_the_answer() {
    let mock = Mock::start(|request| if allowed(request) == ["answer"] { answer("Stuck.") } else { shell("false") });
    let world = World::with(&mock, Api::Chat, GUIDED);
    assert_eq!(world.send("a", "hi"), "Stuck.\n");
    let steps = mock.steps();
    assert_eq!(steps.len(), 6);
    assert_eq!(allowed(&steps[1]), CALLS);
    assert_eq!(allowed(&steps[2]), ANYTHING);
    assert_contains(&steps[2].last().text, "already made this call");
    assert_eq!((&steps[0].json()["temperature"], &steps[0].json()["max_tokens"]), (&json!(0.0), &json!(2048)));
}

#[test]
fn neither_a_refusal_nor_a_steer_is_followed_by_a_forced_call() {
    let gate = Gate::default();
    let mock = Mock::replying([
        shell("echo x > .git/x"),
        answer("Refused."),
        shell("false").paused_by(&gate),
        answer("As you wish."),
    ]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    world.script("git init -q").run().ok();
    assert_eq!(world.send("a", "hi"), "Refused.\n");
    assert_eq!(allowed(&mock.last_step()), ANYTHING);

    let send = world.ctl(&["send", "-c", "a", "again"]).start();
    mock.wait_for(|request| request.step == 2);
    world.ctl(&["steer", "a", "just answer"]).run().ok();
    gate.open();
    assert_eq!(send.finish().ok(), "As you wish.\n");
    assert_eq!(allowed(&mock.last_step()), ANYTHING);
    assert!(mock.last_step().last().text.ends_with("just answer"));
}

#[test]
fn write_creates_a_file_but_does_not_shorten_one_and_undo_covers_it() {
    let write = |path, content| call("write", json!({"path": path, "content": content}));
    let append = call("edit", json!({"path": "list", "old": "", "new": "milk"}));
    let mock = Mock::replying([write("new/file", "text"), write("list", "milk"), append, answer("Done.")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    world.write("work/list", "eggs\r\nbread\r\n");
    assert_contains(world.ctl(&["send", "-c", "a", "hi"]).run().exits(0), "write new/file");
    assert_eq!([world.read("work/new/file"), world.read("work/list")], ["text\n", "eggs\r\nbread\r\nmilk\r\n"]);
    world.ctl(&["undo", "a"]).run().ok();
    assert_eq!(world.read("work/list"), "eggs\r\nbread\r\n");
}

#[test]
fn a_turn_that_a_crash_interrupts_is_shown_its_folder_once() {
    let mock = Mock::replying([answer("Lost.").paused_by(&Gate::default()), answer("Back.")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    world.ctl(&["send", "--detach", "-c", "a", "hi"]).run().ok();
    let first = mock.wait_for(|_| true);
    world.kill_daemon();
    world.ctl(&["resume", "a"]).run();
    assert_eq!(mock.wait_for(|request| request.step == 1).messages(), first.messages());
}

#[test]
fn the_look_at_the_folder_holds_no_credentials_even_with_no_sandbox() {
    let mock = Mock::replying([answer("ok")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    world.write("home/.config/gh/hosts.yml", "token: hunter2");
    world.write("home/.config/Secrets.yml", "token: hunter2");
    world.write("home/.config/app.yml", "colour: teal");
    world.ctl(&["send", "--sandbox", "off", "-C", "../home/.config", "See gh/hosts.yml and app.yml"]).run().ok();
    assert_contains(mock.last_step().text(), "teal");
    assert_lacks(mock.last_step().text(), "hunter2");
}

#[test]
fn the_examples_come_and_go_with_a_change_of_model() {
    let mock = Mock::start(|request| if allowed(request).is_empty() { Reply::text("ok") } else { answer("ok") });
    let world = World::with(&mock, Api::Chat, "models.small.quirks.tools = \"guided\"");
    for (model, is_lean) in [("mock/large", false), ("mock/small", true), ("mock/large", false)] {
        world.ctl(&["send", "-c", "a", "-m", model, "hi"]).run().ok();
        let text = mock.last_step().text();
        assert_eq!([text.contains("Hamlet"), text.contains("software engineer")], [is_lean, !is_lean], "{text}");
    }
}

#[test]
fn a_call_that_loops_or_runs_to_the_output_limit_is_not_made_and_a_second_ends_the_work() {
    let cut = Reply::text(r#"{"name": "shell", "arguments": {"command": "touch a b b b"#).cut_at_the_output_limit();
    let start = r#"{"name": "shell", "arguments": {"command": "touch a"#;
    let endless =
        Reply::deltas([start.to_owned() + &" --force".repeat(120), "\"}}".into()]).paused_by(&Gate::default());
    let mock = Mock::replying([endless, cut, answer("Too long.")]);
    let world = World::with(&mock, Api::Chat, GUIDED);
    assert_eq!(world.send("a", "hi"), "Too long.\n");
    assert_contains(&mock.steps()[1].last().text, "in parts");
    assert_eq!(allowed(&mock.last_step()), ["answer"]);
    assert!(!world.path("work/a").exists());
}
