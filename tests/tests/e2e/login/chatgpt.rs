//! Sign in with ChatGPT, against a server that keeps to what OpenAI documents.

use std::sync::{Arc, Mutex};

use agentd_tests::*;
use serde_json::{Value, json};

use super::support::*;

const SCOPE: &str = "openid profile email offline_access resource.invoke chatgpt.tokens.use.direct";
const RESOURCE: &str = "https://api.openai.com/v1";
const CLIENT: &str = "oaiapp_issued";
const FORBIDDEN: [&str; 9] = [
    "max_output_tokens",
    "temperature",
    "top_p",
    "truncation",
    "metadata",
    "user",
    "safety_identifier",
    "prompt_cache_retention",
    "previous_response_id",
];

struct OpenAi {
    openssl: OpenSsl,
    asked: Query,
    issued: usize,
    is_revoked: bool,
    /// Changes the claims, or the answer, of the next sign-in.
    spoil: fn(&mut Value, &mut Value),
}

impl OpenAi {
    fn answer(&mut self, http: &Http) -> Option<Reply> {
        let json = match http.route() {
            "/api/accounts/oauth/token" => self.grant(http),
            "/api/accounts/oauth/revoke" => {
                let form = http.form();
                assert_eq!(
                    [&form["token"], &form["token_type_hint"], &form["client_id"]],
                    [&self.refresh_token(), "refresh_token", CLIENT]
                );
                self.is_revoked = true;
                json!({})
            }
            "/.well-known/jwks.json" => {
                let modulus = String::from_utf8(self.openssl.run("rsa -in rsa.pem -noout -modulus", b"")).unwrap();
                let digits = modulus.trim().strip_prefix("Modulus=").unwrap();
                let bytes: Vec<_> = (0..digits.len())
                    .step_by(2)
                    .map(|at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap())
                    .collect();
                json!({"keys": [{"kty": "RSA", "n": base64(bytes), "e": "AQAB"}]})
            }
            route if route.starts_with("/v1/") && http.bearer() != format!("access-{}", self.issued) => {
                return Some(unauthorized());
            }
            "/v1/models" => json!({"models": [
                {"slug": "internal", "visibility": "hide"},
                {"slug": "gpt-plan", "visibility": "list", "context_window": 272_000},
            ]}),
            "/v1/responses" => {
                check_request(&http.parsed());
                return None;
            }
            _ => return None,
        };
        Some(Reply::json(200, &json))
    }

    fn refresh_token(&self) -> String {
        format!("refresh-{}", self.issued)
    }

