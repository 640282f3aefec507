//! Drawing on a terminal, and many clients at once.

use std::time::Instant;

use agentd_tests::*;

use crate::{median, report, time, world};

pub fn run() {
    deltas("one paragraph", "", |word| format!("w{word} "));
    deltas("Markdown", "", |word| match word % 20 {
        0 => format!("\n- **слово{word}** "),
        7 => format!("`w{word}` "),
        _ => format!("w{word} "),
    });
    deltas(
        "code",
        "```rust\n",
        |word| if word % 8 == 0 { format!("\"{word}\";\nlet ") } else { format!("f({word}) + ") },
    );
    parallel_sends();
}

/// Four times as many deltas should take at most four times as long.
fn deltas(shape: &str, start: &str, delta: fn(usize) -> String) {
    let times = [12_500, 50_000, 200_000].map(|count| {
        let deltas = [start.to_owned()].into_iter().chain((0..count).map(delta)).chain(["\nEND\n".to_owned()]);
        let mock = Mock::replying([Reply::deltas(deltas)]).lax();
        let world = world(&mock, "context_window = 10000000\n[compaction]\nthreshold = 0.6");
        time(&mut world.ctl(&["daemon", "start"]));
        ["send", "chat"].map(|verb| {
            let until_the_end = |_| {
                let start = Instant::now();
                let command = format!("TERM=xterm script -qec 'agentctl {verb} hi' /dev/null");
                let mut terminal = world.script(&command).start_with_open_stdin();
                terminal.wait_for("END");
                let elapsed = start.elapsed();
                terminal.write(b"\x04");
                terminal.finish().ok();
                elapsed
            };
            format!("{:.0}", median(&(0..5).map(until_the_end).collect::<Vec<_>>()).as_secs_f64() * 1000.0)
        })
    });
    for (column, verb) in ["send", "chat"].into_iter().enumerate() {
        let figures = times.each_ref().map(|times| times[column].as_str()).join(" / ");
        report(&format!("12,500 / 50,000 / 200,000 deltas, {shape}, {verb}"), format!("{figures} ms"));
    }
}

fn parallel_sends() {
    let mock = Mock::start(|request| Reply::text(&request.last().text)).lax();
    let world = world(&mock, "");
    let start = Instant::now();
    let answers = world.script("seq 1000 | xargs -P 32 -n 1 agentctl send -n").run().ok();
    let elapsed = start.elapsed().as_secs_f64();
    let right =
        (1..=1000).filter(|number| answers.lines().filter(|line| line.parse() == Ok(*number)).count() == 1).count();
    report("1,000 sends by xargs -P 32, with no daemon running", format!("{elapsed:.2} s, {} failed", 1000 - right));
}
