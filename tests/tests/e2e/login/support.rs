//! What the login tests share: a user at a browser or terminal, keys, and a strict OAuth server.

use std::{
    collections::{HashMap, HashSet},
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::{Arc, Mutex, MutexGuard},
    time::{SystemTime, UNIX_EPOCH},
};

use agentd_tests::*;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde_json::{Value, json};

pub type Query = HashMap<String, String>;

pub fn token(world: &World, provider: &str) -> String {
    world.ctl(&["token", provider]).run().ok().trim_end().to_owned()
}

pub fn info(status: &mut Command, provider: &str) -> Value {
    status.run().json()["providers"].as_array().unwrap().iter().find(|info| info["name"] == provider).unwrap().clone()
}

pub fn unauthorized() -> Reply {
    Reply::error(401, "invalid_token", "The token is not valid")
}

pub fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// The address that a login tells its user to visit.
pub fn page_of(login: &mut Running) -> String {
    login.wait_for("Sign in at");
    login.wait_for("://").trim().to_owned()
}

/// Runs a command line on a terminal, on which `typed` is typed, until it prints `last`. Returns all that it shows.
pub fn on_terminal(world: &World, line: &str, typed: &str, last: &str) -> String {
    let mut running =
        world.script("NO_COLOR=1 script -qec \"$LINE\" /dev/null").env("LINE", line).start_with_open_stdin();
    running.write(typed.as_bytes());
    running.wait_for(last);
    running.finish().ok()
}

/// Shows that an answer streams: its end is held back until the client has printed its start.
#[derive(Clone, Default)]
pub struct Pause(Arc<Mutex<Option<Gate>>>);

impl Pause {
    pub fn hold(&self, reply: Reply) -> Reply {
        self.0.lock().unwrap().iter().fold(reply, Reply::paused_by)
    }

    /// Returns the turn's last event.
    pub fn send(&self, world: &World, arguments: &[&str]) -> Value {
        let gate = self.0.lock().unwrap().insert(Gate::default()).clone();
        let mut send = world.ctl(&[&["send", "--json"], arguments].concat()).start();
        send.wait_for_event("text_delta");
        gate.open();
        send.finish().events().pop().unwrap()
    }
}

/// Returns a `PATH` that has the script.
pub fn install_script(world: &World, name: &str, body: &str) -> String {
    let script = world.write(&format!("tools/{name}"), format!("#!/bin/sh\n{body}\n"));
    fs::set_permissions(script, fs::Permissions::from_mode(0o755)).unwrap();
    format!("{}:/usr/bin:/bin", world.path("tools").display())
}