    fn grant(&mut self, http: &Http) -> Value {
        let form = http.form();
        assert_eq!([&form["client_id"], &form["resource"]], [CLIENT, RESOURCE]);
        assert!(!form.contains_key("client_secret") && !form.contains_key("scope"));
        match form.get("refresh_token") {
            Some(token) => assert_eq!(*token, self.refresh_token()),
            None => check_pkce(&self.asked, &form),
        }
        self.issued += 1;
        let issuer = format!("http://{}", http.header("host"));
        let mut claims = json!({"iss": issuer, "aud": [CLIENT], "exp": unix_seconds() + 60, "nonce": self.asked["nonce"], "email": "me@example.org"});
        let mut answer = json!({"access_token": format!("access-{}", self.issued), "refresh_token": self.refresh_token(), "expires_in": 3600, "scope": SCOPE});
        (self.spoil)(&mut claims, &mut answer);
        let signed = format!("{}.{}", base64(r#"{"alg":"RS256"}"#), base64(claims.to_string()));
        let tampering = answer["tampering"].as_str().unwrap_or_default();
        let signature = self.openssl.run("dgst -sha256 -sign rsa.pem input", format!("{signed}{tampering}").as_bytes());
        answer["id_token"] = json!(format!("{signed}.{}", base64(signature)));
        answer
    }
}

fn check_request(body: &Value) {
    assert_eq!((&body["store"], &body["stream"]), (&json!(false), &json!(true)));
    assert!(FORBIDDEN.iter().all(|field| body.get(field).is_none()));
    assert!(
        body["tools"]
            .as_array()
            .into_iter()
            .flatten()
            .all(|tool| tool["type"] == "namespace" && tool["description"].is_string())
    );
    for item in body["input"].as_array().unwrap() {
        assert_ne!(item["role"], "system");
        assert!(item["type"] != "function_call" || item["namespace"] == body["tools"][0]["name"]);
    }
}

fn start(mock: Mock) -> (Mock, Arc<Mutex<OpenAi>>, World) {
    let server = OpenAi {
        openssl: OpenSsl::with_rsa_key(),
        asked: Query::new(),
        issued: 0,
        is_revoked: false,
        spoil: |_, _| {},
    };
    let server = Arc::new(Mutex::new(server));
    let shared = server.clone();
    let mock = mock.with_front(move |http| shared.lock().unwrap().answer(http));
    let world = World::empty();
    world.configure(&format!("[providers.chatgpt]\nbase_url = {:?}\nauth.issuer = {:?}", mock.url(), mock.origin()));
    (mock, server, world)
}

fn log_in(world: &World, server: &Mutex<OpenAi>) -> (Query, Finished) {
    let mut login = world.ctl(&["login", "chatgpt"]).start();
    let page = page_of(&mut login);
    let asked = query_of(&page);
    assert_contains(page, "/api/accounts/authorize?");
    assert_eq!([&asked["scope"], &asked["resource"]], [SCOPE, RESOURCE]);
    assert!(
        asked["redirect_uri"].starts_with("http://127.0.0.1:") && asked["redirect_uri"].ends_with("/auth/callback")
    );
    server.lock().unwrap().asked.clone_from(&asked);
    let issued = if asked["client_id"] == CLIENT { String::new() } else { format!("&client_id={CLIENT}") };
    visit(&(callback_of(&asked) + &issued), None);
    (asked, login.finish())
}

#[test]
fn a_plan_goes_from_login_to_a_streamed_answer_and_keeps_its_ids() {
    let pause = Pause::default();
    let held = pause.clone();
    let (mock, server, world) = start(Mock::start(move |request| match request.last().text.as_str() {
        "Run it" => Reply::shell("echo hi"),
        "More" => Reply::error(429, "subscription_sharing_usage_limit_exceeded", "The plan's limit is reached"),
        _ => held.hold(Reply::text("It said hi.")),
    }));
    let (first, login) = log_in(&world, &server);
    assert_contains(login.exits(0), "The default model is chatgpt/gpt-plan");
    assert_eq!(
        [&first["client_id"], &first["agent_name_hint"], &first["ext_agent_host_id"][..9]],
        ["dynamic_agent_client", "agentd", "urn:uuid:"]
    );
    assert_contains(world.ctl(&["status"]).run().ok(), "me@example.org");
    assert_eq!(world.ctl(&["models"]).run().ok(), "MODEL             WINDOW\nchatgpt/gpt-plan  272000\n");

    expire(&world, "chatgpt");
    assert_eq!(pause.send(&world, &["Run it"])["text"], "It said hi.");
    assert_eq!((mock.last_step().last().role, mock.last_step().bearer()), ("tool", "access-2"));
    assert_contains(world.ctl(&["send", "More"]).run().exits(4), "limit is reached");

    world.ctl(&["logout", "chatgpt"]).run().ok();
    assert!(server.lock().unwrap().is_revoked);
    let (second, login) = log_in(&world, &server);
    login.ok();
    assert_eq!((second["client_id"].as_str(), second.get("agent_name_hint")), (CLIENT, None));
    assert_eq!(second["ext_agent_host_id"], first["ext_agent_host_id"]);
}

#[test]
fn a_sign_in_that_does_not_check_out_is_not_stored() {
    let (_mock, server, world) = start(Mock::answering("OK"));
    let refused = |spoil: fn(&mut Value, &mut Value), cause: &str| {
        server.lock().unwrap().spoil = spoil;
        assert_contains(log_in(&world, &server).1.stderr, cause);
        assert!(!world.state("logins/chatgpt.json").exists());
    };
    refused(|claims, _| claims["iss"] = json!("https://other.invalid"), "another issuer");
    refused(|claims, _| claims["aud"] = json!("other"), "another client");
    refused(|claims, _| claims["nonce"] = json!("other"), "another sign-in");
    refused(|claims, _| claims["exp"] = json!(1), "has expired");
    refused(|_, answer| answer["tampering"] = json!("x"), "signature is wrong");
    refused(|_, answer| answer["scope"] = json!("openid"), "was not granted");
    refused(|_, answer| *answer = json!({"error": "invalid_grant"}), "Plus or Pro");
}

#[test]
fn no_refresh_is_sent_before_the_time_that_the_server_names() {
    let (_mock, server, world) = start(Mock::replying([Reply::text("OK"), unauthorized()]));
    server.lock().unwrap().spoil = |_, answer| answer["earliest_refresh_at"] = json!(unix_seconds() + 1800);
    log_in(&world, &server).1.ok();
    world.ctl(&["send", "hi"]).run().exits(3);
    assert_eq!(token(&world, "chatgpt"), "access-1");
}
