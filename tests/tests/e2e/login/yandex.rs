//! Yandex AI Studio, against a server that keeps to what Yandex documents.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use agentd_tests::*;
use serde_json::{Value, json};

use super::support::*;

const API_KEY: &str = "AQVN-api-key";
const NEW_TOKEN_REFUSAL: &str =
    "OAuth token for user 'u', issued after '2026-06-01', is not supported for IAM token exchange";

struct Cloud {
    openssl: OpenSsl,
    asked: Query,
    exchanges: usize,
    revoked: Vec<Value>,
    has_two_folders: bool,
}

impl Cloud {
    fn answer(&mut self, http: &Http) -> Option<Reply> {
        let query = query_of(&http.path);
        let is_iam = http.bearer().starts_with("t1.");
        let json = match http.route() {
            "/iam/v1/tokens" => return Some(self.exchange(http)),
            "/iam/v1/tokens:revoke" => {
                self.revoked.push(http.parsed()["iamToken"].clone());
                json!({})
            }
            route @ ("/oauth/token" | "/id/token") => {
                check_pkce(&self.asked, &http.form());
                json!({"access_token": if route == "/id/token" { "y0_new-token" } else { "t1.from-browser" }, "expires_in": 43_200})
            }
            "/rm/clouds" if is_iam => match query.get("pageToken").map(String::as_str) {
                None => json!({"clouds": [{"id": "empty", "name": "Empty"}], "nextPageToken": "a+b="}),
                Some(page) => json!({"clouds": [{"id": "full", "name": page}]}),
            },
            "/rm/folders" if is_iam => {
                let folder = |id, is_active| json!({"id": id, "name": "default", "status": if is_active { "ACTIVE" } else { "DELETING" }});
                match (query["cloudId"].as_str(), query.contains_key("pageToken")) {
                    ("empty", _) => json!({}),
                    (_, false) => json!({"folders": [folder("b1gother", self.has_two_folders)], "nextPageToken": "2"}),
                    (_, true) => json!({"folders": [folder("b1gmine", true)]}),
                }
            }
            _ if !is_iam && http.bearer() != API_KEY => {
                return Some(Reply::json(401, &json!({"error": "Unknown api key", "code": 16})));
            }
            route => {
                assert_eq!(
                    ["openai-project", "x-folder-id", "x-data-logging-enabled"].map(|name| http.header(name)),
                    ["b1gmine", "b1gmine", "false"]
                );
                match route {
                    "/v1/models" => {
                        json!({"data": [{"id": "emb://b1gmine/text-search/latest"}, {"id": "gpt://b1gmine/yandexgpt/rc"}]})
                    }
                    "/v1/models-codex" => json!({"models": [{"slug": "pro-model", "context_window": 400_000}]}),
                    _ if http.method == "GET" => return None,
                    _ => {
                        let body = http.parsed();
                        assert!(body["model"].as_str().unwrap().starts_with("gpt://b1gmine/"));
                        assert!(
                            ["truncation", "reasoning", "prompt_cache_key"]
                                .iter()
                                .all(|field| body.get(field).is_none())
                        );
                        return None;
                    }
                }
            }
        };
        Some(Reply::json(200, &json))
    }

    fn exchange(&mut self, http: &Http) -> Reply {
        let body = http.parsed();
        if let Some(jwt) = body["jwt"].as_str() {
            let (signed, signature) = jwt.rsplit_once('.').unwrap();
            let [header, claims]: [Value; 2] =
                [0, 1].map(|index| serde_json::from_slice(&unbase64(signed.split('.').nth(index).unwrap())).unwrap());
            assert_eq!(header, json!({"typ": "JWT", "alg": "PS256", "kid": "key-id"}));
            let (audience, issued) =
                (format!("http://{}{}", http.header("host"), http.path), claims["iat"].as_u64().unwrap());
            assert_eq!(claims, json!({"iss": "sa-id", "aud": audience, "iat": issued, "exp": issued + 3600}));
            assert!(issued.abs_diff(unix_seconds()) < 100);
            fs::write(self.openssl.file("signature"), unbase64(signature)).unwrap();
            let padding = "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:32";
            self.openssl.run(
                &format!("dgst -sha256 {padding} -prverify rsa.pem -signature signature input"),
                signed.as_bytes(),
            );
        } else if body["yandexPassportOauthToken"] != "y0_old-token" {
            return Reply::json(400, &json!({"code": 3, "message": NEW_TOKEN_REFUSAL}));
        }
        self.exchanges += 1;
        let expiry = humantime::format_rfc3339_nanos(SystemTime::now() + Duration::from_secs(43_200)).to_string();
        Reply::json(200, &json!({"iamToken": format!("t1.exchanged-{}", self.exchanges), "expiresAt": expiry}))
    }
}

