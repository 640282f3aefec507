//! agentd beside Codex CLI and pi: each row's figures, and how far ours is ahead of the best of theirs.

use std::{
    hint::black_box,
    io::{self, BufRead, BufReader, Write},
    net::{Shutdown, TcpStream},
    sync::{Arc, Mutex},
    thread::sleep,
    time::{Duration, Instant},
};

use agentd_tests::*;
use serde_json::value::RawValue;

use crate::{
    contenders::{Contender, Kind, Kind::*},
    median, percentile, report, time,
};

const WIDE: u64 = 10_000_000;

/// A figure for each contender that took part. Less is better.
struct Row(Vec<(Kind, f64)>);

pub fn run() {
    sends();
    tool_steps();
    deltas();
    stalls();
    memory();
}

impl Row {
    fn of(what: &str, unit: &str, kinds: &[Kind], mut measure: impl FnMut(Kind) -> f64) -> Self {
        println!("  {what}");
        let figures = kinds.iter().filter(|kind| kind.is_installed()).map(|kind| (*kind, measure(*kind)));
        Self(
            figures
                .inspect(|(kind, figure)| report(&format!("  {}", kind.name()), format!("{figure:.2} {unit}")))
                .collect(),
        )
    }

    fn best(&self, kinds: &[Kind]) -> Option<f64> {
        self.0.iter().filter(|(kind, _)| kinds.contains(kind)).map(|(_, figure)| *figure).reduce(f64::min)
    }

    fn target(&self, factor: f64, peers: &[Kind]) -> &Self {
        compare(
            &peers.iter().map(|kind| kind.name()).collect::<Vec<_>>().join(", "),
            self.0[0].1,
            self.best(peers),
            factor,
        );
        self
    }
}

fn compare(peers: &str, ours: f64, theirs: Option<f64>, factor: f64) {
    if let Some(ratio) = theirs.map(|theirs| theirs / ours) {
        let verdict = if ratio >= factor { "met" } else { "MISSED" };
        println!("    => {ratio:.2}x against {peers}; target {factor:.2}x, {verdict}");
    }
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// The median of as many runs as fit into three seconds, and at least seven, after one that is not counted.
fn typical(mut run: impl FnMut() -> Duration) -> f64 {
    run();
    let (start, mut samples) = (Instant::now(), Vec::new());
    while samples.len() < 7 || (samples.len() < 300 && start.elapsed() < Duration::from_secs(3)) {
        samples.push(run());
    }
    milliseconds(median(&samples))
}

fn sends() {
    let mock = Mock::answering("Hello.").lax();
    let turns = |kind, goes_on| {
        let mut contender = Contender::start(kind, &mock, WIDE);
        typical(|| contender.turn(goes_on))
    };
    let clis = [Send, CodexExec, CodexRemote, PiPrint];
    let warm = Row::of("A new conversation, whole process", "ms", &clis, |kind| turns(kind, false));
    warm.target(10.0, &clis[1..]);
    Row::of("A further turn, whole process", "ms", &clis, |kind| turns(kind, true)).target(10.0, &clis[1..]);
    Row::of("A further turn on an open connection", "ms", &[Socket, PiRpc], |kind| turns(kind, true))
        .target(2.0, &[PiRpc]);

    let cold = |world: &World| {
        typical(|| {
            world.stop_daemon();
            time(&mut world.ctl(&["send", "hi"]))
        })
    };
    let empty = Row::of("A send with no daemon running", "ms", &[Send], |_| cold(&crate::world(&mock, "")));
    compare("codex exec", empty.0[0].1, warm.best(&[CodexExec]), 5.0);
    let large = gigabyte();
    large.use_mock(&mock, Api::Responses, "");
    let full = Row::of("The same with 1 GB of history", "ms", &[Send], |_| cold(&large));
    compare("codex exec with none", full.0[0].1, warm.best(&[CodexExec]), 1.0);
    let idle = Row::of("Memory idle with 1 GB of history", "MiB", &[Send], |_| large.daemon_memory_mib("Pss"));
    compare("30 MiB", idle.0[0].1, Some(30.0), 1.0);
    report("Times that the idle daemon woke in 10 s", wakeups(large.daemon_pid().unwrap()));

    let first_request = |kind| {
        let mock = Mock::answering("Hello.");
        Contender::start(kind, &mock, WIDE).turn(false);
        // The peers send what a strict provider would not take.
        mock.take_refusals();
        mock.requests()[0].count_tokens() as f64
    };
    Row::of("The first request", "tokens", &[Send, CodexExec, PiPrint], first_request)
        .target(1.0, &[CodexExec, PiPrint]);
}

fn gigabyte() -> World {
    let mock = Mock::start(|request| match request.last().role {
        "tool" => Reply::text("Done."),
        _ => Reply::shell("seq -f 'line %g of a long build log, with nothing much in it to see at all' 8000"),
    })
    .lax();
    let world = crate::world(&mock, "");
    time(&mut world.script("seq 2000 | xargs -P 4 -n 1 agentctl send -n"));
    world
}

fn wakeups(pid: i32) -> u64 {
    let switches = || {
        let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
        let statuses: String =
            threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok()).collect();
        statuses.lines().filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok()).sum::<u64>()
    };
    // Until its idle threads have retired.
    sleep(Duration::from_secs(12));
    let before = switches();
    sleep(Duration::from_secs(10));
    switches().saturating_sub(before)
}

