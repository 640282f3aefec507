//! A store that has been in use for a long time.

use agentd_tests::*;

use crate::{report, report_times, time, world};

pub fn run() {
    let mock = Mock::answering("Hello.").lax();
    let many = world(&mock, "");
    let elapsed = time(&mut many.script("seq 10000 | xargs -P 32 -n 1 agentctl send -n"));
    report("10,000 conversations, sent 32 at a time", format!("{:.1} s", elapsed.as_secs_f64()));
    use_store(&many);
}

pub fn use_store(world: &World) {
    let cold = |_| {
        world.stop_daemon();
        time(&mut world.ctl(&["send", "hi"]))
    };
    report_times("  send with no daemon running", &(0..7).map(cold).collect::<Vec<_>>());
    let repeat = |arguments: &[&str]| (0..20).map(|_| time(&mut world.ctl(arguments))).collect::<Vec<_>>();
    report_times("  send --continue", &repeat(&["send", "--continue", "hi"]));
    report("  the daemon (PSS)", format!("{:.1} MiB", world.daemon_memory_mib("Pss")));
    report_times("  list, the daemon's first", &[time(&mut world.ctl(&["list"]))]);
    let after_a_send = |_| {
        time(&mut world.ctl(&["send", "--continue", "hi"]));
        time(&mut world.ctl(&["list"]))
    };
    report_times("  list, after a send", &(0..20).map(after_a_send).collect::<Vec<_>>());
    report_times("  prune", &[time(&mut world.ctl(&["prune"]))]);
}
