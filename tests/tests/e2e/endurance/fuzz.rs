//! Real messages with random damage. The daemon may refuse any of them, but never panics or stays broken.

use std::sync::{Arc, Mutex};

use agentd_tests::{chance::*, *};
use fastrand::Rng;
use serde_json::{Value, json};

use super::assert_no_panic;

/// Damages one of the lines that hold JSON after `prefix`.
fn damage(text: &str, prefix: &str, random: &mut Rng) -> String {
    let mut lines: Vec<_> = text.lines().map(String::from).collect();
    let line = lines.iter_mut().filter(|line| line.starts_with(&format!("{prefix}{{")));
    let line = random.choice(line.collect::<Vec<_>>()).unwrap();
    if random.u8(..8) == 0 {
        let mut bytes = std::mem::take(line).into_bytes();
        garble(&mut bytes, random);
        *line = String::from_utf8_lossy(&bytes).into_owned();
    } else {
        let mut json = serde_json::from_str(&line[prefix.len()..]).unwrap();
        (0..random.u8(1..3)).for_each(|_| mutate(&mut json, random));
        *line = format!("{prefix}{json}");
    }
    lines.join("\n") + "\n"
}

/// The turn's status.
fn turn(socket: &mut Socket, name: &str, model: &str, is_first: bool) -> Value {
    let key = fastrand::u64(..).to_string();
    let submit = json!({"key": key, "target": {"named": name}, "model": model, "text": "go", "max_steps": 1, "follow": is_first});
    assert_eq!(socket.call("turn/submit", submit)["error"], Value::Null);
    std::iter::repeat_with(|| socket.read().unwrap()).find(|event| event["params"]["type"] == "turn_finished").unwrap()
        ["params"]
        .take()
}

#[test]
fn no_damaged_stream_spoils_its_conversation() {
    let whole =
        Reply::text("Plan:").reasoning("Hm.").and_call("plan", "{\"steps\":[]}").and_call("recall", "{\"seq\":1}");
    let (source, next) = (Mock::replying([whole]).lax(), Arc::new(Mutex::new(None)));
    let queued = next.clone();
    let mock = Mock::start(move |_| queued.lock().unwrap().take().map_or(Reply::text("ok"), Reply::raw)).lax();
    let strict = Mock::answering("ok").forgetful();
    let (world, mut random) = (World::empty(), seeded());
    let paths = ["v1/responses", "v1/chat/completions", "v1/messages", "gigachat/v1/chat/completions"];
    for (api, path) in Api::EVERY.into_iter().zip(paths) {
        let others = Api::EVERY.map(|other| strict.provider_table(&format!("via-{}", other.name()), other)).concat();
        world.use_mock(&mock, api, &format!("max_retries = 0\n{others}"));
        world.ctl(&["daemon", "start"]).run().ok();
        let stream = world
            .command("curl")
            .args(["-s", "-d", "{\"messages\":[]}", &format!("{}/{path}", source.origin())])
            .run()
            .ok();
        for round in 0..rounds(25, 5000) {
            let damaged = damage(&stream, "data: ", &mut random);
            *next.lock().unwrap() = Some(damaged.clone());
            let (mut socket, name) = (world.connect().greeted(), format!("{}-{round}", api.name()));
            assert_lacks(turn(&mut socket, &name, "mock/m", true).to_string(), "hit a bug");
            for model in ["mock/m".to_owned(), format!("via-{}/m", Api::EVERY[round % 4].name())] {
                let outcome = turn(&mut socket, &name, &model, false);
                assert_eq!(outcome["status"], "completed", "{model}: {outcome}\n{damaged}");
            }
        }
    }
    assert_no_panic(&world);
}

#[test]
fn no_damaged_request_costs_more_than_its_connection() {
    let mock = Mock::answering("ok").lax();
    let (world, mut random) = (World::new(&mock), seeded());
    world.send("c", "hi");
    let (pid, work) = (world.daemon_pid(), world.path("work"));
    let requests = [
        (
            "turn/submit",
            json!({"key": "k", "target": {"named": "c"}, "text": "hi", "cwd": work, "max_steps": 1, "umask": 18, "env": {"PATH": "/bin"}, "permits": {"wait_secs": 0}, "terms": {"schema": {"type": "object"}, "timeout_ms": 100}}),
        ),
        ("conversation/read", json!({"conversation": "c", "from": 1})),
        ("conversation/follow", json!({"conversation": "c", "from": 1})),
        ("conversation/fork", json!({"conversation": "c", "name": null, "at": 2})),
        ("conversation/search", json!({"query": "hi \"ok\"", "conversation": "c", "limit": 5})),
        ("context/requests", json!({"conversation": "c", "from": 1})),
        ("context/pins", json!({"conversation": "c", "add": "A rule.", "remove": null})),
        ("changes/diff", json!({"conversation": "c", "cwd": work, "turn": 1})),
        ("turn/steer", json!({"conversation": "c", "text": "hi"})),
        ("turn/cancel", json!({"conversation": "c", "turn": 1})),
        ("approval/answer", json!({"conversation": "c", "request": 1, "answer": "no"})),
        ("usage/totals", json!({"since": "2020-01-01"})),
    ];
    for round in 0..rounds(300, 50_000) {
        let (method, mut params) = requests[round % requests.len()].clone();
        params.get_mut("key").into_iter().for_each(|key| *key = round.to_string().into());
        let request = damage(
            &json!({"jsonrpc": "2.0", "id": 2, "method": method, "params": params}).to_string(),
            "",
            &mut random,
        );
        let mut socket = world.connect().greeted();
        socket.write(
            format!("{request}{}\n", json!({"jsonrpc": "2.0", "id": "last", "method": "daemon/status"})).as_bytes(),
        );
        while socket.read().is_some_and(|answer| answer["id"] != "last") {}
    }
    world.ctl(&["cancel", "c"]).run();
    assert_eq!((world.send("c", "hi").as_str(), world.daemon_pid()), ("ok\n", pid));
    assert_no_panic(&world);
}

#[test]
fn a_damaged_log_is_refused_or_goes_on() {
    let mock = Mock::start(|request| match request.last() {
        _ if request.is_summary() => Reply::text("Short."),
        last if last.text == "work" => {
            Reply::shell("seq 300").and_call("plan", "{\"steps\":[{\"text\":\"a\"}]}").reasoning("Hm.")
        }
        _ => Reply::text("ok"),
    })
    .lax();
    let (world, mut random) = (World::new(&mock), seeded());
    for command in
        [&["send", "-c", "c", "work"][..], &["pin", "c", "A rule."], &["compact", "c"], &["send", "-c", "c", "work"]]
    {
        world.ctl(command).run().ok();
    }
    let log = world.ctl(&["export", "c"]).run().ok();
    let mut imported = 0;
    for round in 0..rounds(25, 3000) {
        let (damaged, name) = (damage(&log, "", &mut random), format!("d{round}"));
        world.write("damaged.jsonl", &damaged);
        if world.ctl(&["import", "../damaged.jsonl", &name]).run().code == 0 {
            imported += 1;
            for command in [&["send", "-m", "mock/m", "hi", "-c"][..], &["show"], &["show", "--requests"], &["rm"]] {
                let ran = world.ctl(command).arg(&name).run();
                assert_eq!(ran.code, 0, "{command:?}: {}\n{damaged}", ran.stderr);
            }
        }
    }
    assert!(imported > 0);
    assert_no_panic(&world);
}
