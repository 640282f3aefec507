//! The shell tool, sandboxed and not.

use std::{fs, os::unix::fs::PermissionsExt};

use agentd_tests::*;
use serde_json::{Value, json};

const MODES: [&str; 2] = ["workspace", "off"];

/// Makes one call and returns what the model got back.
fn result_of(world: &World, mode: &str, arguments: &Value) -> String {
    let mock = Mock::replying([Reply::call("shell", arguments), Reply::text("done")]);
    world.use_mock(&mock, Api::Chat, "");
    world.ctl(&["send", "--sandbox", mode, "go"]).run().ok();
    mock.last_step().last().text.clone()
}

#[test]
fn output_keeps_its_order_and_the_exit_code_follows() {
    let world = World::empty();
    for mode in MODES {
        assert_eq!(
            result_of(&world, mode, &json!({"command": "echo a; echo b >&2; printf c; exit 3"})),
            "a\nb\nc\n[exit code 3]"
        );
        assert_eq!(result_of(&world, mode, &json!({"command": "kill -9 $$"})), "[exit code 137]");
    }
}

#[test]
fn calls_of_one_step_run_side_by_side_and_keep_their_order() {
    for api in Api::ALL {
        // Neither can finish without the other, and the second ends first.
        let mock = Mock::replying([
            Reply::shell("cat pipe; sleep 0.1; echo first").and_shell("echo met > pipe; echo second"),
            Reply::text("done"),
        ]);
        let world = World::with(&mock, api, "");
        world.script("mkfifo pipe; agentctl send go").run().ok();
        assert_eq!(mock.last_step().texts("tool"), ["met\nfirst\n[exit code 0]", "second\n[exit code 0]"]);
    }
}

#[test]
fn output_streams_live_to_every_client() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.script("mkfifo pipe").run().ok();
    let mut send = world.ctl(&["send", "-c", "c", "echo ear''ly; cat pipe"]).start();
    send.wait_for("early");
    let mut attach = world.ctl(&["attach", "c"]).start();
    attach.wait_for("early");
    world.write("work/pipe", "late\n");
    for client in [send, attach] {
        assert!(client.finish().exits(0).ends_with("\nearly\nlate\n"));
    }
}

#[test]
fn a_call_returns_when_its_shell_exits_and_names_what_it_left() {
    let world = World::empty();
    for mode in MODES {
        let result = result_of(
            &world,
            mode,
            &json!({"command": "sleep 7002$((1)) & (while echo tick; do sleep 0.01; done) & echo done"}),
        );
        assert_contains(&result, "done\n");
        assert_contains(&result, "[exit code 0]\n[still running in the background");
    }
    eventually("both sleepers run", || processes_matching("70021") == 2);
    world.stop_daemon();
    assert_eq!(processes_matching("7002$((1))") + processes_matching("70021"), 0);
}

#[test]
fn a_process_from_one_call_answers_in_the_next_until_the_mode_changes() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world
        .send("c", "mkfifo /tmp/in /tmp/out; (while read -r word < /tmp/in; do echo \"got $word\" > /tmp/out; done) &");
    assert_eq!(world.send("c", "echo ping > /tmp/in; cat /tmp/out"), "got ping\n[exit code 0]\n");
    let stderr = world.ctl(&["send", "-c", "c", "--sandbox", "read-only", "true"]).run().exits(0);
    assert_contains(stderr, "these were stopped: bash");
}

#[test]
fn a_container_stops_when_nothing_is_left_in_it() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.send("c", "true");
    eventually("the container is gone", || processes_matching(world.path("work").to_str().unwrap()) == 0);
}

#[test]
fn a_timeout_ends_every_descendant_and_keeps_the_output() {
    let world = World::empty();
    for mode in MODES {
        let command =
            "trap '' TERM; echo partial; (setsid sleep 7003$((1)) &); (sleep 7003$((1)) | sleep 7003$((1))) | cat";
        let result = result_of(&world, mode, &json!({"command": command, "timeout_ms": 700}));
        assert_eq!(result, "partial\n[timed out after 700 ms, and was stopped]");
        assert_eq!(processes_matching("70031"), 0);
    }
}

#[test]
fn a_command_dies_with_the_daemon() {
    for mode in MODES {
        let mock = Mock::obedient();
        let world = World::new(&mock);
        world.ctl(&["send", "--detach", "--sandbox", mode, "setsid sleep 7004$((1)) & sleep 7004$((1))"]).run().ok();
        eventually("the commands run", || processes_matching("70041") >= 2);
        world.kill_daemon();
        eventually("the commands are gone", || processes_matching("70041") == 0);
    }
}

#[test]
fn nothing_waits_for_a_person() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let command = "cat; git init -q /tmp/$$ && cd /tmp/$$ && git -c user.name=a -c user.email=a@b commit --allow-empty; cd; rm -rf /tmp/$$; \
                   seq 200 | $PAGER | tail -n 1; read -r line < /dev/tty";
    for mode in MODES {
        // From a terminal, with an editor exported.
        let mut send = world.script("script -qec 'agentctl send --sandbox $MODE \"$COMMAND\"' /dev/null");
        send.envs([("EDITOR", "vim"), ("PAGER", "less"), ("MODE", mode), ("COMMAND", command)]).run().ok();
        let result = &mock.last_step().last().text.clone();
        ["-m or -F", "200\n", "/dev/tty: No such device"].iter().for_each(|part| assert_contains(result, part));
    }
}

