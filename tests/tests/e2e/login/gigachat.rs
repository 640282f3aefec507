//! GigaChat, over TLS with a private CA, against a server that keeps to what Sber documents.

use std::sync::{Arc, Mutex};

use agentd_tests::*;
use serde_json::{Value, json};

use super::support::*;

/// `client:secret`.
const KEY: &str = "Y2xpZW50OnNlY3JldA==";

#[derive(Default)]
struct Sber {
    issued: usize,
    pause: Pause,
    requests: Vec<Value>,
}

impl Sber {
    fn answer(&mut self, http: &Http) -> Reply {
        match http.route() {
            "/api/v2/oauth" => self.grant(http),
            _ if http.bearer() != format!("giga-token-{}", self.issued) => {
                Reply::json(401, &json!({"status": 401, "message": "Unauthorized"}))
            }
            "/v1/models" => Reply::json(
                200,
                &json!({"data": [{"id": "Embeddings", "type": "embedder"}, {"id": "GigaChat-2", "type": "chat"}]}),
            ),
            "/v1/chat/completions" => {
                let body = http.parsed();
                check_request(&body);
                assert_ne!(http.header("x-session-id"), "");
                self.requests.push(body.clone());
                let last = body["messages"].as_array().unwrap().last().unwrap();
                if last["role"] == "function" { self.pause.hold(reply_to(last)) } else { reply_to(last) }
            }
            _ => Reply::json(404, &json!({"status": 404, "message": "Not found"})),
        }
    }

    fn grant(&mut self, http: &Http) -> Reply {
        let id = http.header("rquid");
        assert!(id.len() == 36 && &id[13..15] == "-4", "{id} is no UUID of version 4");
        if http.header("authorization") != format!("Basic {KEY}") {
            return Reply::json(401, &json!({"code": 6, "message": "credentials doesn't match db data"}));
        } else if http.form()["scope"] != "GIGACHAT_API_B2B" {
            return Reply::json(400, &json!({"code": 7, "message": "scope from db not fully includes consumed scope"}));
        }
        self.issued += 1;
        // The server counts milliseconds, and its reference seconds.
        let expires_at = (unix_seconds() + 1800) * if self.issued == 1 { 1000 } else { 1 };
        Reply::json(200, &json!({"access_token": format!("giga-token-{}", self.issued), "expires_at": expires_at}))
    }
}

fn check_request(body: &Value) {
    assert!(body.get("tools").is_none() && body["stream"] == true);
    assert_eq!(body["functions"].is_array(), body["function_call"] == "auto");
    let messages = body["messages"].as_array().unwrap();
    for (index, message) in messages.iter().enumerate() {
        let (role, next) = (&message["role"], messages.get(index + 1).unwrap_or(&Value::Null));
        assert!(message["content"].is_string() && message.get("functions_state_id").is_none());
        assert!(["system", "user", "assistant", "function"].iter().any(|known| role == known) && *role != next["role"]);
        assert_eq!(role == "system", index == 0, "system message must be the first message");
        assert_eq!(
            message["function_call"]["arguments"].is_object(),
            next["role"] == "function",
            "every call must have a result"
        );
        if next["role"] == "function" {
            assert_eq!(next["name"], message["function_call"]["name"]);
            assert!(serde_json::from_str::<Value>(next["content"].as_str().unwrap()).unwrap().is_object());
        }
    }
}

fn reply_to(last: &Value) -> Reply {
    let call = json!({"content": "", "function_call": {"name": "shell", "arguments": {"command": "echo чай"}}, "functions_state_id": "state-1"});
    let (deltas, reason) = match last["content"].as_str().unwrap() {
        "Запусти" => (vec![call], "function_call"),
        "Запретное" => (vec![json!({"content": "Сменим тему."})], "blacklist"),
        "Дорогое" => return Reply::json(402, &json!({"status": 402, "message": "Payment Required"})),
        said => (
            vec![
                json!({"role": "function_in_progress", "content": "ждите"}),
                json!({"content": "Вижу: "}),
                json!({"content": said}),
            ],
            "stop",
        ),
    };
    let mut chunks: Vec<_> = deltas.iter().map(|delta| json!({"choices": [{"index": 0, "delta": delta}]})).collect();
    let end = chunks.last_mut().unwrap();
    end["choices"][0]["finish_reason"] = json!(reason);
    end["usage"] = json!({"prompt_tokens": 90, "completion_tokens": 4, "precached_prompt_tokens": 10});
    Reply::raw(chunks.iter().map(|chunk| format!("data: {chunk}\n\n")).collect::<String>())
        .ending_with("data: [DONE]\n\n")
        .in_chunks_of(7)
}

