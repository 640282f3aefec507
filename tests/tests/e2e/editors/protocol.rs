//! What docs/protocol.md promises.

use std::fs;

use agentd_tests::*;
use serde_json::{Value, json};

use super::{beside_agentctl, edit, in_repository, node, outside, script};

#[test]
fn the_python_client_in_the_manual_runs_a_turn() {
    let client = in_repository("contrib/client.py");
    let manual = fs::read_to_string(in_repository("docs/protocol.md")).unwrap();
    assert_contains(manual, fs::read_to_string(&client).unwrap());

    let mock = Mock::replying([Reply::text("Привет."), Reply::error(400, "bad", "no such luck")]);
    let world = World::new(&mock);
    let run = |prompt| beside_agentctl(&world, &client).arg(prompt).run();
    assert_eq!(run("Hello").ok(), "Привет.\n");
    assert_contains(run("Again").exits(1), "no such luck");
    assert_contains(run(" ").exits(1), "the message is empty");
}

/// Submits a turn that is followed, and returns all messages up to its end.
fn turn(daemon: &mut Socket, text: &str) -> Vec<Value> {
    let params = json!({"key": text, "target": {"named": "c"}, "text": text, "follow": true});
    let mut messages = vec![daemon.call("turn/submit", params)];
    while messages.last().unwrap()["params"]["type"] != "turn_finished" {
        messages.push(daemon.read().unwrap());
    }
    messages
}

#[test]
fn a_connection_gets_each_entry_once_however_often_it_asks_to_follow() {
    let mock = Mock::answering("Hi.");
    let world = World::new(&mock);
    world.ctl(&["daemon", "start"]).run().ok();
    let mut daemon = world.connect().greeted();
    let messages = ["One", "Two", "Three"].map(|text| turn(&mut daemon, text)).concat();
    let seen: Vec<_> = messages.iter().filter_map(|message| message["params"]["seq"].as_u64()).collect();
    assert_eq!(seen, Vec::from_iter(1..=world.log("c").len() as u64));
}

#[test]
fn a_changed_file_is_given_as_it_was_before_and_after_its_turn() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    world.write("work/a.txt", "old\r\n");
    world.send("c", "echo new > a.txt; printf '\\0' > binary");
    world.send("c", "echo newer > a.txt");
    let mut daemon = world.connect().greeted();
    let mut file = |path: &str| daemon.call("changes/file", json!({"conversation": "c", "turn": 1, "path": path}));
    assert_eq!(file("a.txt")["result"], json!({"before": "old\r\n", "after": "new\n"}));
    assert_eq!(file("binary")["result"], json!({"before": "", "after": null}));
    assert_contains(file("../agentd/config.toml")["error"].to_string(), "on record");
}

#[test]
#[ignore = "needs ajv"]
fn ajv_finds_the_daemons_messages_in_the_schema() {
    let mock = Mock::replying([
        Reply::text("Hi."),
        edit("a", "", "b").reasoning("Hmm."),
        outside("true"),
        Reply::text("Done."),
    ]);
    let world = World::new(&mock);
    world.send("c", "Hello");
    let mut messages = turn(&mut world.connect().greeted(), "Work");
    messages[0]["method"] = "turn/submit".into();
    let mut daemon = world.connect().greeted();
    for method in
        ["conversation/read", "context/report", "context/messages", "changes/diff", "changes/undo", "turn/cancel"]
    {
        let params = json!({"conversation": "c"});
        messages
            .push(json!({"method": method, "params": params, "result": daemon.call(method, params.clone())["result"]}));
    }
    for method in ["conversation/list", "daemon/status", "login/status", "model/list"] {
        messages.push(json!({"method": method, "result": daemon.call(method, json!({}))["result"]}));
    }
    let validate = |messages: &[Value]| {
        let mut command = node(&world, script("validate-protocol.mjs"));
        command.arg(in_repository("docs/protocol.schema.json")).run_with_stdin(json!(messages).to_string())
    };
    validate(&messages).ok();
    messages[1]["params"]["sandbox"] = "wild".into();
    assert_contains(validate(&messages).exits(1), "does not fit");
}
