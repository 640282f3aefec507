//! A store that has been in use for a long time.

use agentd_tests::*;

use crate::{report, report_times, time, world};

pub fn run() {
    let mock = Mock::answering("Hello.").lax();
    let many = world(&mock, "");
    let elapsed = time(&mut many.script("seq 10000 | xargs -P 32 -n 1 agentctl send -n"));
    report("10,000 conversations, sent 32 at a time", format!("{:.1} s", elapsed.as_secs_f64()));
    use_store(&many);

    let mock = Mock::start(|request| match request.last().role {
        "tool" => Reply::text("Done."),
        _ if request.last().text == "hi" => Reply::text("Hello."),
        _ => Reply::shell("seq -f 'line %g of a long build log, with nothing much in it to see at all' 8000"),
    })
    .lax();
    let large = world(&mock, "");
    time(&mut large.script("seq 2000 | xargs -P 4 -n 1 agentctl send -n"));
    report(
        "2,000 conversations with long output",
        large.script("du -sh $AGENTD_HOME/state/store | cut -f 1").run().ok().trim(),
    );
    use_store(&large);
}

fn use_store(world: &World) {
    let cold = |_| {
        world.stop_daemon();
        time(&mut world.ctl(&["send", "hi"]))
    };
    report_times("  send with no daemon running", &(0..7).map(cold).collect::<Vec<_>>());
    let repeat = |arguments: &[&str]| (0..20).map(|_| time(&mut world.ctl(arguments))).collect::<Vec<_>>();
    report_times("  send --continue", &repeat(&["send", "--continue", "hi"]));
    report("  the daemon (PSS)", format!("{:.1} MiB", world.daemon_memory_mib("Pss")));
    report_times("  list", &repeat(&["list"]));
}