fn start() -> (Mock, Arc<Mutex<Sber>>, OpenSsl, World) {
    let (sber, openssl, world) = (Arc::new(Mutex::new(Sber::default())), OpenSsl::with_private_ca(), World::empty());
    let shared = sber.clone();
    let mock =
        openssl.secure(Mock::answering("unused").with_front(move |http| Some(shared.lock().unwrap().answer(http))));
    world.configure(&format!(
        "[providers.gigachat]\nbase_url = {:?}\nauth.token_url = \"{}/api/v2/oauth\"\n",
        mock.url(),
        mock.origin()
    ));
    (mock, sber, openssl, world)
}

fn log_in(world: &World, more: &[&str], key: &str) -> Finished {
    world.ctl(&[&["login", "gigachat", "--with-key"], more].concat()).run_with_stdin(key)
}

#[test]
fn each_mistake_at_login_names_its_fix_and_the_root_serves_this_provider_alone() {
    let (mock, _, openssl, world) = start();
    let (config, ca) = (world.read("agentd/config.toml"), openssl.file("ca.der"));
    assert_contains(log_in(&world, &[], KEY).exits(1), "Russian Trusted Root CA");
    assert_contains(log_in(&world, &["--ca-file", &ca], KEY).exits(3), "not for GIGACHAT_API_PERS: pass its --scope");
    assert_contains(
        log_in(&world, &["--ca-file", &ca], "1b4e28ba-2fa1-41d2-883f-0016d3cca427").exits(2),
        "CLIENT_ID:CLIENT_SECRET",
    );
    assert_contains(log_in(&world, &["--ca-file", &ca], "client:wrong").exits(3), "check the authorization key");
    assert_eq!(world.read("agentd/config.toml"), config);

    log_in(&world, &["--ca-file", &ca, "--scope", "b2b"], "client:secret").ok();
    log_in(&world, &["--client-id", "client"], "secret").ok();
    assert_eq!(world.ctl(&["models"]).run().ok(), "MODEL                WINDOW\ngigachat/GigaChat-2  128000\n");
    world.configure(&(world.read("agentd/config.toml") + &mock.provider_table("other", Api::Chat)));
    assert_contains(world.ctl(&["send", "-m", "other/m", "hi"]).run().exits(1), "certificate");
}

#[test]
fn a_login_reaches_a_streamed_answer_with_a_tool_call() {
    let (_mock, sber, openssl, world) = start();
    let typed = format!("{}\n2\n{KEY}\n\n", openssl.file("ca.pem"));
    on_terminal(&world, "agentctl login gigachat", &typed, "The default model is gigachat/GigaChat-2");
    expire(&world, "gigachat");
    let pause = sber.lock().unwrap().pause.clone();
    let finished = pause.send(&world, &["-c", "c", "Запусти"]);
    assert!(finished["text"].as_str().unwrap().starts_with(r#"Вижу: {"result":"чай\n"#), "{finished}");
    assert_eq!(finished["usage"], json!({"input_tokens": 200, "cached_tokens": 20, "output_tokens": 8}));
    assert_contains(world.ctl(&["status"]).run().ok(), "in 29 min, renews");

    sber.lock().unwrap().issued += 1;
    assert_contains(world.ctl(&["send", "-c", "c", "Запретное"]).run().exits(4), "content filter");
    assert_contains(world.ctl(&["send", "Дорогое"]).run().exits(4), "Payment Required");
    world.send("c", "Дальше");
    assert_lacks(sber.lock().unwrap().requests.last().unwrap().to_string(), "Сменим тему");
}

#[test]
fn parallel_calls_of_another_provider_become_pairs() {
    let (_mock, sber, openssl, world) = start();
    let other = Mock::replying([Reply::text("Two.").and_shell("echo 1").and_shell("echo 2"), Reply::text("Done.")]);
    log_in(&world, &["--ca-file", &openssl.file("ca.pem"), "--scope", "B2B"], KEY).ok();
    world.configure(&(world.read("agentd/config.toml") + &other.provider_table("other", Api::Chat)));
    world.ctl(&["send", "-c", "c", "-m", "other/m", "Go"]).run().ok();
    world.ctl(&["send", "-c", "c", "-m", "gigachat/GigaChat-2", "Итог"]).run().ok();
    let request = sber.lock().unwrap().requests.pop().unwrap();
    let roles: Vec<_> =
        request["messages"].as_array().unwrap().iter().map(|message| message["role"].as_str().unwrap()).collect();
    assert_eq!(roles, ["system", "user", "assistant", "function", "assistant", "function", "assistant", "user"]);
}