/// A provider that calls for `command` `steps` times, and the time from each request to the next.
pub fn stepping(steps: usize, command: &'static str) -> (Mock, impl Fn() -> Vec<Duration>) {
    stepping_after(String::new(), Send, steps, command)
}

/// The first reply also says `preface`, which every later request then holds.
fn stepping_after(
    preface: String,
    kind: Kind,
    steps: usize,
    command: &'static str,
) -> (Mock, impl Fn() -> Vec<Duration>) {
    let arrivals = Arc::new(Mutex::new(Vec::new()));
    let seen = arrivals.clone();
    let mock = Mock::start(move |request| {
        seen.lock().unwrap().push(request.at);
        match request.step % (steps + 1) {
            0 => kind.and_run(Reply::text(&preface), command),
            step if step < steps => kind.and_run(Reply::default(), command),
            _ => Reply::text("Done."),
        }
    });
    (mock.lax(), move || {
        std::mem::take(&mut *arrivals.lock().unwrap()).windows(2).map(|pair| pair[1] - pair[0]).collect()
    })
}

fn tool_steps() {
    let row = |what, words| {
        Row::of(what, "ms", &[Send, CodexExec, CodexRemote, PiPrint, PiRpc], |kind| {
            let (mock, take_gaps) = stepping_after("some words of context ".repeat(words), kind, 50, "echo hello");
            Contender::start(kind, &mock, WIDE).turn(false);
            let gaps = take_gaps();
            assert_eq!(gaps.len(), 50, "{}", kind.name());
            milliseconds(median(&gaps[1..]))
        })
    };
    row("A tool step", 0).target(20.0, &[CodexExec, CodexRemote]).target(3.0, &[PiPrint, PiRpc]);
    row("A tool step with 4.5 MB of context", 204_000).target(5.0, &Kind::ALL[2..]);
}

/// `send --json` against a socket that is only read, with the stream written in either way.
pub fn stream() {
    for (what, is_burst) in [("50,000 deltas, each written by itself", false), ("The same in one burst", true)] {
        let mock = streaming(is_burst);
        let mut contender = Contender::start(Send, &mock, WIDE);
        let ours = Row::of(what, "ms", &[Send], |_| typical(|| contender.turn(false)));
        let bare = typical(|| time_read(&mock, |mut stream| io::copy(&mut stream, &mut io::sink()).unwrap()));
        report("  a bare read", format!("{bare:.2} ms"));
        let parsed = typical(|| time_read(&mock, scan_events));
        report("  a read that also checks each event's JSON", format!("{parsed:.2} ms"));
        compare("a bare read", ours.0[0].1, Some(bare), 1.0 / 1.3);
    }
}

/// A provider whose 50,000 deltas are encoded beforehand.
fn streaming(is_burst: bool) -> Mock {
    let source = Mock::replying([Reply::deltas((0..50_000).map(|word| format!("w{word} ")))]).lax();
    let [responses, chat] = ["responses", "chat/completions"].map(|path| {
        let stream =
            World::empty().command("curl").args(["-s", "-d", "{}", &format!("{}/{path}", source.url())]).run().ok();
        let event_bytes = stream.split_inclusive("\n\n").nth(25_000).unwrap().len();
        if is_burst { Reply::raw(stream) } else { Reply::raw(stream).in_chunks_of(event_bytes) }
    });
    Mock::start(move |request| if request.api == Api::Chat { chat.clone() } else { responses.clone() }).lax()
}

/// `read` returns how many bytes it saw.
fn time_read(mock: &Mock, read: fn(BufReader<TcpStream>) -> u64) -> Duration {
    let start = Instant::now();
    let mut socket = TcpStream::connect(mock.origin().replace("http://", "")).unwrap();
    socket.write_all(b"POST /v1/responses HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}").unwrap();
    socket.shutdown(Shutdown::Write).unwrap();
    assert!(read(BufReader::with_capacity(1 << 16, socket)) > 5 << 20);
    start.elapsed()
}

