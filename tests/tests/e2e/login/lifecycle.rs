//! A login's life between signing in and out.

use std::fs;

use agentd_tests::*;
use rustix::process::Signal;
use serde_json::json;

use super::support::*;

const HOUR: u64 = 3600;

/// Starts a command whose refresh then hangs until the returned gate opens.
fn held_in_refresh(idp: &Idp, world: &World) -> (Running, Gate) {
    expire(world, "work");
    let gate = idp.state().gate.insert(Gate::default()).clone();
    let client = world.ctl(&["token", "work"]).start();
    eventually("the refresh has come", || idp.state().refreshes == 1);
    (client, gate)
}

#[test]
fn twenty_clients_that_meet_an_expired_token_cause_one_refresh() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let (first, gate) = held_in_refresh(&idp, &world);
    let mut sends: Vec<_> = (0..20).map(|_| world.ctl(&["send", "--json", "hi"]).start()).collect();
    sends.iter_mut().for_each(|send| drop(send.wait_for_event("turn_started")));
    gate.open();
    assert_eq!(first.finish().ok(), "access-token-2\n");
    sends.into_iter().for_each(|send| drop(send.finish().ok()));
    assert_eq!((idp.state().refreshes, idp.mock.steps().len()), (1, 21));
    assert_eq!(world.state_files_holding("-token-").trim(), world.state("logins/work.json").to_str().unwrap());
}

#[test]
fn a_rotated_token_survives_its_client_leaving_and_the_daemon_being_killed() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let (client, gate) = held_in_refresh(&idp, &world);
    client.signal(Signal::KILL);
    client.finish();
    gate.open();
    assert_eq!(token(&world, "work"), "access-token-2");
    world.kill_daemon();
    expire(&world, "work");
    assert_eq!(token(&world, "work"), "access-token-3");
}

#[test]
fn a_restart_waits_for_the_refresh_in_flight() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let (client, gate) = held_in_refresh(&idp, &world);
    let restart = world.ctl(&["daemon", "restart"]).start();
    eventually("the daemon takes no more clients", || {
        std::os::unix::net::UnixStream::connect(world.state("run/agentd.sock")).is_err()
    });
    gate.open();
    restart.finish().ok();
    assert_eq!((client.finish().ok().trim(), token(&world, "work").as_str()), ("access-token-2", "access-token-2"));
}

#[test]
fn only_a_definite_rejection_ends_a_login() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let passing = [
        Reply::bytes(503, ""),
        Reply::bytes(200, "<p>Wi-Fi login</p>").broken_off(),
        Reply::bytes(200, "<p>Wi-Fi login</p>"),
    ];
    expire(&world, "work");
    idp.state().failures = passing.into();
    assert_eq!(world.send("c", "hi"), "ok\n");
    assert!(!world.entries("c", "retry").is_empty());

    expire(&world, "work");
    idp.state().failures = vec![Reply::bytes(403, "blocked by the firewall")];
    assert_contains(world.ctl(&["token", "work"]).run().exits(1), "the login is kept");
    assert_eq!(token(&world, "work"), "access-token-3");

    expire(&world, "work");
    idp.state().failures =
        vec![Reply::json(400, &json!({"error": "invalid_grant", "error_description": "refresh-token-3 is revoked"}))];
    assert_contains(
        world.ctl(&["send", "hi"]).run().exits(3),
        "[key] is revoked (invalid_grant); run `agentctl login work`",
    );
    world.stop_daemon();
    let refreshes = idp.state().refreshes;
    assert_contains(world.ctl(&["token", "work"]).run().exits(3), "has ended");
    assert_eq!(
        (&info(&mut world.ctl(&["status", "--json"]), "work")["login"]["source"], idp.state().refreshes),
        (&json!("ended"), refreshes)
    );

    idp.log_in(&mut world.ctl(&["login", "work"]));
    assert_eq!(world.send("c", "hi"), "ok\n");
}

