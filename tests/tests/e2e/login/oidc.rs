//! The real `oidc-provider`, which `contrib/check --real` installs and names in the environment.

use std::{
    env,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use agentd_tests::*;
use rustix::process::Signal;

use super::support::*;

const CLIENTS: usize = 20;
const WORKING_TIME: Duration = Duration::from_secs(60);

struct Setup {
    world: World,
    server: Running,
    _model: Mock,
}

fn node(world: &World, arguments: &[&str]) -> Command {
    let mut node = world.command("node");
    for name in ["PATH", "AGENTD_TEST_OIDC"] {
        node.env(name, env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run contrib/check --real")));
    }
    node.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/oidc.mjs")).args(arguments);
    node
}

impl Setup {
    /// The model asks the provider about every token that it is shown.
    fn new() -> Self {
        let world = World::empty();
        let mut server = node(&world, &["serve"]).start();
        let issuer = server.wait_for("issuer http").trim().replace("issuer ", "");
        let me = format!("{issuer}/me");
        let model = Mock::answering("ok")
            .lax()
            .with_front(move |http| (visit(&me, Some(http.bearer())) != 200).then(unauthorized));
        let auth = format!(
            r#"[providers.mock.auth]
            kind = "oauth"
            issuer = "{issuer}"
            client_id = "agentd"
            scopes = ["openid", "offline_access"]
            redirect_uri = "http://127.0.0.1/callback""#
        );
        world.use_mock(&model, Api::Chat, &format!("context_window = 100000\n{auth}"));
        Self { world, server, _model: model }
    }

    fn log_in(&self, flow: &str) {
        let mut login = self.world.ctl(&["login", "mock", "--method", flow]).start_with_open_stdin();
        let end = node(&self.world, &["browse", &page_of(&mut login)]).run().ok();
        match flow {
            "loopback" => assert_eq!(visit(end.trim(), None), 200),
            "verification-code" => login.write(format!("{}\n", query_of(end.trim())["code"]).as_bytes()),
            _ => {}
        }
        login.finish().ok();
    }
}

#[test]
#[ignore = "needs oidc-provider"]
fn oidc_completes_all_three_flows_refreshes_and_revokes() {
    let mut setup = Setup::new();
    for flow in ["loopback", "device", "verification-code"] {
        setup.log_in(flow);
        assert_eq!(setup.world.send("c", "hi"), "ok\n");
        setup.server.wait_for("granted refresh_token");
        assert_contains(setup.world.ctl(&["status"]).run().ok(), "OAuth, alice");
        assert_lacks(setup.world.ctl(&["logout", "mock"]).run().exits(0), "could not be revoked");
        setup.server.wait_for("revoked");
        setup.world.ctl(&["send", "hi"]).run().exits(3);
    }
}

#[test]
#[ignore = "needs oidc-provider"]
fn oidc_serves_twenty_clients_for_a_minute_through_a_restart() {
    let mut setup = Setup::new();
    setup.log_in("loopback");
    let (world, end) = (&setup.world, Instant::now() + WORKING_TIME);
    let work = || {
        let rounds = (0..).take_while(|_| Instant::now() < end);
        rounds
            .inspect(|_| assert!(world.ctl(&["send", "hi"]).run().ok() == "ok\n" && !token(world, "mock").is_empty()))
            .count()
    };
    let turns: usize = thread::scope(|scope| {
        let clients: Vec<_> = (0..CLIENTS).map(|_| scope.spawn(work)).collect();
        let before = world.daemon_pid();
        (0..20).for_each(|_| drop(setup.server.wait_for("granted refresh_token")));
        world.ctl(&["daemon", "restart"]).run().ok();
        assert!(world.daemon_pid() != before && Instant::now() < end);
        clients.into_iter().map(|client| client.join().unwrap()).sum()
    });

    setup.server.signal(Signal::TERM);
    let log = setup.server.finish().stdout;
    ["refused", "revoked"].iter().for_each(|event| assert_lacks(&log, event));
    assert_eq!(log.matches("granted authorization_code").count(), 1);
    println!("{turns} turns and as many tokens, with {} refreshes", log.matches("granted refresh_token").count());
}
