//! Logins. This file has API keys and the way to the provider.

mod chatgpt;
mod gigachat;
mod lifecycle;
mod oauth;
mod oidc;
mod onboarding;
pub mod support;
mod yandex;

use std::os::unix::fs::PermissionsExt;

use agentd_tests::*;
use serde_json::{Value, json};

use self::support::*;

const NEEDS_KEY: &str = "auth.kind = \"api-key\"";

fn source(status: &mut std::process::Command) -> Value {
    info(status, "mock")["login"]["source"].clone()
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
    assert_contains(with_key(&["status"]).run().ok(), "stored key ($OPENAI_API_KEY is ignored)");
    assert_contains(with_key(&["logout", "mock"]).run().exits(0), "$OPENAI_API_KEY is exported");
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

#[test]
fn a_wrong_key_is_refused_with_its_cause_and_the_previous_login_stays() {
    let mock = Mock::answering("ok").with_front(|http| match http.bearer() {
        "sk-good-key" => None,
        "sk-unlucky-key" => Some(Reply::error(503, "down", "Back soon")),
        key => Some(Reply::error(401, "invalid_api_key", &format!("Incorrect API key: {key}"))),
    });
    let world = World::with(&mock, Api::Chat, "auth.kind = \"api-key\"\nmax_retries = 0");
    let login = |key| world.ctl(&["login", "mock", "--with-key"]).run_with_stdin(key);
    assert_contains(login("sk-wrong-key").exits(3), "nothing is stored");
    login("sk-good-key").ok();
    for (key, code, cause) in [("sk-wrong-key", 3, "Incorrect API key: [key]"), ("sk-unlucky-key", 1, "Back soon")] {
        let stderr = login(key).exits(code);
        ["the previous login stays", cause].iter().for_each(|part| assert_contains(&stderr, part));
        assert_eq!((token(&world, "mock").as_str(), world.state_files_holding(key).as_str()), ("sk-good-key", ""));
    }
    world.configure(&mock.provider_table("mock", Api::Chat));
    assert_contains(login("sk-good-key").exits(2), "no model is listed to test the new one with");
    world.ctl(&["login", "mock", "--with-key", "--no-test"]).run_with_stdin("sk-unlucky-key").ok();
    assert_eq!(token(&world, "mock"), "sk-unlucky-key");
}

#[test]
fn each_preset_goes_from_its_key_to_an_answer() {
    for name in ["openai", "anthropic", "openrouter", "deepseek", "gemini", "zai", "llama-cpp", "vllm"] {
        let mock =
            Mock::answering("ok").with_page("/v1/models", json!({"data": [{"id": "listed", "max_model_len": 9000}]}));
        let world = World::empty();
        world.configure(&format!("[providers.{name}]\nbase_url = {:?}", mock.url()));
        world.ctl(&["login", name, "--with-key"]).run_with_stdin("sk-1").ok();
        assert_eq!(world.send("c", "hi"), "ok\n");
        let request = mock.last_step();
        assert_eq!(if name == "anthropic" { request.header("x-api-key") } else { request.bearer() }, "sk-1");
        assert_eq!(
            world.ctl(&["models", "--json"]).run().json(),
            json!([{"provider": name, "name": "listed", "context_window": 9000}])
        );
    }
}

#[test]
fn a_damaged_login_is_named_and_no_exported_key_stands_in() {
    let mock = Mock::answering("ok");
    let world = World::with(&mock, Api::Chat, NEEDS_KEY);
    world.write("agentd/state/logins/mock.json", "{\"kind\": \"sk-half");
    let stderr = world.ctl(&["send", "hi"]).env("MOCK_API_KEY", "sk-exported").run().exits(3);
    assert_contains(&stderr, "mock.json is damaged");
    assert_lacks(&stderr, "sk-half");
    world.ctl(&["login", "mock", "--with-key"]).run_with_stdin("sk-new").ok();
    assert_eq!(token(&world, "mock"), "sk-new");
}

#[test]
fn a_command_gives_the_token_from_where_the_login_found_it() {
    let mock = Mock::answering("ok").with_front(|http| {
        (http.bearer() == "token-1" && String::from_utf8_lossy(&http.body).contains("again")).then(unauthorized)
    });
    let world = World::with(&mock, Api::Chat, "auth = { kind = \"command\", command = [\"mint\", \"a b\"] }");
    let path = install_script(
        &world,
        "mint",
        "[ ! -e ~/locked ] || { echo 'vault is locked' >&2; exit 1; }\necho \"$1$SECRET\" >> ~/calls; echo noise; echo token-$(wc -l < ~/calls)",
    );
    assert_contains(world.ctl(&["login", "mock"]).run().exits(2), "cannot find the program `mint`");
    world.ctl(&["login", "mock"]).env("PATH", path).env("SECRET", "leak").run().ok();
    world.stop_daemon();
    assert_eq!(token(&world, "mock"), "token-1");

    world.write("home/locked", "");
    assert_contains(world.ctl(&["send", "again"]).run().exits(3), "vault is locked");
    std::fs::remove_file(world.path("home/locked")).unwrap();
    world.send("c", "again");
    assert_eq!((mock.last_step().bearer(), world.read("home/calls").as_str()), ("token-2", "a b\na b\n"));
}

#[test]
fn a_command_that_leaves_an_agent_behind_still_gives_its_token() {
    let mock = Mock::answering("ok");
    let world = World::with(&mock, Api::Chat, "auth = { kind = \"command\", command = [\"mint\"] }");
    // The agent holds both pipes, and lives as long as the daemon.
    let path = install_script(&world, "mint", "tail -f /dev/null --pid $PPID &\necho the-token");
    world.ctl(&["login", "mock"]).env("PATH", path).run().ok();
    assert_eq!(token(&world, "mock"), "the-token");
}
