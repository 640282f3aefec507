//! `kill -9`, and the syncs that a power cut would need.

use std::{collections::HashSet, fs};

use agentd_tests::*;
use serde_json::json;

#[test]
fn a_command_cut_by_a_crash_keeps_its_output_and_is_not_run_again() {
    let mock =
        Mock::replying([Reply::shell("echo ran >> runs; echo so-$((1))-far; sleep 600"), Reply::text("Recovered.")]);
    let world = World::with(&mock, Api::Responses, "auth.kind = \"api-key\"");
    let send = world.ctl(&["send", "-c", "c", "go"]).env("MOCK_API_KEY", "only-in-memory").start();
    eventually("the output is in a checkpoint", || !world.state_files_holding("so-1-far").is_empty());
    world.kill_daemon();

    assert_eq!(send.finish().ok(), "Recovered.\n");
    assert_eq!(world.read("work/runs"), "ran\n");
    assert!(mock.last_step().last().text.starts_with("so-1-far\n[interrupted, outcome unknown"));
    assert_eq!(mock.last_step().headers["authorization"], "Bearer only-in-memory");
}

#[test]
fn text_cut_by_a_crash_is_kept_and_the_answer_is_written_anew() {
    let mock = Mock::replying([Reply::text("Half-streamed").paused_by(&Gate::default()), Reply::text("Whole.")]);
    let world = World::new(&mock);
    let send = world.ctl(&["send", "-c", "c", "go"]).start();
    eventually("the text is in a checkpoint", || !world.state_files_holding("Half-streamed").is_empty());
    world.kill_daemon();
    assert_eq!(send.finish().ok(), "Whole.\n");
    assert_contains(world.ctl(&["show", "c"]).run().ok(), "Half-streamed\n[cut short]");
    assert_eq!(mock.last_step().last().text, "go");
}

#[test]
fn a_turn_is_recovered_twice_at_most_and_the_queue_behind_it_survives() {
    let mock = Mock::start(|request| match request.last().text.as_str() {
        "queued" => Reply::text("The queued one."),
        _ => Reply::raw("").paused_by(&Gate::default()),
    });
    let world = World::new(&mock);
    let send = world.ctl(&["send", "-c", "c", "go"]).start();
    mock.wait_for(|_| true);
    let mut queued = world.ctl(&["send", "-c", "c", "queued"]).start();
    queued.wait_for("queued behind");
    for step in 0..3 {
        mock.wait_for(|request| request.step == step);
        eventually("the recovery is on disk", || world.entries("c", "turn_recovered").len() == step);
        world.kill_daemon();
    }
    assert_contains(send.finish().exits(1), "agentctl resume c");
    assert_eq!(queued.finish().ok(), "The queued one.\n");
}

#[test]
fn an_ephemeral_turn_is_not_sent_again_after_a_crash() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let mut send = world.ctl(&["send", "--ephemeral", "--json", "echo started; sleep 600"]).start();
    send.wait_for_event("output_delta");
    world.kill_daemon();
    let sent = send.finish();
    assert_eq!((sent.code, &sent.events().pop().unwrap()["status"], mock.steps().len()), (1, &json!("failed"), 1));
}

#[test]
fn two_hundred_steps_in_a_small_window_survive_a_crash() {
    for api in Api::ALL {
        // Like a model, it knows how far it has got only from what it is sent.
        let mock = Mock::start(|request| {
            let last_call = request.texts("call").last().and_then(|call| call.split(' ').nth(1)?.parse::<usize>().ok());
            match last_call.unwrap_or(0) {
                _ if request.is_summary() => Reply::text("Counting is under way."),
                200 => Reply::text("Counted."),
                done => Reply::shell(&format!("echo {} >> runs; seq 1000 1150", done + 1)).reasoning("Next."),
            }
        })
        .with_window(16_000);
        let world = World::with(&mock, api, "context_window = 16000");
        world.write("work/AGENTS.md", "Never skip a number.");
        let send = world.ctl(&["send", "--json", "-c", "c", "Count to 200, in order, aloud."]).start();
        mock.wait_for(|request| request.step == 100);
        world.kill_daemon();
        let sent = send.finish();

        let log = world.log("c");
        let mut acknowledged = sent.events();
        acknowledged.retain_mut(|event| {
            event.as_object_mut().unwrap().remove("conversation").is_some() && event["seq"].is_number()
        });
        assert!(acknowledged[..] == log[..acknowledged.len()], "the client saw other entries than the log has");
        assert_eq!((sent.code, &acknowledged.last().unwrap()["text"]), (0, &json!("Counted.")));

        let runs = world.read("work/runs");
        let distinct: HashSet<_> = runs.lines().collect();
        assert_eq!(distinct.len(), runs.lines().count(), "a command ran twice");
        assert!(distinct.len() >= 199 && world.entries("c", "turn_recovered").len() == 1);
        assert!(world.entries("c", "compaction").len() >= 5);
        for request in mock.steps() {
            assert_contains(request.instructions(), "Never skip a number.");
            assert_contains(request.text(), "Count to 200, in order, aloud.");
        }
    }
}

#[test]
#[ignore = "needs strace"]
fn strace_shows_a_sync_before_each_acknowledgement_command_and_finish() {
    let long = format!("echo second-command # {}", "x".repeat(5000));
    let mock = Mock::replying([Reply::shell("echo first-command"), Reply::shell(&long), Reply::text("final-answer")]);
    let world = World::new(&mock);
    let mut strace = world.command("strace");
    strace.args([
        "-f",
        "-y",
        "-s",
        "100000",
        "-o",
        "../trace",
        "-e",
        "trace=write,pwrite64,sendto,sendmsg,writev,fsync,fdatasync,execve",
    ]);
    let mut daemon = strace.arg(program("agentd")).start();
    daemon.wait_for("listening on");
    world.send("c", "the-prompt");
    world.stop_daemon();
    daemon.finish();

    let trace = fs::read_to_string(world.path("trace")).unwrap();
    let lines: Vec<_> = trace.lines().collect();
    let find = |from: usize, parts: &[&str]| {
        let offset = lines[from..].iter().position(|line| parts.iter().all(|part| line.contains(part)));
        from + offset.unwrap_or_else(|| panic!("no line with {parts:?}"))
    };
    // strace splits a call that overlaps with another thread's, so its end may be on a later line.
    let synced_after = |written: usize, file: &str| {
        let start = find(written, &["sync(", file]);
        find(start, &[&format!("{} ", lines[start].split(' ').next().unwrap()), "sync", "= 0"])
    };
    // sled may store a value in any form, but it does not compress it.
    let saved = |text: &str| synced_after(find(0, &["pwrite64(", "/store/db>", text]), "/store/db>");
    assert!(saved("the-prompt") < find(0, &["socket:", r#"\"result\":{\"conversation\""#]));
    assert!(saved("first-command") < find(0, &["execve(", "first-command"]));
    assert!(saved("turn_finished") < find(0, &["socket:", "turn_finished"]));

    // A large entry: its body is synced, then its row is written and synced, and then it runs.
    let body = find(0, &["write(", "/store/bodies/", "second-command"]);
    let row = find(body, &["pwrite64(", "/store/db>"]);
    assert!(synced_after(body, "/store/bodies/") < row && synced_after(body, "/store/bodies>") < row);
    assert!(synced_after(row, "/store/db>") < find(0, &["execve(", "second-command"]));
}
