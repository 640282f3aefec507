use std::{
    collections::HashSet,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use agentd_tests::{chance::*, *};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

const CONVERSATIONS: [&str; 4] = ["a", "b", "c", "d"];

/// Each token serves a few requests. A refresh token works until its successor has been used, since no
/// client can survive a crash between a server's rotation and its own write otherwise.
#[derive(Default)]
struct Tokens {
    issued: usize,
    newest_used: usize,
    requests: usize,
}

fn authorize(http: &Http, tokens: &Mutex<Tokens>) -> Option<Reply> {
    let mut tokens = tokens.lock().unwrap();
    let number = |token: &str| token.rsplit('-').next().unwrap().parse::<usize>().unwrap();
    match http.route() {
        "/device" => Some(Reply::json(
            200,
            &json!({"device_code": "d", "user_code": "u", "verification_uri": "http://id.test/", "interval": 0}),
        )),
        "/token" => {
            let used = http.form().get("refresh_token").map_or(0, |token| number(token));
            assert!(used >= tokens.newest_used, "a refresh token was used after its successor");
            (tokens.newest_used, tokens.issued, tokens.requests) = (used, tokens.issued + 1, 0);
            let [access, refresh] = ["access", "refresh"].map(|kind| format!("{kind}-{}", tokens.issued));
            Some(Reply::json(200, &json!({"access_token": access, "refresh_token": refresh, "expires_in": 3600})))
        }
        _ => {
            tokens.requests += 1;
            (number(http.bearer()) < tokens.issued || tokens.requests > 25)
                .then(|| Reply::error(401, "invalid_token", "Expired"))
        }
    }
}

/// Every command has a number of its own, and leaves a process behind that only its container's end stops.
fn provider(marker: u64, tokens: &Arc<Mutex<Tokens>>) -> Mock {
    let (commands, tokens) = (AtomicUsize::new(0), tokens.clone());
    let script = move |request: &Request| match commands.fetch_add(1, Relaxed) {
        _ if request.is_summary() => Reply::text("Work goes on."),
        number if number % 4 == 0 || request.last().text == "Stop." => Reply::text("Done."),
        number => {
            Reply::shell(&format!("echo {number} >> runs; sleep {marker} & seq 400; sleep 0.01")).reasoning("Next.")
        }
    };
    Mock::start(script).forgetful().with_front(move |http| authorize(http, &tokens))
}

#[test]
fn kill_9_at_random_moments_loses_nothing_and_runs_nothing_twice() {
    let (marker, tokens) = (fastrand::u64(1 << 30..1 << 31), Arc::default());
    let mock = provider(marker, &tokens);
    let origin = mock.origin();
    let auth = format!(
        "auth = {{ kind = \"oauth\", flow = \"device\", client_id = \"c\", device_url = \"{origin}/device\", token_url = \"{origin}/token\" }}"
    );
    let world = World::with(&mock, Api::Responses, &format!("context_window = 6000\n{auth}"));
    world.ctl(&["login", "mock", "--no-test", "--no-browser"]).run().ok();

    let (is_over, kills) = (AtomicBool::new(false), rounds(12, 1000));
    let seen = thread::scope(|scope| {
        let senders = CONVERSATIONS.map(|name| {
            let (world, is_over) = (&world, &is_over);
            scope.spawn(move || {
                let sends =
                    std::iter::repeat_with(|| world.ctl(&["send", "--json", "-c", name, "Go on."]).run().events());
                let mut entries = Vec::new();
                for events in sends {
                    entries.extend(events.into_iter().filter(|event| event["seq"].is_number()));
                    if is_over.load(Relaxed) {
                        break;
                    }
                }
                entries
            })
        });
        let mut random = seeded();
        for _ in 0..kills {
            let mut pid = None;
            eventually("a client has started the next daemon", || {
                pid = world.daemon_pid();
                pid.is_some()
            });
            thread::sleep(Duration::from_millis(random.u64(..400)));
            kill_process(Pid::from_raw(pid.unwrap()).unwrap(), Signal::KILL).unwrap();
            eventually("it is dead", || world.daemon_pid() != pid);
        }
        is_over.store(true, Relaxed);
        senders.map(|sender| sender.join().unwrap())
    });

    let (mut acknowledged, mut compactions) = (0, 0);
    for (name, seen) in CONVERSATIONS.iter().zip(seen) {
        assert_eq!(world.send(name, "Stop."), "Done.\n");
        let log = world.log(name);
        for mut entry in seen {
            entry.as_object_mut().unwrap().remove("conversation");
            assert_eq!(log[entry["seq"].as_u64().unwrap() as usize - 1], entry);
            acknowledged += 1;
        }
        let count = |kind: &str| log.iter().filter(|entry| entry["type"] == kind).count();
        assert_eq!(count("turn_started"), count("turn_finished"));
        let failed = |entry: &&Value| {
            entry["type"] == "turn_finished"
                && !["completed", "interrupted"].contains(&entry["status"].as_str().unwrap())
        };
        assert_eq!(log.iter().find(failed), None);
        compactions += count("compaction");
    }
    let runs = world.read("work/runs");
    let commands = runs.lines().count();
    assert_eq!(runs.lines().collect::<HashSet<_>>().len(), commands, "a command ran twice");
    super::assert_no_panic(&world);
    world.kill_daemon();
    eventually("no command outlives its daemon", || processes_matching(&marker.to_string()) == 0);

    let refreshes = tokens.lock().unwrap().issued - 1;
    assert!(commands > 0 && acknowledged > 0);
    println!(
        "{kills} kills: {acknowledged} entries acknowledged, {commands} commands, {compactions} compactions, {refreshes} refreshes"
    );
}
