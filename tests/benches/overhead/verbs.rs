//! Every verb and the ACP bridge, on a small store, on a long conversation and among very many.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use agentd_tests::*;
use serde_json::{Value, json};

use crate::{median, report, time, world};

const ROUNDS: usize = 5;

/// In an order that leaves things as they were.
const VERBS: &[&str] = &[
    "send -c c edit",
    "diff c",
    "undo c",
    "send -c c --detach wait",
    "steer c finish",
    "cancel c",
    "resume c",
    "attach c",
    "compact c",
    "pin c Rule.",
    "context c",
    "show c",
    "show c --context",
    "show c --requests",
    "export c",
    "import ../c.jsonl copy",
    "rm copy",
    "fork c fork",
    "rename fork renamed",
    "rm renamed",
    "search worker",
    "search -c c worker",
    "list",
    "list --limit 20",
    "files list c",
    "usage",
    "status",
    "models",
    "grants",
    "skill list",
    "secret list",
    "mcp list",
    "gateway list",
    "exec -- true",
    "daemon status",
    "doctor",
];

pub fn run() {
    let columns = [column(3, 0), column(3000, 0), column(3, 100_000)];
    report("ms", "3 steps / 3,000 steps of 8 kB / among 100,000");
    for (row, (what, _)) in columns[0].iter().enumerate() {
        let figures = columns.each_ref().map(|column| format!("{:8.1}", column[row].1.as_secs_f64() * 1000.0));
        report(what, figures.join(" "));
    }
}

/// The median time of each verb, on a conversation of `steps` beside `others` that were sent from elsewhere.
fn column(steps: usize, others: usize) -> Vec<(&'static str, Duration)> {
    let left = AtomicUsize::new(steps);
    let mock = Mock::start(move |request| match request.last().text.as_str() {
        _ if request.is_summary() => Reply::text("The workers finished their batches."),
        "edit" => Reply::shell("date +%N > file"),
        "wait" => Reply::shell("sleep 100"),
        _ if left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok() => {
            crate::compaction::step(request.step)
        }
        _ => Reply::text("Done."),
    })
    .lax()
    .with_page("/v1/models", json!({"data": [{"id": "m"}]}));
    let world = world(&mock, "context_window = 64000");
    time(&mut world.script("agentctl send -c c --max-steps 9999 go && agentctl export c > ../c.jsonl"));
    crate::wide::add_conversations(&world, others);

    let round = |_| {
        let verbs = VERBS.iter().map(|verb| (*verb, time(world.ctl(&[]).args(verb.split(' ')))));
        verbs.collect::<Vec<_>>().into_iter().chain(editor(&world)).collect::<Vec<_>>()
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    let typical = |row: usize| median(&rounds.iter().map(|round| round[row].1).collect::<Vec<_>>());
    rounds[0].iter().enumerate().map(|(row, (what, _))| (*what, typical(row))).collect()
}

fn editor(world: &World) -> [(&'static str, Duration); 5] {
    let mut bridge = world.ctl(&["acp"]).start_with_open_stdin();
    let mut call = |method: &'static str, params: Value| {
        let start = Instant::now();
        bridge.write(
            format!("{}\n", json!({"jsonrpc": "2.0", "id": "bench", "method": method, "params": params})).as_bytes(),
        );
        assert_contains(bridge.wait_for("\"id\":\"bench\""), "\"result\"");
        (method, start.elapsed())
    };
    let cwd = world.path("work");
    [
        call("initialize", json!({"protocolVersion": 1})),
        call("session/new", json!({"cwd": cwd, "mcpServers": []})),
        call("session/list", json!({"cwd": cwd})),
        call("session/load", json!({"sessionId": "c", "cwd": cwd, "mcpServers": []})),
        call("session/prompt", json!({"sessionId": "c", "prompt": [{"type": "text", "text": "hi"}]})),
    ]
}
