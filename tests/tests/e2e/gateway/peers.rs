//! The official SDKs and Codex CLI, unmodified.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use agentd_tests::{gateway::INBOUND, *};
use serde_json::json;

use super::NO_REPAIRS;
use crate::login::support::{unauthorized, unix_seconds};

fn installed(variable: &str) -> String {
    env::var(variable).unwrap_or_else(|_| panic!("{variable} is not set: run contrib/check --real"))
}

/// The model that tests/sdk expects.
fn scripted(request: &Request) -> Reply {
    let (last, body) = (request.last(), String::from_utf8_lossy(&request.body));
    match (last.role, last.text.as_str()) {
        _ if request.is_summary() => Reply::text("A summary."),
        ("tool", result) => Reply::text(&format!("Got {result}")),
        _ if body.contains("aW1hZ2U=") => Reply::text("An image."),
        (_, "Weather?") => Reply::call("weather", json!({"city": "Омск"})).reasoning("I should look."),
        (_, "Too fast") => Reply::error(429, "rate_limit_exceeded", "Slow down."),
        (_, "Break") => Reply::text("Half").broken_off(),
        (_, text) => match text.strip_prefix("Run ") {
            Some(command) => Reply::shell(command),
            None => Reply::text("Привет!").usage(Some(50)).cached(20),
        },
    }
}

#[test]
#[ignore = "needs the Python SDKs"]
fn sdk_clients_accept_every_pairing() {
    let mocks = Api::EVERY.map(|api| (api, Mock::start(scripted)));
    let mut config = "model = \"to-chat/m\"\n".to_owned();
    for (api, mock) in &mocks {
        config += &mock.provider_table(&format!("to-{}", api.name()), *api);
        if INBOUND.contains(api) {
            config += &format!("{}{NO_REPAIRS}\n", mock.provider_table(&format!("plain-{}", api.name()), *api));
        }
    }
    let world = World::empty();
    world.configure(&config);
    let (python, suite) = (installed("AGENTD_TEST_SDK_PYTHON"), concat!(env!("CARGO_MANIFEST_DIR"), "/sdk"));
    let arguments =
        ["exec", "--hosted", "--", &python, "-B", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", suite];
    let ran = world.ctl(&arguments).run();
    println!("{}", ran.stdout);
    ran.ok();
}

/// A turn in which the model runs a command and, where Codex offers the tool, applies a patch. The token
/// stops working after each of the model's replies.
fn codex_turn(preset: &str, model: Option<&str>) {
    let patch = "*** Begin Patch\n*** Add File: patched.txt\n+it's new\n*** End Patch";
    let (issued, replies) = (Arc::new(AtomicUsize::new(0)), Arc::new(AtomicUsize::new(0)));
    let (tokens, answered, has_patch) = (issued.clone(), replies.clone(), model.is_some());
    let mock = Mock::start(move |request| {
        answered.fetch_add(1, Ordering::SeqCst);
        match request.step {
            0 => Reply::text("Let me look.")
                .and_call("exec_command", json!({"cmd": "echo 'чай' $((6*7)) | tee made.txt"})),
            1 if has_patch => Reply::call("apply_patch", json!({"input": patch})),
            _ => {
                Reply::text(if request.text().contains("чай 42") { "Всё готово." } else { "Nothing came." })
            }
        }
    });
    let mock = mock.with_front(move |http| {
        if http.route() == "/token" {
            let token = format!("token-number-{}", tokens.fetch_add(1, Ordering::SeqCst));
            let expiry = json!({"access_token": token, "expires_at": unix_seconds() + 1800});
            return Some(Reply::json(200, &expiry));
        }
        (http.bearer() != format!("token-number-{}", replies.load(Ordering::SeqCst))).then(unauthorized)
    });
    let mock = if preset == "yandex" { mock.like_yandex() } else { mock };
    let base = if preset == "gigachat" {
        mock.provider_table("p", Api::Gigachat)
    } else {
        mock.provider_table("p", Api::Chat)
    };
    let world = World::empty();
    world.configure(&format!(
        "model = \"p/m\"\n{base}preset = \"{preset}\"\ncontext_window = 64000\n\
         auth = {{ kind = \"gigachat\", env = \"CREDENTIALS\", token_url = \"{}/token\" }}",
        mock.origin()
    ));
    let ctl = |arguments: &[&str]| {
        let mut command = world.ctl(arguments);
        command.env("CREDENTIALS", "Y2xpZW50OnNlY3JldA==");
        command
    };

    world.write("home/.codex/agentd.config.toml", ctl(&["gateway", "settings", "codex"]).run().ok());
    let offline = "approval_policy = \"never\"\nsandbox_mode = \"workspace-write\"\ncheck_for_update_on_startup = false\n\
        analytics.enabled = false\nfeedback.enabled = false\n[features]\napi_key_model_discovery = false\napps = false\n\
        daemon_auto_start = false\ndaemon_updates = false\nplugins = false\nremote_plugin = false\n";
    world.write("home/.codex/config.toml", offline);
    let mut codex = ctl(&[
        "exec",
        "--",
        &installed("AGENTD_TEST_CODEX"),
        "exec",
        "-p",
        "agentd",
        "--skip-git-repo-check",
        "Make tea",
    ]);
    assert_eq!(codex.args(model.iter().flat_map(|model| ["-m", model])).run().ok(), "Всё готово.\n");
    assert_eq!(world.read("work/made.txt"), "чай 42\n");
    if has_patch {
        assert_eq!(world.read("work/patched.txt"), "it's new\n");
    }
    assert_eq!(issued.load(Ordering::SeqCst), mock.steps().len());
}

#[test]
#[ignore = "needs Codex CLI"]
fn codex_works_on_gigachat_while_the_token_expires() {
    codex_turn("gigachat", None);
    codex_turn("gigachat", Some("gpt-5.5"));
}

#[test]
#[ignore = "needs Codex CLI"]
fn codex_works_on_a_model_like_yandex_while_the_token_expires() {
    codex_turn("yandex", None);
    codex_turn("yandex", Some("gpt-5.5"));
}
