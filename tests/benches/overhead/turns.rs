//! Sends, tool steps, streaming and memory.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use agentd_tests::*;
use serde_json::json;

use crate::{report, report_times, time, world};

pub fn run() {
    sends();
    tool_steps("Tool step", "hi");
    tool_steps("Tool step with 4.5 MB of context", &"some words of context ".repeat(204_000));
    deltas();
    waiting_turns();
}

fn sends() {
    let mock = Mock::answering("Hello.");
    let world = world(&mock, "");
    time(&mut world.ctl(&["send", "hi"]));
    report("First request", format!("{} tokens", mock.last_step().count_tokens()));
    report("Daemon after a turn (PSS)", format!("{:.1} MiB", world.daemon_memory_mib("Pss")));

    let _mock = mock.lax();
    let repeat = |count, arguments: &[&str]| (0..count).map(|_| time(&mut world.ctl(arguments))).collect::<Vec<_>>();
    report_times("Warm send, new conversation", &repeat(300, &["send", "hi"]));
    report_times("Warm send, further turn", &repeat(300, &["send", "-c", "c", "hi"]));

    let mut socket = world.connect().greeted();
    let turn = |number: usize| {
        let start = Instant::now();
        socket.call(
            "turn/submit",
            json!({"key": number.to_string(), "target": {"named": "s"}, "text": "hi", "follow": number == 0}),
        );
        while socket.read().unwrap()["params"]["type"] != "turn_finished" {}
        start.elapsed()
    };
    report_times("Further turn on an open socket", &(0..300).map(turn).collect::<Vec<_>>());

    let cold = |_| {
        world.stop_daemon();
        time(&mut world.ctl(&["send", "hi"]))
    };
    report_times("Send with no daemon running", &(0..20).map(cold).collect::<Vec<_>>());
}

/// A provider that calls for `command` `steps` times, and the time from each request to the next.
pub fn stepping(steps: usize, command: &'static str) -> (Mock, impl Fn() -> Vec<Duration>) {
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let seen = arrivals.clone();
    let mock = Mock::start(move |request| {
        seen.lock().unwrap().push(request.at);
        if request.step % (steps + 1) < steps { Reply::shell(command) } else { Reply::text("Done.") }
    });
    (mock.lax(), move || {
        std::mem::take(&mut *arrivals.lock().unwrap()).windows(2).map(|pair| pair[1] - pair[0]).collect()
    })
}

fn tool_steps(what: &str, prompt: &str) {
    let (mock, take_gaps) = stepping(200, "echo hello");
    let world = world(&mock, "context_window = 10000000\n[compaction]\nthreshold = 0.6");
    world.ctl(&["send"]).run_with_stdin(prompt).ok();
    report_times(what, &take_gaps()[1..]);
}

fn deltas() {
    let reply = Reply::deltas((0..50_000).map(|word| format!("w{word} ")));
    let mock = Mock::replying([reply]).lax();
    let world = world(&mock, "");
    let sends: Vec<_> = (0..10).map(|_| time(&mut world.ctl(&["send", "--json", "hi"]))).collect();
    report_times("50,000 deltas to send --json", &sends);
    let curl = ["-s", "-d", "{}", &format!("{}/responses", mock.url())].map(String::from);
    report_times(
        "The same stream to curl",
        &(0..10).map(|_| time(world.command("curl").args(&curl))).collect::<Vec<_>>(),
    );
}

fn waiting_turns() {
    let mock = Mock::replying([Reply::text("Hello.").paused_by(&Gate::default())]);
    let world = world(&mock, "");
    (0..20).for_each(|_| _ = time(&mut world.ctl(&["send", "--detach", "hi"])));
    mock.wait_for(|request| request.step == 19);
    report("Daemon with 20 turns waiting (PSS)", format!("{:.1} MiB", world.daemon_memory_mib("Pss")));
}
