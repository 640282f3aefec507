//! Long work: background commands, the `process` tool, and the container's limits.

use agentd_tests::*;
use serde_json::json;

use crate::recall::{call, relaying};

/// It also outlasts tokio's idle threads, whose end a parent-death signal would follow.
#[test]
fn a_long_command_returns_its_output_so_far_and_goes_on() {
    let mock = relaying();
    let world = World::new(&mock);
    world.script("mkfifo pipe").run().ok();
    let first = call(&world, "shell", json!({"command": "echo early; cat pipe; exit 4"}));
    assert!(first.starts_with("early\n[still running as process 1"), "{first}");
    world.write("work/pipe", "late\n");
    assert_eq!(call(&world, "process", json!({"id": 1, "wait_ms": 60_000})), "late\n[exit code 4]\n");
    assert_contains(call(&world, "process", json!({"id": 1})), "there is no process 1");
}

#[test]
fn a_background_command_that_ends_within_its_turn_can_be_read_in_the_next() {
    let start = Reply::call("shell", json!({"command": "echo $$ > pid; cat pipe", "background": true}));
    let outlast = Reply::shell("echo late > pipe; while kill -0 $(cat pid) 2> /dev/null; do sleep 0.01; done");
    let mock = Mock::replying([
        start,
        outlast,
        Reply::text("ok"),
        Reply::call("process", json!({"id": 1})),
        Reply::text("ok"),
    ]);
    let world = World::new(&mock);
    world.script("mkfifo pipe").run().ok();
    assert_eq!([world.send("c", "one"), world.send("c", "two")], ["ok\n"; 2]);
    assert_eq!(mock.last_step().last().text, "late\n[exit code 0]");
}

#[test]
fn a_background_command_takes_input_across_turns_until_it_is_stopped() {
    for mode in ["workspace", "off"] {
        let mock = relaying();
        let world = World::with(&mock, Api::Chat, &format!("[sandbox]\nmode = {mode:?}"));
        let background = |command: &str| call(&world, "shell", json!({"command": command, "background": true}));
        assert_contains(background("while read -r line; do echo \"got $line\"; done; echo closed"), "process 1");
        assert_contains(background("sleep 7008$((1)) | cat"), "process 2");

        let mut output = call(&world, "process", json!({"id": 1, "stdin": "one\n", "wait_ms": 0}));
        output += &call(&world, "process", json!({"id": 1, "stdin": "two\n", "close_stdin": true, "wait_ms": 60_000}));
        assert_eq!(
            output.lines().filter(|line| !line.contains("still running")).collect::<Vec<_>>(),
            ["got one", "got two", "closed", "[exit code 0]"]
        );
        assert_eq!(call(&world, "process", json!({"id": 2, "stop": true})), "[stopped]\n");
        assert_eq!(processes_matching("70081"), 0);
    }
}

#[test]
fn a_timeout_holds_in_the_background_too() {
    let start = Reply::call("shell", json!({"command": "sleep 600", "background": true, "timeout_ms": 300}));
    let mock = Mock::replying([start, Reply::call("process", json!({"id": 1, "wait_ms": 60_000})), Reply::text("ok")]);
    World::new(&mock).send("c", "go");
    assert_eq!(mock.last_step().last().text, "[timed out after 300 ms, and was stopped]");
}

#[test]
fn a_limit_kills_the_greediest_command_and_is_named() {
    for mode in ["workspace", "off"] {
        let mock = relaying();
        let world = World::with(
            &mock,
            Api::Chat,
            &format!("[sandbox]\nmode = {mode:?}\nmax_processes = 20\nmax_memory_mib = 50"),
        );
        call(&world, "shell", json!({"command": "sleep 600", "background": true}));
        let greedy = [
            ("for i in $(seq 40); do sleep 600 & done; wait", "20 processes (max_processes"),
            ("(head -c 90M /dev/zero; sleep 600) | tail", "50 MiB of memory"),
        ];
        for (command, limit) in greedy {
            assert_contains(
                call(&world, "shell", json!({"command": command})),
                format!("[exit code 137]\n[processes were killed at the container's limit of {limit}"),
            );
        }
        assert_contains(call(&world, "process", json!({"id": 1, "wait_ms": 0})), "still running");
    }
}
