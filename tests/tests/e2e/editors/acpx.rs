//! A real ACP client, with all the traffic held to the ACP schema.

use std::process::Command;

use agentd_tests::*;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{WAIT_FOR_GO, editor::validate, installed, node, outside};

fn acpx(world: &World, arguments: &[&str]) -> Command {
    let record = r#"sh -c 'tee -a ../client.jsonl | agentctl acp | tee -a ../agent.jsonl'"#;
    let mut command = node(world, installed("AGENTD_TEST_NODE_MODULES").join(".bin/acpx"));
    command.args(["--agent", record]).args(arguments);
    command
}

/// Validates and returns what was recorded. Every request comes before the responses, which need them.
fn traffic(world: &World) -> Vec<Value> {
    let read = |from: &'static str| -> Vec<Value> {
        let record = |line| json!({"from": from, "message": serde_json::from_str::<Value>(line).unwrap()});
        world.read(&format!("{from}.jsonl")).lines().map(record).collect()
    };
    let mut traffic = [read("client"), read("agent")].concat();
    traffic.sort_by_key(|record| record["message"].get("method").is_none());
    validate(world, &traffic).ok();
    traffic
}

#[test]
#[ignore = "needs acpx"]
fn acpx_answers_a_permission_request_and_completes_the_turn() {
    for (policy, is_allowed) in [("--approve-all", true), ("--deny-all", false)] {
        let mock = Mock::replying([outside("touch ~/ran"), Reply::text("It is over.")]);
        let world = World::new(&mock);
        let ran = acpx(&world, &[policy, "exec", "Touch it"]).run();
        assert_contains(&ran.stdout, "It is over.");
        assert_eq!(world.path("home/ran").exists(), is_allowed);

        let mut traffic = traffic(&world);
        let request = traffic.iter_mut().find(|record| record["message"]["method"] == "session/request_permission");
        request.unwrap()["message"]["params"]["options"][0]["kind"] = "maybe".into();
        assert_contains(validate(&world, &traffic).exits(1), "RequestPermissionRequest");
    }
}

#[test]
#[ignore = "needs acpx"]
fn acpx_cancels_a_turn() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let mut running = acpx(&world, &["--format", "json", "exec", WAIT_FOR_GO]).start();
    running.wait_for("waiting");
    running.signal(Signal::INT);
    running.finish();
    let traffic = json!(traffic(&world)).to_string();
    assert_contains(&traffic, "session/cancel");
    assert_contains(&traffic, r#""stopReason":"cancelled""#);
    assert_eq!(world.list()[0]["status"], "cancelled");
}