struct Setup {
    world: World,
    mock: Mock,
    pause: Pause,
    cloud: Arc<Mutex<Cloud>>,
}

impl Setup {
    fn new(provider: &str) -> Self {
        let cloud = Cloud {
            openssl: OpenSsl::new(),
            asked: Query::new(),
            exchanges: 0,
            revoked: Vec::new(),
            has_two_folders: false,
        };
        let cloud = Arc::new(Mutex::new(cloud));
        let shared = cloud.clone();
        let pause = Pause::default();
        let held = pause.clone();
        let mock = Mock::start(move |_| held.hold(Reply::text("Привет!")))
            .with_front(move |http| shared.lock().unwrap().answer(http));
        let (world, origin) = (World::empty(), mock.origin());
        world.configure(&format!(
            r#"[providers.{provider}]
            base_url = "{origin}/v1"
            [providers.{provider}.auth]
            iam_url = "{origin}/iam/v1/tokens"
            resource_manager_url = "{origin}/rm"
            yandex_id_url = "{origin}/id"
            authorize_url = "{origin}/oauth/authorize"
            token_url = "{origin}/oauth/token""#
        ));
        Self { world, mock, pause, cloud }
    }

    /// Sends to the default model, and returns the token that went with it.
    fn streams_an_answer(&self) -> String {
        assert_eq!(self.pause.send(&self.world, &["Привет"])["text"], "Привет!");
        self.mock.last_step().bearer().to_owned()
    }

    fn install_yc(&self) -> String {
        let script = r#"[ "$*" = "iam create-token --no-user-output --no-browser" ] || exit 9
            [ -e ~/yc-session ] || { echo "ERROR: the session has expired" >&2; exit 1; }
            echo "A new version is out"; cat ~/yc-session"#;
        install_script(&self.world, "yc", script)
    }
}

#[test]
fn yc_is_the_default_and_its_own_expiry_ends_no_login() {
    let setup = Setup::new("yandex");
    let world = &setup.world;
    assert_contains(
        world.ctl(&["login", "yandex"]).run().exits(2),
        "another --method: browser, service-account, api-key",
    );
    let path = setup.install_yc();
    assert_contains(world.ctl(&["login", "yandex"]).env("PATH", &path).run().exits(3), "yc init");
    world.write("home/yc-session", "t1.first");
    assert_contains(
        world.ctl(&["login", "yandex"]).env("PATH", &path).run().exits(0),
        "The default model is yandex/yandexgpt/rc",
    );
    assert_eq!(setup.streams_an_answer(), "t1.first");
    assert_eq!(setup.mock.last_step().json()["model"], "gpt://b1gmine/yandexgpt/rc");

    expire(world, "yandex");
    fs::remove_file(world.path("home/yc-session")).unwrap();
    assert_contains(world.ctl(&["send", "hi"]).run().exits(3), "the session has expired");
    world.write("home/yc-session", "t1.second");
    assert_eq!(setup.streams_an_answer(), "t1.second");
}

#[test]
fn a_service_account_renews_unattended_and_logout_revokes_its_token() {
    let setup = Setup::new("yandex");
    let openssl = OpenSsl::with_rsa_key();
    let pem = format!(
        "PLEASE DO NOT REMOVE THIS LINE! Key ID <key-id>\n{}",
        fs::read_to_string(openssl.file("rsa.pem")).unwrap()
    );
    setup.cloud.lock().unwrap().openssl = openssl;
    let login = |key: &str| setup.world.ctl(&["login", "yandex", "--with-key"]).run_with_stdin(key);
    let file = |pem| json!({"id": "key-id", "service_account_id": "sa-id", "private_key": pem}).to_string();
    assert_contains(login("{\"id\": 1}").exits(2), "yc iam key create");
    assert_contains(login(&file("lost")).exits(3), "no PEM private key");
    login(&file(&pem)).ok();
    expire(&setup.world, "yandex");
    assert_eq!(setup.streams_an_answer(), "t1.exchanged-2");
    assert_contains(setup.world.ctl(&["status"]).run().ok(), "in 11 h, renews  service account sa-id, folder b1gmine");
    setup.world.ctl(&["logout", "yandex"]).run().ok();
    assert_eq!(setup.cloud.lock().unwrap().revoked, ["t1.exchanged-2"]);
}