/// As after a night's sleep: the stored token ran out while no daemon watched.
pub fn expire(world: &World, provider: &str) {
    world.stop_daemon();
    let file = format!("agentd/state/logins/{provider}.json");
    let mut login: Value = serde_json::from_str(&world.read(&file)).unwrap();
    (login["token"]["expires_at"], login["token"]["renew_at"]) = (json!(2), json!(1));
    world.write(&file, login.to_string());
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

pub fn unbase64(text: &str) -> Vec<u8> {
    BASE64_URL_SAFE_NO_PAD.decode(text).unwrap()
}

/// Cryptography by another implementation than the daemon's, in a folder of its own.
pub struct OpenSsl(pub tempfile::TempDir);

impl OpenSsl {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn with_rsa_key() -> Self {
        let openssl = Self::new();
        openssl.run("genpkey -algorithm RSA -out rsa.pem", b"");
        openssl
    }

    /// With `ca.pem`, `ca.der`, and `server.pem` and `server.key` for loopback.
    pub fn with_private_ca() -> Self {
        let openssl = Self::new();
        let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        openssl.run(&format!("{new} -subj /CN=root -keyout ca.key -out ca.pem"), b"");
        openssl.run("x509 -in ca.pem -outform DER -out ca.der", b"");
        let extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
        openssl.run(
            &format!("{new} -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key {extensions}"),
            b"",
        );
        openssl
    }

    pub fn secure(&self, mock: Mock) -> Mock {
        mock.with_tls(self.file("server.pem").as_ref(), self.file("server.key").as_ref())
    }

    pub fn file(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    /// The input is in the file `input`.
    pub fn run(&self, arguments: &str, input: &[u8]) -> Vec<u8> {
        fs::write(self.file("input"), input).unwrap();
        let output = Command::new("openssl").args(arguments.split(' ')).current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        output.stdout
    }
}

/// Checks a code's redemption against the request to which the user consented.
pub fn check_pkce(asked: &Query, form: &Query) {
    let challenge = base64(OpenSsl::new().run("dgst -sha256 -binary input", form["code_verifier"].as_bytes()));
    assert_eq!((asked["response_type"].as_str(), asked["code_challenge_method"].as_str()), ("code", "S256"));
    assert_eq!((&asked["code_challenge"], asked.get("redirect_uri")), (&challenge, form.get("redirect_uri")));
    assert_eq!((form["grant_type"].as_str(), form["code"].as_str()), ("authorization_code", "the-code"));
}

/// Where the browser is sent once the user has consented.
pub fn callback_of(asked: &Query) -> String {
    format!("{}?code=the-code&state={}", asked["redirect_uri"], asked["state"])
}

/// An OAuth server with single-use refresh tokens, and a model behind it.
pub struct Idp {
    pub mock: Mock,
    state: Arc<Mutex<IdpState>>,
}

#[derive(Default)]
pub struct IdpState {
    pub lifetime: u64,
    pub issued: usize,
    pub refreshes: usize,
    pub accepted: HashSet<String>,
    pub revoked: Vec<String>,
    /// These answer the next requests for a token.
    pub failures: Vec<Reply>,
    /// Holds back the answers to refreshes.
    pub gate: Option<Gate>,
    pub accepts_nothing: bool,
    /// Requests for the pages on which local servers tell their window.
    pub strays: usize,
    asked: Query,
    refresh_tokens: HashSet<String>,
}

impl Idp {
    pub fn start(lifetime: u64) -> Self {
        let state = Arc::new(Mutex::new(IdpState { lifetime, ..IdpState::default() }));
        let shared = state.clone();
        Self { mock: Mock::answering("ok").with_front(move |http| shared.lock().unwrap().answer(http)), state }
    }

    pub fn state(&self) -> MutexGuard<'_, IdpState> {
        self.state.lock().unwrap()
    }

    /// `more` continues the `auth` table.
    pub fn world(&self, more: &str) -> World {
        let world = World::empty();
        configure_oauth(&world, &self.mock.origin(), more);
        world
    }

    /// Consents to a login that is waiting, and returns the address on which the browser ends.
    pub fn consent(&self, login: &mut Running) -> String {
        let asked = query_of(&page_of(login));
        self.state().asked.clone_from(&asked);
        callback_of(&asked)
    }

    pub fn log_in(&self, login: &mut Command) {
        let mut login = login.start();
        assert_eq!(visit(&self.consent(&mut login), None), 200);
        login.finish().ok();
    }

    pub fn signed_in(&self) -> World {
        let world = self.world("");
        self.log_in(&mut world.ctl(&["login", "work"]));
        world
    }
}

pub fn configure_oauth(world: &World, origin: &str, more: &str) {
    world.configure(&format!(
        r#"model = "work/m"
        [providers.work]
        api = "chat"
        base_url = "{origin}/v1"
        context_window = 100000
        [providers.work.auth]
        kind = "oauth"
        client_id = "agentd"
        authorize_url = "{origin}/authorize"
        token_url = "{origin}/token"
        revoke_url = "{origin}/revoke"
        {more}"#
    ));
}

impl IdpState {
    fn answer(&mut self, http: &Http) -> Option<Reply> {
        Some(match http.route() {
            "/token" => self.grant(&http.form()),
            "/device" => {
                let page = "https://id.invalid/confirm";
                Reply::json(
                    200,
                    &json!({"device_code": "the-device", "user_code": "AB-12", "verification_uri": page, "interval": 1}),
                )
            }
            "/props" | "/api/ps" => {
                self.strays += 1;
                unauthorized()
            }
            "/revoke" => {
                self.revoked.push(http.form()["token"].clone());
                Reply::bytes(200, "")
            }
            route if route.starts_with("/v1/") && (self.accepts_nothing || !self.accepted.contains(http.bearer())) => {
                unauthorized()
            }
            _ => return None,
        })
    }

    fn grant(&mut self, form: &Query) -> Reply {
        assert_eq!(form["client_id"], "agentd");
        let is_refresh = form["grant_type"] == "refresh_token";
        self.refreshes += usize::from(is_refresh);
        if let Some(failure) = self.failures.pop() {
            return failure;
        } else if is_refresh {
            assert!(self.refresh_tokens.remove(&form["refresh_token"]), "{} is used twice", form["refresh_token"]);
        } else if form.get("device_code").is_none_or(|code| code != "the-device") {
            check_pkce(&self.asked, form);
        }
        self.issued += 1;
        let [access, refresh] = ["access", "refresh"].map(|kind| format!("{kind}-token-{}", self.issued));
        let reply =
            Reply::json(200, &json!({"access_token": access, "refresh_token": refresh, "expires_in": self.lifetime}));
        self.accepted.insert(access);
        self.refresh_tokens.insert(refresh);
        match &self.gate {
            Some(gate) if is_refresh => reply.paused_by(gate),
            _ => reply,
        }
    }
}