/// The least that any client has to do with a stream.
fn scan_events(mut stream: BufReader<TcpStream>) -> u64 {
    let (mut line, mut bytes) = (Vec::new(), 0);
    while let read @ 1.. = stream.read_until(b'\n', &mut line).unwrap() {
        black_box(line.strip_prefix(b"data: ").map(serde_json::from_slice::<&RawValue>));
        bytes += read as u64;
        line.clear();
    }
    bytes
}

fn deltas() {
    const RUNS: u32 = 7;
    let mock = streaming(false);
    let (kinds, mut cpu) = ([Send, CodexExec, CodexRemote, PiPrint, PiRpc], Vec::new());
    Row::of("50,000 deltas", "ms", &kinds, |kind| {
        let (mut samples, mut used) = (Vec::new(), Duration::ZERO);
        for _ in 0..RUNS {
            let mut contender = Contender::start(kind, &mock, WIDE);
            let server = contender.server_pid();
            // So that the start of pi's server does not count.
            sleep(Duration::from_secs(u64::from(kind == PiRpc)));
            let before = contender.cpu_time(server);
            samples.push(contender.turn(false));
            used += contender.cpu_time(server) - before;
        }
        cpu.push(milliseconds(used / RUNS));
        milliseconds(median(&samples))
    });
    Row::of("Their CPU time, client and server", "ms", &kinds, |_| cpu.remove(0)).target(5.0, &kinds[1..]);
}

/// Each step takes the model 200 ms and adds 8 kB to a window of 64,000 tokens. A summary takes 3 s.
fn stalls() {
    let kinds = [Send, CodexExec, CodexRemote, PiPrint];
    let longest_gap = |kind: Kind| {
        let (gaps, replied) = (Arc::new(Mutex::new(Vec::new())), Mutex::new(None));
        let seen = gaps.clone();
        let mock = Mock::start(move |request| {
            if request.is_summary()
                || request.tools()[0].is_null()
                || request.last().text.contains("CHECKPOINT COMPACTION")
            {
                sleep(Duration::from_secs(3));
                return Reply::text(&"The workers finished their batches. ".repeat(100));
            }
            seen.lock().unwrap().extend(replied.lock().unwrap().map(|replied| request.at - replied));
            sleep(Duration::from_millis(200));
            *replied.lock().unwrap() = Some(Instant::now());
            let command = "seq -f 'worker %g finished its batch of records without errors' 200 | head -c 8000";
            if seen.lock().unwrap().len() < 45 { kind.and_run(Reply::default(), command) } else { Reply::text("Done.") }
        })
        .lax();
        Contender::start(kind, &mock, 64_000).turn(false);
        assert_eq!(gaps.lock().unwrap().len(), 45, "{}", kind.name());
        // The first step starts a sandbox, which is no stall of the compaction.
        milliseconds(percentile(&gaps.lock().unwrap()[1..], 100))
    };
    Row::of("The longest stall in a turn that is compacted", "ms", &kinds, longest_gap).target(60.0, &kinds[1..]);
}

fn memory() {
    let servers = [Send, CodexRemote, PiRpc];
    let after_a_turn = |kind| {
        let mock = Mock::answering("Hello.").lax();
        let mut contender = Contender::start(kind, &mock, WIDE);
        contender.turn(false);
        sleep(Duration::from_secs(2));
        memory_mib(contender.server_pid().unwrap(), "Pss")
    };
    Row::of("Memory idle after a turn", "MiB", &servers, after_a_turn).target(5.0, &servers[1..]);

    let kinds = [Send, CodexExec, CodexRemote, PiPrint];
    let waiting = |kind| {
        let (arrived, gate) = (Arc::new(Mutex::new(0)), Gate::default());
        let count = arrived.clone();
        let mock = Mock::start(move |_| {
            *count.lock().unwrap() += 1;
            Reply::text("Hello.").paused_by(&gate)
        })
        .lax();
        let contender = Contender::start(kind, &mock, WIDE);
        let start = |number| {
            let client = contender.command(false).start();
            eventually("the turn waits", || *arrived.lock().unwrap() > number);
            client
        };
        let clients: Vec<_> = (0..20).map(start).collect();
        let holders = contender.server_pid().map_or_else(|| clients.iter().map(Running::id).collect(), |pid| vec![pid]);
        holders.iter().map(|pid| memory_mib(*pid, "Pss")).sum()
    };
    Row::of("Memory with 20 turns waiting: the server's, or else the clients'", "MiB", &kinds, waiting)
        .target(5.0, &kinds[1..]);
}
