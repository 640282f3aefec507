//! Loading and writing tables, and what files, skills and secrets add to a turn.

use std::{
    fs::{self, File},
    io::{BufWriter, Write},
    path::Path,
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use agentd_tests::*;

use crate::{report, report_times, time, world};

pub fn run() {
    large_csv();
    workbook();
    plain_turns();
    secrets();
}

/// Orders with a code, a date, text that is sometimes quoted, and numbers.
fn write_csv(path: &Path, bytes: usize) {
    let (mut file, mut random) = (BufWriter::new(File::create(path).unwrap()), fastrand::Rng::with_seed(1));
    writeln!(file, "id,day,customer,zip,product,quantity,price,discount,comment").unwrap();
    let comments = ["", "deliver before noon", "\"fragile, \"\"this side up\"\"\"", "позвонить заранее"];
    let (mut written, mut id) = (0, 0);
    while written < bytes {
        id += 1;
        let [month, day, customer, zip, product, quantity, cents, discount] =
            [12, 28, 500_000, 99_999, 5000, 40, 200_000, 30].map(|most| random.u32(1..=most));
        let (price, comment) = (f64::from(cents) / 100.0, comments[random.usize(..4)]);
        let row = format!(
            "{id},2025-{month:02}-{day:02},Customer {customer},{zip:05},SKU-{product},{quantity},{price:.2},0.{discount:02},{comment}\n"
        );
        file.write_all(row.as_bytes()).unwrap();
        written += row.len();
    }
    file.into_inner().unwrap().sync_all().unwrap();
}

/// How long the work takes, and the most memory that the helper had meanwhile.
fn watching_the_helper<T>(work: impl FnOnce() -> T) -> (T, f64, f64) {
    let is_done = AtomicBool::new(false);
    let peak_kib = |process: fs::DirEntry| {
        let status =
            fs::read_to_string(process.path().join("status")).ok().filter(|it| it.starts_with("Name:\ttables\n"))?;
        status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<u32>().ok()
    };
    thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut peak = 0;
            while !is_done.load(Ordering::Relaxed) {
                peak = fs::read_dir("/proc").unwrap().flatten().filter_map(peak_kib).fold(peak, u32::max);
                thread::sleep(Duration::from_millis(200));
            }
            f64::from(peak) / 1024.0
        });
        let start = Instant::now();
        let (result, seconds) = (work(), start.elapsed().as_secs_f64());
        is_done.store(true, Ordering::Relaxed);
        (result, seconds, watcher.join().unwrap())
    })
}

fn large_csv() {
    let mock = Mock::answering("ok");
    let world = world(&mock, "");
    write_csv(&world.path("work/orders.csv"), 1_000_000_000);
    time(&mut world.ctl(&["send", "go"]));
    let tokens_before = mock.last_step().count_tokens();

    let (sent, seconds, helper) =
        watching_the_helper(|| world.ctl(&["send", "--json", "-f", "orders.csv", "go"]).output().unwrap());
    assert_contains(mock.last_step().instructions(), " rows: id INTEGER, day DATE, customer TEXT, zip TEXT");
    report("Send with a 1 GB CSV: copy, sync and load", format!("{seconds:.1} s"));
    report(
        "  peak memory of the helper, and of the daemon",
        format!("{helper:.0} + {:.0} MiB", world.daemon_memory_mib("VmHWM")),
    );
    report("  tokens added to the context", mock.last_step().count_tokens() - tokens_before);
    report("  progress events", String::from_utf8_lossy(&sent.stdout).matches("progress_delta").count());
    if Command::new("sqlite3").arg("-version").output().is_ok() {
        let took = time(world.command("sqlite3").args(["peer.db", ".import --csv orders.csv orders"]));
        report("  sqlite3's .import, which gives no types", format!("{:.1} s", took.as_secs_f64()));
    }
}

fn workbook() {
    let world = world(&Mock::answering("unused"), "");
    std::os::unix::fs::symlink(program("agentd"), world.path("tables")).unwrap();
    write_csv(&world.path("work/orders.csv"), 40_000_000);
    let tables = |arguments: &[&str]| watching_the_helper(|| time(world.command(world.path("tables")).args(arguments)));
    tables(&["import", "orders.csv"]);
    for (what, arguments) in [
        ("Write 500,000 rows of 9 cells as xlsx", &["export", "o.xlsx", "select * from orders limit 500000"][..]),
        ("  and load that", &["import", "o.xlsx"]),
    ] {
        let (_, seconds, memory) = tables(arguments);
        report(what, format!("{seconds:.1} s, {memory:.0} MiB"));
    }
}

fn plain_turns() {
    let mock =
        Mock::start(|request| if request.last().text == "go run" { Reply::shell("true") } else { Reply::text("ok") })
            .lax();
    let world = world(&mock, "");
    let measure = |what, options: &[&str]| {
        let times: Vec<_> = (0..=40).map(|_| time(world.ctl(&["send", "go"]).args(options))).collect();
        report_times(what, &times[1..]);
    };
    measure("Warm send", &[]);
    measure("  with a command", &["run"]);
    world.write("work/notes.md", "Some notes.\n".repeat(100));
    measure("  with a small text file", &["-f", "notes.md"]);
    write_csv(&world.path("work/small.csv"), 100_000);
    measure("  with a 100 kB CSV", &["-f", "small.csv"]);
    for number in 0..50 {
        let text = format!("---\nname: s{number}\ndescription: Does task {number}.\n---\n{}", "A step.\n".repeat(500));
        world.write(&format!("home/.agents/skills/s{number}/SKILL.md"), text);
    }
    measure("  with 50 skills", &[]);
    measure("  with 50 skills and a command", &["run"]);
}

fn secrets() {
    const MEGABYTES: usize = 100;
    let page = Reply::bytes(200, "0123456789,abcdefgh\n".repeat(MEGABYTES * 50_000));
    let server = Mock::answering("unused").with_front(move |_| Some(page.clone()));
    let mock = Mock::obedient();
    let world = world(&mock, "");
    world.ctl(&["secret", "set", "KEY", "--host", &server.origin()]).run_with_stdin("a-made-up-value").ok();
    let download =
        format!("curl -sf -H \"Authorization: $KEY\" -o /dev/null -w '%{{speed_download}} ' {}", server.origin());
    let result = world.ctl(&["send", "--secret", "KEY", &download]).run().ok();
    let bytes_a_second: f64 = result.split(' ').next().unwrap().parse().unwrap();
    report("Download from a secret's host, scrubbed", format!("{:.0} MB/s", bytes_a_second / 1e6));
}