#[test]
fn a_refused_token_is_renewed_once() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    world.send("c", "hi");
    idp.state().accepted.clear();
    assert_eq!((world.send("c", "hi").as_str(), idp.state().refreshes), ("ok\n", 1));
    idp.state().accepts_nothing = true;
    assert_contains(world.ctl(&["send", "-c", "c", "hi"]).run().exits(3), "run `agentctl login work`");
    assert_eq!(idp.state().refreshes, 2);
}

#[test]
fn a_token_that_lives_a_minute_is_used_and_not_refreshed_in_a_loop() {
    let idp = Idp::start(60);
    let world = idp.signed_in();
    (0..10).for_each(|_| drop(world.send("c", "hi")));
    assert_eq!((idp.state().refreshes, idp.mock.last_step().bearer()), (0, "access-token-1"));
    assert_contains(world.ctl(&["status"]).run().ok(), " s, renews  OAuth");
}

#[test]
fn a_token_is_renewed_ahead_of_expiry_and_no_turn_waits_for_that() {
    let idp = Idp::start(2);
    let world = idp.signed_in();
    token(&world, "work");
    idp.state().lifetime = HOUR;
    let before = idp.state().refreshes;
    eventually("the token is renewed with no client asking", || idp.state().refreshes > before);

    let current = token(&world, "work");
    world.stop_daemon();
    let mut login: serde_json::Value = serde_json::from_str(&world.read("agentd/state/logins/work.json")).unwrap();
    login["token"]["renew_at"] = json!(1);
    world.write("agentd/state/logins/work.json", login.to_string());
    let gate = idp.state().gate.insert(Gate::default()).clone();
    assert_eq!(world.send("c", "hi"), "ok\n");
    assert_eq!(idp.mock.last_step().bearer(), login["token"]["value"]);
    gate.open();
    eventually("the next token is in use", || {
        ![&current, login["token"]["value"].as_str().unwrap()].contains(&token(&world, "work").as_str())
    });
}

#[test]
fn a_refresh_in_flight_cannot_bring_back_a_login_that_was_logged_out() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let (client, gate) = held_in_refresh(&idp, &world);
    world.ctl(&["logout", "work"]).run().ok();
    gate.open();
    assert_contains(client.finish().exits(3), "agentctl login work");
    assert_eq!(idp.state().revoked, ["refresh-token-1", "refresh-token-2"]);
    assert_eq!(world.state_files_holding("-token-"), "");
}

#[test]
fn a_refresh_in_flight_cannot_replace_a_newer_login() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let (client, gate) = held_in_refresh(&idp, &world);
    idp.log_in(&mut world.ctl(&["login", "work"]));
    gate.open();
    assert_eq!(client.finish().ok(), "access-token-3\n");
    assert_contains(world.read("agentd/state/logins/work.json"), "refresh-token-3");
}

#[test]
fn a_token_that_cannot_be_saved_is_neither_used_nor_lost() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    let (client, gate) = held_in_refresh(&idp, &world);
    let file = world.state("logins/work.json");
    fs::remove_file(&file).and_then(|()| fs::create_dir(&file)).unwrap();
    gate.open();
    assert_contains(client.finish().exits(1), "cannot write");
    fs::remove_dir(&file).unwrap();
    assert_eq!((token(&world, "work").as_str(), idp.state().refreshes), ("access-token-2", 1));
    assert_contains(fs::read_to_string(file).unwrap(), "refresh-token-2");
}

#[test]
fn a_401_from_outside_the_api_costs_no_refresh() {
    let idp = Idp::start(HOUR);
    let world = idp.signed_in();
    world.configure(&world.read("agentd/config.toml").replace("context_window = 100000", ""));
    assert_eq!(world.send("c", "hi"), "ok\n");
    eventually("the window has been asked for", || idp.state().strays == 2);
    assert_eq!(idp.state().refreshes, 0);
}