#[test]
fn endless_output_stays_bounded_and_still_times_out() {
    let world = World::empty();
    let result =
        result_of(&world, "workspace", &json!({"command": "yes >&2", "timeout_ms": 1000, "max_output_length": 500}));
    assert!(result.starts_with("y\ny\n") && result.len() < 750, "{result}");
    assert_contains(&result, "bytes omitted");
    assert_contains(&result, "[timed out");

    let result = result_of(
        &world,
        "workspace",
        &json!({"command": "echo -n A; head -c 1G /dev/zero | tr '\\0' x; echo Z", "max_output_length": 238}),
    );
    let (x, omitted) = ("x".repeat(100), (1 << 30) - 199);
    assert!(
        result.starts_with(&format!("A{x}\n[... {omitted} bytes omitted ...]\n{}Z\n[recall seq", &x[1..])),
        "{result}"
    );
    assert!(world.daemon_memory_mib("VmHWM") < 150.0);
    let stored: u64 =
        fs::read_dir(world.state("store/bodies")).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!((16 << 20..33 << 20).contains(&stored), "{stored}");
}

#[test]
fn any_bytes_become_text_and_a_cut_spares_characters() {
    let world = World::empty();
    assert_eq!(
        result_of(&world, "workspace", &json!({"command": r"printf 'a\0b\377c\360\237'"})),
        "a\u{fffd}b\u{fffd}c\u{fffd}\n[exit code 0]"
    );
    let result =
        result_of(&world, "workspace", &json!({"command": "printf '🦀%.0s' $(seq 100000)", "max_output_length": 101}));
    assert_lacks(&result, "\u{fffd}");
    assert_eq!(result.matches('🦀').count(), 68);
}

#[test]
fn commands_get_the_senders_folder_path_and_umask_and_nothing_of_the_starter() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let tool = world.write("venv/bin/cat", "#!/bin/sh\necho from the virtualenv");
    fs::set_permissions(&tool, fs::Permissions::from_mode(0o755)).unwrap();
    world.write("other/file", "");
    world.script("umask 077; STARTER=1 LANG=starter agentctl daemon start").run().ok();

    for mode in MODES {
        let script = format!(
            "umask 022; cd ../other; PATH=../none:{}:$PATH agentctl send --sandbox {mode} 'pwd; cat; env; > {mode}'",
            world.path("venv/bin").display()
        );
        let result = world.script(&script).run().ok();
        assert!(result.starts_with(&format!("{}\nfrom the virtualenv\n", world.path("other").display())), "{result}");
        assert_lacks(result.to_lowercase(), "starter");
        assert_eq!(world.path("other").join(mode).metadata().unwrap().permissions().mode() & 0o777, 0o644);
    }
}

#[test]
fn a_model_that_never_stops_meets_the_step_limit_and_can_go_on() {
    let mock =
        Mock::start(|request| if request.step < 252 { Reply::shell("echo >> count") } else { Reply::text("At last.") });
    let world = World::new(&mock);
    assert_contains(world.ctl(&["send", "-c", "c", "loop"]).run().exits(5), "limit of 250 steps");
    assert_eq!((world.read("work/count").len(), &world.list()[0]["status"]), (250, &json!("step_limit")));
    assert_eq!(world.ctl(&["resume", "c"]).run().ok(), "At last.\n");
}

#[test]
fn a_bad_call_runs_nothing_and_tells_the_model_why() {
    let long = json!({"command": format!("touch ran # {}", "x".repeat(140_000))}).to_string();
    let cases = [
        ("shell", r#"{"command": "touch ran"#, "invalid arguments"),
        ("shell", "", "missing field `command`"),
        ("shell", r#"{"command": "touch ran \ud83d"}"#, "invalid arguments"),
        ("shell", r#"{"command": ["touch", "ran"]}"#, "invalid arguments"),
        ("shell", r#"{"command": "touch ran\u0000"}"#, "nul byte"),
        ("shell", &long, "128 KiB"),
        ("python", r#"{"command": "touch ran"}"#, "there is no tool `python`"),
    ];
    for api in Api::ALL {
        let calls = cases.iter().fold(Reply::default(), |reply, (name, arguments, _)| reply.and_call(name, arguments));
        let mock = Mock::replying([calls, Reply::shell("touch ran").cut_at_the_output_limit(), Reply::text("Sorry.")]);
        let world = World::with(&mock, api, "");
        world.send("c", "go");
        let request = mock.last_step();
        let expected = cases.iter().map(|case| case.2).chain(["output limit"]);
        assert_eq!(
            request.texts("tool").iter().zip(expected).inspect(|(result, part)| assert_contains(result, part)).count(),
            8
        );
        assert!(!world.path("work/ran").exists());
    }
}

#[test]
fn a_container_that_dies_is_replaced() {
    let mock = Mock::replying([Reply::shell("kill -9 $PPID"), Reply::shell("echo again"), Reply::text("done")]);
    let world = World::new(&mock);
    world.ctl(&["send", "--sandbox", "off", "go"]).run().ok();
    assert_eq!(mock.last_step().texts("tool"), ["[the container stopped]", "again\n[exit code 0]"]);
}
