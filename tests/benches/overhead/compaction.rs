//! Stalls at a compaction, and a very long conversation.

use std::{
    sync::{Arc, Mutex, mpsc},
    thread::sleep,
    time::{Duration, Instant},
};

use agentd_tests::*;
use serde_json::json;

use crate::{median, percentile, report, report_times, world};

const WINDOW: &str = "context_window = 64000";

pub fn run() {
    stalls(Duration::from_secs(1));
    stalls(Duration::from_millis(200));
    long_conversation();
}

/// 8 kB of log lines, each step's its own.
pub fn step(number: usize) -> Reply {
    Reply::shell(&format!(
        "seq -f 'step{number} worker %g finished its batch of records without errors' 200 | head -c 8000"
    ))
}

/// A gap runs from the end of one reply to the next request.
fn stalls(thinking: Duration) {
    let replied = Arc::new(Mutex::new(Vec::new()));
    let times = replied.clone();
    let mock = Mock::start(move |request| {
        if request.is_summary() {
            sleep(Duration::from_secs(3));
            return Reply::text(&"The workers finished their batches. ".repeat(100));
        }
        sleep(thinking.saturating_sub(request.at.elapsed()));
        times.lock().unwrap().push(Instant::now());
        if request.step < 60 { step(request.step) } else { Reply::text("Done.") }
    })
    .with_window(64_000);
    let world = world(&mock, WINDOW);
    world.send("c", "go");

    let steps = mock.steps();
    let gaps: Vec<_> =
        steps[1..].iter().zip(&*replied.lock().unwrap()).map(|(request, replied)| request.at - *replied).collect();
    let is_whole = |request: &Arc<Request>| {
        request.texts("tool").iter().rev().take(3).filter(|result| result.len() > 8000).count() == request.step.min(3)
    };
    let what = format!("60 steps of 8 kB, {} ms a step, 3 s summaries", thinking.as_millis());
    let (summaries, stubs) = (mock.summaries().len(), world.entries("c", "stubs").len());
    report(
        &what,
        format!(
            "longest gap {:.1} ms, {summaries} summaries, {stubs} batches of stubs",
            percentile(&gaps, 100).as_secs_f64() * 1000.0
        ),
    );
    report(
        "  requests whose last three results were whole",
        format!("{} of {}", steps.iter().filter(|request| is_whole(request)).count(), steps.len()),
    );
}

fn long_conversation() {
    const STEPS: usize = 10_000;
    let (arrivals, (reached, checkpoints)) = (Arc::new(Mutex::new(Vec::new())), mpsc::sync_channel(0));
    let (times, (measured, go_on)) = (arrivals.clone(), mpsc::channel());
    let go_on = Mutex::new(go_on);
    let mock = Mock::start(move |request| {
        if request.is_summary() {
            return Reply::text("The workers finished their batches.");
        }
        times.lock().unwrap().push(request.at);
        if [200, STEPS / 2, STEPS].contains(&request.step) {
            reached.send(request.step).unwrap();
            go_on.lock().unwrap().recv().unwrap()
        }
        match request.step.checked_sub(STEPS) {
            None => step(request.step),
            Some(query @ 0..100) => {
                Reply::call("recall", json!({"query": format!("what did worker 17 do in step{}", query * 97)}))
            }
            Some(100..120) => Reply::call("recall", json!({"query": "worker finished batch"})),
            Some(_) => Reply::text("Done."),
        }
    })
    .lax();
    let world = world(&mock, WINDOW);
    world.ctl(&["send", "--detach", "--max-steps", "20000", "-c", "c", "go"]).run().ok();

    let gaps = |from: usize, to: usize| {
        arrivals.lock().unwrap()[from..=to].windows(2).map(|pair| pair[1] - pair[0]).collect::<Vec<_>>()
    };
    for at in checkpoints.iter().take(3) {
        let disk = world.script("du -sm $AGENTD_HOME/state | cut -f 1").run().ok();
        let (time, memory) = (median(&gaps(at - 150, at)).as_secs_f64() * 1000.0, world.daemon_memory_mib("Pss"));
        report(
            &format!("At step {at} of one turn"),
            format!("{time:.2} ms a step, {memory:.1} MiB, {} MiB on disk", disk.trim()),
        );
        measured.send(()).unwrap();
    }
    while world.list()[0]["status"] == "running" {
        sleep(Duration::from_millis(200));
    }
    report_times("recall of a rare word, whole step", &gaps(STEPS + 1, STEPS + 100));
    report_times("recall of words that are in every step, whole step", &gaps(STEPS + 100, STEPS + 120));
}
