use std::{
    fs,
    sync::Mutex,
    thread,
    time::{Duration, Instant},
};

use agentd_tests::{chance::*, *};

/// Half of the requests go wrong, each in its own way.
fn faulty() -> Mock {
    let random = Mutex::new(seeded());
    let at_once = |reply: Reply| reply.header("retry-after-ms", "1");
    Mock::start(move |request| match random.lock().unwrap().u8(..20) {
        _ if request.last().text.starts_with("hold") => Reply::text("Hm").paused_by(&Gate::default()),
        0..=2 => at_once(Reply::error(500, "server_error", "Oops")),
        3..=5 => at_once(Reply::error(429, "rate_limit_exceeded", "Slow down")),
        6 => Reply::text("Half").and_shell("true").broken_off(),
        7 => Reply::raw("data: {\"broken\n\n"),
        8 => Reply::text("No").filtered(),
        9 => Reply::error(400, "invalid_request", "No"),
        _ if request.is_summary() => Reply::text("Work goes on."),
        10..=15 => Reply::shell("seq 500"),
        _ => Reply::text("Done."),
    })
    .forgetful()
}

/// Memory in MiB, descriptors, threads, and the size of the daemon's logs in MiB.
fn footprint(world: &World) -> [f64; 4] {
    let pid = world.daemon_pid().unwrap() as u32;
    let count = |folder| fs::read_dir(format!("/proc/{pid}/{folder}")).unwrap().count() as f64;
    let logs = world.ctl(&["daemon", "logs"]).run().ok().len() as f64 / f64::from(1 << 20);
    [memory_mib(pid, "RssAnon"), count("fd"), count("task"), logs]
}

#[test]
fn a_faulty_provider_leaves_memory_descriptors_threads_and_logs_flat() {
    let mock = faulty();
    let world = World::with(&mock, Api::Chat, "context_window = 8000\nmax_retries = 2\nidle_timeout_secs = 3600");
    // A turn that is near its window and never ends keeps the tokenizer, whose 45 MiB would come and go.
    let mut holder = world.ctl(&["send", "--json", &"hold ".repeat(2000)]).start();
    holder.wait_for_event("text_delta");
    let (pid, period) = (world.daemon_pid(), Duration::from_secs(rounds(2, 120) as u64));
    let mut footprints = Vec::new();
    for number in 0..rounds(3, 10) {
        let end = Instant::now() + period;
        let send = |name: String| {
            let targets = [vec!["-c", &name], vec!["-c", &name], vec!["--ephemeral"], vec![]].into_iter().cycle();
            let codes = targets
                .take_while(|_| Instant::now() < end)
                .map(|target| world.ctl(&["send", "go"]).args(target).run().code);
            codes.inspect(|code| assert!([0, 1, 4].contains(code), "exit code {code}")).count()
        };
        let turns: usize = thread::scope(|scope| {
            let senders: Vec<_> = (0..4).map(|sender| scope.spawn(move || send(format!("c{sender}")))).collect();
            senders.into_iter().map(|sender| sender.join().unwrap()).sum()
        });
        let footprint @ [memory, descriptors, threads, logs] = footprint(&world);
        println!(
            "period {number}: {turns} turns, {memory:.1} MiB, {descriptors} descriptors, {threads} threads, {logs:.1} MiB of logs"
        );
        footprints.push(footprint);
    }
    assert_eq!(world.daemon_pid(), pid);
    super::assert_no_panic(&world);
    let (first, last) = (footprints[0], footprints[footprints.len() - 1]);
    assert!(
        last[0] < first[0] + 12.0 && last[1] < first[1] + 20.0 && last[2] < first[2] + 10.0 && last[3] <= 4.0,
        "{footprints:?}"
    );
}
