//! API keys, and the way to the provider.

use std::os::unix::fs::PermissionsExt;

use agentd_tests::*;
use serde_json::{Value, json};

const NEEDS_KEY: &str = "auth.kind = \"api-key\"";

fn source(status: &mut std::process::Command) -> Value {
    let status = status.run().json();
    status["providers"].as_array().unwrap().iter().find(|provider| provider["name"] == "mock").unwrap()["login"]["source"].clone()
}

#[test]
fn a_key_works_however_it_was_pasted_and_a_bad_one_leaves_the_old() {
    let mock = Mock::answering("ok");
    let world = World::with(&mock, Api::Responses, NEEDS_KEY);
    for (number, pasted) in ["sk-0", "  sk-1\r\n", "\"sk-2\"\n", "Bearer sk-3"].iter().enumerate() {
        world.ctl(&["login", "mock", "--with-key"]).run_with_stdin(pasted).ok();
        world.send("c", "hi");
        assert_eq!(mock.last_step().headers["authorization"], format!("Bearer sk-{number}"));
    }
    for (pasted, problem) in [("\n", "empty"), ("sk-4\nx-injected: 1", "line break")] {
        assert_contains(world.ctl(&["login", "mock", "--with-key"]).run_with_stdin(pasted).exits(2), problem);
    }
    assert_contains(world.ctl(&["login", "nobody", "--with-key"]).run_with_stdin("k").exits(2), "no provider `nobody`");
    world.stop_daemon();
    world.send("c", "hi");
    assert_eq!(mock.last_step().headers["authorization"], "Bearer sk-3");
    assert_eq!(world.state("logins/mock.json").metadata().unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn an_exported_key_serves_one_turn_and_never_replaces_a_stored_one() {
    let mock = Mock::answering("ok");
    let world = World::with(&mock, Api::Chat, "preset = \"openai\"");
    let with_key = |arguments: &[&str]| {
        let mut command = world.ctl(arguments);
        command.env("OPENAI_API_KEY", "sk-exported");
        command
    };
    with_key(&["send", "-c", "c", "hi"]).run().ok();
    assert_eq!(mock.last_step().headers["authorization"], "Bearer sk-exported");
    assert_eq!(source(&mut with_key(&["status", "--json"])), json!("environment"));
    assert_eq!(world.state_files_holding("sk-exported"), "");
    assert_contains(world.ctl(&["send", "-c", "c", "kept"]).run().exits(3), "agentctl login mock");

    world.ctl(&["login", "mock", "--with-key"]).run_with_stdin("sk-stored").ok();
    with_key(&["resume", "c"]).run().ok();
    let request = mock.last_step();
    assert_eq!((request.headers["authorization"].as_str(), request.last().text.as_str()), ("Bearer sk-stored", "kept"));
    assert_eq!(source(&mut with_key(&["status", "--json"])), json!("stored"));
}

#[test]
fn a_key_that_the_provider_quotes_is_taken_out_of_the_error() {
    let mock = Mock::replying([
        Reply::error(500, "oops", "sk-fake-secret failed"),
        Reply::error(401, "bad", "Incorrect key: sk-fake-secret"),
    ]);
    let world = World::with(&mock, Api::Chat, NEEDS_KEY);
    assert_contains(
        world.ctl(&["send", "hi"]).env("MOCK_API_KEY", "sk-fake-secret").run().exits(3),
        "Incorrect key: [key]",
    );
    assert_eq!(world.state_files_holding("sk-fake-secret"), "");
}

#[test]
fn the_proxy_is_the_senders_or_else_the_one_recorded_at_login() {
    let (recorded, current) = (Mock::answering("recorded"), Mock::answering("current"));
    let address = |proxy: &Mock| proxy.url().replace("/v1", "");
    let world = World::empty();
    world.configure("model = \"far/m\"\n[providers.far]\napi = \"chat\"\nbase_url = \"http://provider.invalid/v1\"");
    world.ctl(&["login", "far", "--with-key"]).env("http_proxy", address(&recorded)).run_with_stdin("key").ok();
    assert_eq!(world.send("c", "hi"), "recorded\n");
    assert_eq!(recorded.last_step().path, "http://provider.invalid/v1/chat/completions");
    assert_eq!(world.ctl(&["send", "hi"]).env("HTTP_PROXY", address(&current)).run().ok(), "current\n");
}

#[test]
fn a_bad_ca_file_is_named() {
    let mock = Mock::answering("unused");
    let world = World::empty();
    world.write("agentd/root.pem", "not a certificate");
    for (file, problem) in [("absent.pem", "No such file"), ("root.pem", "no PEM or DER certificate")] {
        world.configure(&format!(
            "{}ca_file = {file:?}",
            mock.provider_table("mock", Api::Chat).replace("http:", "https:")
        ));
        let stderr = world.ctl(&["send", "-m", "mock/m", "hi"]).run().exits(2);
        [file, problem].iter().for_each(|part| assert_contains(&stderr, part));
    }
}
