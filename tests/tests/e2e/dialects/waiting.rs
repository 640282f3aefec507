//! Turns that wait: for their place in a login's queue, for a quota, or for a login.

use agentd_tests::*;
use serde_json::json;

#[test]
fn a_login_that_takes_one_request_serves_its_turns_in_order() {
    let gate = Gate::default();
    let held = gate.clone();
    let mock = Mock::start(move |_| Reply::text("ok").paused_by(&held));
    let world = World::with(&mock, Api::Gigachat, "preset = \"gigachat\"\nauth.kind = \"none\"");
    let names = ["a", "b", "c", "d"];
    for name in names {
        world.ctl(&["send", "--detach", "-c", name, name]).run().ok();
        eventually("it is about to ask", || world.entries(name, "instructions").len() == 2);
    }
    assert_eq!(mock.wait_for(|_| true).step + mock.requests().len(), 1);
    gate.open();
    names.iter().for_each(|name| drop(world.ctl(&["attach", name]).run().ok()));
    assert_eq!(mock.requests().iter().map(|request| request.last().text.clone()).collect::<Vec<_>>(), names);
}

#[test]
fn with_wait_a_turn_parks_on_a_spent_quota_and_runs_nothing_twice() {
    let spent = |seconds| Reply::error(429, "insufficient_quota", "The plan is used up").header("retry-after", seconds);
    let mock = Mock::replying([Reply::shell("echo x >> runs"), spent("2"), Reply::text("ok"), spent("7200")]);
    let world = World::new(&mock);
    let mut send = world.ctl(&["send", "-c", "c", "--wait", "1h", "go"]).start();
    send.wait_for("waiting: mock: HTTP 429");
    let listed = &world.list()[0];
    assert_eq!(listed["status"], "waiting");
    assert_contains(listed["reason"].as_str().unwrap(), "The plan is used up");
    assert_eq!((send.finish().ok().as_str(), world.read("work/runs").as_str()), ("ok\n", "x\n"));
    assert_contains(world.ctl(&["diff", "c"]).run().ok(), "+x");

    assert_contains(world.ctl(&["send", "--wait", "1h", "go"]).run().exits(4), "try again after");
}

#[test]
fn with_wait_a_turn_parks_until_the_user_logs_in_or_gives_up() {
    let mock = Mock::answering("ok");
    let world = World::with(&mock, Api::Chat, "auth.kind = \"api-key\"");
    world.ctl(&["send", "--wait", "1s", "go"]).run().exits(3);
    let [mut kept, mut cancelled] =
        ["kept", "cancelled"].map(|name| world.ctl(&["send", "-c", name, "--wait", "1h", "--json", "go"]).start());
    assert_contains(kept.wait_for_event("parked")["reason"].to_string(), "agentctl login mock");
    cancelled.wait_for_event("parked");
    world.ctl(&["cancel", "cancelled"]).run().ok();
    cancelled.finish().exits(130);

    world.ctl(&["daemon", "restart"]).run().ok();
    world.ctl(&["login", "mock", "--with-key", "--no-test"]).run_with_stdin("sk-1").ok();
    assert_eq!(kept.finish().events().last().unwrap()["text"], json!("ok"));
}