#[test]
fn an_api_key_needs_its_folder_whether_stored_or_exported() {
    let setup = Setup::new("yandex");
    let send = || {
        let mut send = setup.world.ctl(&["send", "-m", "yandex/aliceai-llm", "hi"]);
        send.env("YC_API_KEY", API_KEY);
        send
    };
    assert_contains(send().run().exits(3), "YC_FOLDER_ID");
    assert_eq!(send().env("YC_FOLDER_ID", "b1gmine").run().ok(), "Привет!\n");

    let login =
        |more: &[&str], key| setup.world.ctl(&[&["login", "yandex", "--with-key"], more].concat()).run_with_stdin(key);
    assert_contains(login(&[], API_KEY).exits(2), "--folder ID");
    assert_contains(login(&[], "t1.short-lived").exits(2), "IAM token");
    assert_contains(login(&["--folder", "b1g/../x"], API_KEY).exits(2), "letters and digits");
    assert_contains(login(&["--folder", "b1gmine"], "AQVN-wrong").exits(3), "Unknown api key");
    login(&["--folder", "b1gmine"], API_KEY).ok();
    assert_eq!(setup.streams_an_answer(), API_KEY);
}

#[test]
fn the_browser_flow_reaches_the_subscription_endpoint() {
    let setup = Setup::new("yandex-subscription");
    let arguments = ["login", "yandex-subscription", "--method", "browser", "--client-id", "mine"];
    assert_contains(setup.world.ctl(&arguments[..4]).run().exits(2), "--client-id");
    let mut login = setup.world.ctl(&arguments).start();
    let asked = query_of(&page_of(&mut login));
    assert_eq!([&asked["client_id"], &asked["scope"]], ["mine", "openid"]);
    setup.cloud.lock().unwrap().asked.clone_from(&asked);
    visit(&callback_of(&asked), None);
    assert_contains(login.finish().exits(0), "yandex-subscription/pro-model");
    assert_eq!((setup.streams_an_answer().as_str(), setup.mock.last_step().api), ("t1.from-browser", Api::Responses));

    expire(&setup.world, "yandex-subscription");
    assert_contains(setup.world.ctl(&["send", "hi"]).run().exits(3), "its token has expired");
}

#[test]
fn a_new_yandex_id_token_is_refused_with_the_other_ways_and_an_old_one_works() {
    let setup = Setup::new("yandex");
    let mut login =
        setup.world.ctl(&["login", "yandex", "--method", "yandex-id", "--client-id", "mine"]).start_with_open_stdin();
    let asked = query_of(&page_of(&mut login));
    assert_eq!(
        [&asked["scope"], &asked["redirect_uri"]],
        ["cloud:auth", &format!("{}/id/verification_code", setup.mock.origin())]
    );
    setup.cloud.lock().unwrap().asked = asked;
    login.write(b"the-code\n");
    assert_contains(login.finish().exits(3), "another --method: yc, browser, service-account, api-key");

    setup.world.ctl(&["login", "yandex", "--with-key"]).run_with_stdin("y0_old-token").ok();
    assert_eq!(setup.streams_an_answer(), "t1.exchanged-1");
}

#[test]
fn among_several_folders_the_user_chooses_the_one_that_pays() {
    let setup = Setup::new("yandex");
    setup.cloud.lock().unwrap().has_two_folders = true;
    let path = setup.install_yc();
    setup.world.write("home/yc-session", "t1.first");
    let stderr = setup.world.ctl(&["login", "yandex"]).env("PATH", &path).run().exits(2);
    assert_contains(stderr, "--folder with one of b1gother (default in a+b=), b1gmine (default in a+b=)");

    let shown = on_terminal(&setup.world, &format!("PATH=$PATH:{path} agentctl login yandex"), "\n\n2\n\n", "Ready");
    ["12 hours", "yc iam key create", "Type a number"].iter().for_each(|part| assert_contains(&shown, part));
    assert_eq!(setup.streams_an_answer(), "t1.first");
}
