//! The OAuth flows, and the network that they run over.

use std::net::{TcpListener, TcpStream};

use agentd_tests::*;
use serde_json::json;

use super::support::*;

#[test]
fn the_callback_takes_only_its_own_sign_in_and_the_browser_gets_the_page() {
    let idp = Idp::start(3600);
    let world = idp.world("");
    let path = install_script(&world, "browser", "echo \"$1\" > ~/page.new; mv ~/page.new ~/page");
    let mut login = world.ctl(&["login", "work"]).env("BROWSER", "browser").env("PATH", path).start();
    let callback = idp.consent(&mut login);
    let _spare = TcpStream::connect(callback.split('/').nth(2).unwrap()).unwrap();
    assert_eq!(visit(&callback.replace("state=", "state=x"), None), 400);
    assert_eq!(visit(&callback, None), 200);
    assert_contains(login.finish().exits(0), "Ready");
    eventually("the browser has run", || world.path("home/page").exists());
    assert_eq!(callback_of(&query_of(world.read("home/page").trim())), callback);
}

#[test]
fn a_refusal_in_the_browser_is_shown_as_text() {
    let idp = Idp::start(3600);
    let world = idp.world("");
    let mut login = world.ctl(&["login", "work"]).start();
    visit(&idp.consent(&mut login).replace("code=the-code", "error=access_denied&error_description=No%1B%5B2J"), None);
    assert_contains(login.finish().exits(3), "refused: No\\u{1b}[2J");
}

#[test]
fn a_taken_port_is_named_and_the_pasted_address_completes_the_login() {
    let (idp, taken) = (Idp::start(3600), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port();
    let world = idp.world(&format!("redirect_uri = \"http://127.0.0.1:{port}\""));
    assert_contains(world.ctl(&["login", "work"]).run().exits(1), format!("Port {port} is taken"));

    let mut login = world.ctl(&["login", "work"]).start_with_open_stdin();
    let callback = idp.consent(&mut login);
    assert_contains(&callback, format!(":{port}?"));
    login.write(format!("{}\n '{callback}' \r\n", callback.replace("state=", "state=x")).as_bytes());
    assert_contains(login.finish().exits(0), "not the end of this sign-in");
    assert_eq!(world.send("c", "hi"), "ok\n");
}

#[test]
fn with_no_browser_the_device_flow_is_taken_and_waits_for_the_user() {
    let idp = Idp::start(3600);
    let world = idp.world(&format!("device_url = \"{}/device\"", idp.mock.origin()));
    let refusal = |code| Reply::json(400, &json!({"error": code}));
    idp.state().failures = vec![refusal("authorization_pending")];
    let stderr = world.ctl(&["login", "work"]).run().exits(0);
    ["https://id.invalid/confirm", "AB-12"].iter().for_each(|part| assert_contains(&stderr, part));

    idp.state().failures = vec![refusal("access_denied")];
    assert_contains(world.ctl(&["login", "work"]).run().exits(3), "access_denied");
    assert_eq!(token(&world, "work"), "access-token-1");
}

#[test]
fn the_proxy_recorded_at_login_carries_login_refresh_and_model_calls() {
    let proxy = Idp::start(3600);
    let world = World::empty();
    configure_oauth(&world, "http://far.invalid", "");
    proxy.log_in(world.ctl(&["login", "work"]).env("http_proxy", proxy.mock.origin()));
    expire(&world, "work");
    assert_eq!((world.send("c", "hi").as_str(), proxy.state().refreshes), ("ok\n", 1));

    expire(&world, "work");
    let dead = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let stderr =
        world.ctl(&["token", "work"]).env("http_proxy", format!("http://me:fake-password@{dead}")).run().exits(1);
    assert_contains(&stderr, format!("through the proxy {dead}"));
    assert_lacks(&stderr, "fake-password");
    assert_eq!(token(&world, "work"), "access-token-3");
}

#[test]
fn a_ca_bundle_recorded_at_login_holds_for_a_sender_with_no_variables() {
    let (mut idp, openssl) = (Idp::start(3600), OpenSsl::with_private_ca());
    idp.mock = openssl.secure(idp.mock);
    let world = idp.world("");
    idp.log_in(world.ctl(&["login", "work"]).env("SSL_CERT_FILE", openssl.file("ca.pem")));
    expire(&world, "work");
    assert_eq!((world.send("c", "hi").as_str(), idp.state().refreshes), ("ok\n", 1));
}

#[test]
fn a_token_that_cannot_be_renewed_is_still_a_bearer_token_for_messages() {
    let idp = Idp::start(3600);
    let world = idp.world("");
    world.configure(&world.read("agentd/config.toml").replace("\"chat\"", "\"messages\""));
    idp.state().failures = vec![Reply::json(200, &json!({"access_token": "only-token"}))];
    idp.state().accepted.insert("only-token".into());
    idp.log_in(&mut world.ctl(&["login", "work"]));
    assert_eq!(world.send("c", "hi"), "ok\n");
}
