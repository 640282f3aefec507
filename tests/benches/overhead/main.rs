//! What the daemon adds to a provider that takes no time, on a real disk, with syncs and the sandbox on.
//!
//! `contrib/bench` runs it beside the peers. `cargo bench -- turns` runs the groups whose names hold the word.

mod clients;
mod compaction;
mod contenders;
mod files;
mod gateway;
mod history;
mod logins;
mod sandbox;
mod turns;
mod verbs;
mod wide;

use std::{
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use agentd_tests::{Api, Mock, World};

fn main() {
    let groups: [(&str, fn()); 11] = [
        ("turns", turns::run),
        ("stream", turns::stream),
        ("history", history::run),
        ("compaction", compaction::run),
        ("sandbox", sandbox::run),
        ("logins", logins::run),
        ("files", files::run),
        ("gateway", gateway::run),
        ("clients", clients::run),
        ("verbs", verbs::run),
        ("wide", wide::run),
    ];
    let words: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    for (name, run) in
        groups.into_iter().filter(|(name, _)| words.is_empty() || words.iter().any(|word| name.contains(word)))
    {
        println!("\n{name}");
        run();
    }
}

/// In the build folder, since the temporary one may be in memory.
fn world(mock: &Mock, more_config: &str) -> World {
    let world = World::empty_in(Path::new(env!("CARGO_TARGET_TMPDIR")));
    world.use_mock(mock, Api::Responses, more_config);
    world
}

/// The wall time of a whole process, which must succeed.
fn time(command: &mut Command) -> Duration {
    let start = Instant::now();
    let status = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();
    assert!(status.success(), "{command:?}");
    start.elapsed()
}

fn median(samples: &[Duration]) -> Duration {
    percentile(samples, 50)
}

fn percentile(samples: &[Duration], percent: usize) -> Duration {
    let mut sorted = samples.to_vec();
    sorted.sort_unstable();
    sorted[(sorted.len() - 1) * percent / 100]
}

fn report_times(what: &str, samples: &[Duration]) {
    let [median, slow] = [50, 95].map(|percent| percentile(samples, percent).as_secs_f64() * 1000.0);
    report(what, format!("{median:.2} ms (p95 {slow:.2}, n = {})", samples.len()));
}

fn report(what: &str, figure: impl std::fmt::Display) {
    println!("  {what:<58}{figure}");
}
