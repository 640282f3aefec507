//! What the container, the snapshots and the proxy cost.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    thread,
    time::Duration,
};

use agentd_tests::*;

use crate::{median, report, report_times, time, turns::stepping, world};

pub fn run() {
    commands();
    snapshots();
    proxy();
}

fn commands() {
    let (mock, take_gaps) = stepping(30, "true");
    let world = world(&mock, "");
    for cache in [".cargo/registry", ".cargo/git", ".npm/_cacache", ".cache/pip", ".cargo/bin"] {
        fs::create_dir_all(world.path("home").join(cache)).unwrap();
    }
    world.script("git init -q; printf '[user]\\nname = A\\n' > ~/.gitconfig").run().ok();
    for mode in ["workspace", "off"] {
        let (mut first, mut later) = (Vec::new(), Vec::new());
        for _ in 0..20 {
            time(&mut world.ctl(&["send", "--sandbox", mode, "go"]));
            let gaps = take_gaps();
            first.push(gaps[0]);
            later.extend(&gaps[1..]);
        }
        report_times(&format!("Tool step, --sandbox {mode}"), &later);
        report_times("  the first, which starts the container", &first);
    }
}

fn snapshots() {
    let (mock, take_gaps) = stepping(1, "true");
    let world = world(&mock, "");
    world.write("work/.gitignore", "*.o\n/target\n");
    for number in 0..50_000 {
        world.write(
            &format!("work/{}/{}/{number}.c", number / 2500, number / 50),
            format!("int line_{number};\n").repeat(100),
        );
    }
    // Files this new are read again at each snapshot, in case they change within the same tick.
    thread::sleep(Duration::from_secs(3));
    let (mut sends, mut before) = (Vec::new(), Vec::new());
    for _ in 0..11 {
        sends.push(time(&mut world.ctl(&["send", "go"])));
        before.extend(take_gaps());
    }
    report_times("First snapshot of 50,000 files, with its step", &before[..1]);
    report_times("Repeat snapshot, with its step", &before[1..]);
    report_times("The whole send, with a snapshot at each end", &sends[1..]);
}

fn proxy() {
    const MEGABYTES: usize = 2000;
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = server.local_addr().unwrap().to_string();
    thread::spawn(move || {
        for mut client in server.incoming().flatten() {
            let _request = client.read(&mut [0; 4096]).unwrap();
            write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {MEGABYTES}000000\r\n\r\n").unwrap();
            let block = vec![0; 1_000_000];
            (0..MEGABYTES).for_each(|_| client.write_all(&block).unwrap());
        }
    });
    let mock = Mock::obedient();
    let world = world(&mock, "");
    let download = format!("curl -sf --noproxy , -p -o /dev/null http://{address}/");
    let send = |_| {
        let took = time(&mut world.ctl(&["send", "--allow-host", &address, &download]));
        assert_eq!(mock.last_step().last().text, "[exit code 0]");
        took
    };
    let seconds = median(&(0..3).map(send).collect::<Vec<_>>()).as_secs_f64();
    report("Download through the proxy", format!("{:.0} MB/s", MEGABYTES as f64 / seconds));
}
