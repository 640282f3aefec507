//! Inputs ten times the usual size.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use agentd_tests::*;

use crate::{report, report_times, time, world};

pub fn run() {
    large_input_and_output();
    many_turns();
    many_skills();
    many_conversations();
}

fn report_with_peak(what: &str, elapsed: Duration, world: &World) {
    report(
        what,
        format!("{:.2} s, the daemon's peak {:.0} MiB", elapsed.as_secs_f64(), world.daemon_memory_mib("VmHWM")),
    );
}

fn large_input_and_output() {
    let mock = Mock::start(|request| match request.last().text.as_str() {
        "print" => Reply::shell("yes 'a line of a long log' | head -c 1000000000"),
        _ => Reply::text("Done."),
    })
    .lax();
    let piped = world(&mock, "");
    let elapsed = time(&mut piped.script("yes 'a line of a long log' | head -c 100000000 | agentctl send Look"));
    report_with_peak("100 MB on stdin", elapsed, &piped);
    let printed = world(&mock, "");
    report_with_peak("A command that prints 1 GB", time(&mut printed.ctl(&["send", "-c", "c", "print"])), &printed);
    for verb in
        [&["show", "c"][..], &["export", "c"], &["context", "c"], &["show", "c", "--requests"], &["search", "log"]]
    {
        report_times(&format!("  then {}", verb.join(" ")), &[time(&mut printed.ctl(verb))]);
    }
}

/// No reply comes until all 500 are waiting for theirs.
fn many_turns() {
    let (waiting, gate) = (AtomicUsize::new(0), Gate::default());
    let mock = Mock::start(move |_| {
        if waiting.fetch_add(1, Relaxed) == 499 {
            gate.open();
        }
        Reply::text("Hello.").paused_by(&gate)
    })
    .lax();
    let world = world(&mock, "");
    time(&mut world.ctl(&["daemon", "start"]));
    report_with_peak(
        "500 turns at once",
        time(&mut world.script("seq 500 | xargs -P 500 -n 1 agentctl send -n")),
        &world,
    );
}

fn many_skills() {
    let mock = Mock::answering("Hello.").lax();
    let world = world(&mock, "");
    for number in 0..200 {
        let manifest = format!("---\nname: skill-{number}\ndescription: Does job {number} when asked.\n---\nSteps.\n");
        world.write(&format!("home/.agents/skills/skill-{number}/SKILL.md"), manifest);
    }
    report_times("A send with 200 skills", &(0..20).map(|_| time(&mut world.ctl(&["send", "hi"]))).collect::<Vec<_>>());
}

fn many_conversations() {
    let mock = Mock::answering("Hello.").lax();
    let world = world(&mock, "");
    time(&mut world.ctl(&["daemon", "start"]));
    add_conversations(&world, 100_000);
    report("100,000 conversations", world.script("du -sh $AGENTD_HOME/state/store | cut -f 1").run().ok().trim());
    crate::history::use_store(&world);
}

pub fn add_conversations(world: &World, count: usize) {
    std::thread::scope(|scope| {
        for sender in 0..32 {
            let mut socket = world.connect().greeted();
            let submit = move |turn| serde_json::json!({"key": format!("{sender}-{turn}"), "text": "hi"});
            scope.spawn(move || {
                (0..count / 32).for_each(|turn| assert!(socket.call("turn/submit", submit(turn))["result"].is_object()))
            });
        }
    });
}
