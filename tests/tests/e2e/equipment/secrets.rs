//! Every server here is a mock that the test has started.

use std::{
    path::Path,
    process::Command,
    sync::{Arc, Mutex},
};

use agentd_tests::*;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::obedient;

pub const VALUE: &str = "fake/value+4711=";
const PLACEHOLDER: &str = "agentd-secret-KEY-placeholder";

/// An HTTP server that notes the `authorization` of each request.
struct Server {
    _mock: Mock,
    address: String,
    seen: Arc<Mutex<Vec<String>>>,
}

impl Server {
    fn plain(answer: impl Fn(&Http) -> Reply + Send + Sync + 'static) -> Self {
        Self::on(Mock::answering("unused"), answer)
    }

    /// With a certificate for loopback, from the authority in `ca.pem`.
    fn secure(world: &World, answer: impl Fn(&Http) -> Reply + Send + Sync + 'static) -> Self {
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";
        let script = format!(
            "cd ..; test -e ca.pem && exit; {new} -subj /CN=root -keyout ca.key -out ca.pem && {new} -subj /CN=server \
             -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE \
             -addext subjectAltName=IP:127.0.0.1,DNS:localhost"
        );
        world.script(&script).run().ok();
        Self::on(Mock::answering("unused").with_tls(&world.path("server.pem"), &world.path("server.key")), answer)
    }

    fn on(mock: Mock, answer: impl Fn(&Http) -> Reply + Send + Sync + 'static) -> Self {
        let seen = Arc::new(Mutex::new(Vec::new()));
        let noted = seen.clone();
        let mock = mock.with_front(move |http| {
            noted.lock().unwrap().push(http.header("authorization").to_owned());
            Some(answer(http))
        });
        Self { address: mock.url().split('/').nth(2).unwrap().to_owned(), _mock: mock, seen }
    }

    fn take_seen(&self) -> Vec<String> {
        std::mem::take(&mut self.seen.lock().unwrap())
    }
}

fn store(world: &World, name: &str, host: &str) {
    world.ctl(&["secret", "set", name, "--host", host]).run_with_stdin(format!("{VALUE}\r\n")).ok();
}

/// The value is nowhere, outside the secrets' own folder, that the daemon, the container or the model keeps.
pub fn assert_kept_secret(world: &World, mock: &Mock) {
    let holders = world.state_files_holding(VALUE);
    assert!(holders.lines().all(|file| Path::new(file).starts_with(world.state("secrets"))), "{holders}");
    mock.requests().iter().for_each(|request| assert_lacks(String::from_utf8_lossy(&request.body), VALUE));
}

fn send(world: &World, command: &str) -> Command {
    let mut send = world.ctl(&["send", "-c", "c", "--secret", "KEY", command]);
    send.env("SSL_CERT_FILE", world.path("ca.pem"));
    send
}

fn echo(http: &Http) -> Reply {
    let authorization = http.header("authorization");
    Reply::bytes(200, format!("got {authorization} {}\n", String::from_utf8_lossy(&http.body)))
        .header("x-echo", authorization)
        .in_chunks_of(3)
}

fn basic(credentials: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(credentials))
}

#[test]
fn the_value_reaches_its_host_by_every_way_and_never_comes_back() {
    let mock = obedient();
    let world = World::new(&mock);
    let (secure, plain) = (Server::secure(&world, echo), Server::plain(echo));
    store(&world, "KEY", &format!("{},{}", secure.address, plain.address));
    let by_name = secure.address.replace("127.0.0.1", "localhost");
    for (server, url) in [
        (&secure, format!("https://{}", secure.address)),
        (&secure, format!("https://{by_name}")),
        (&plain, format!("http://{}", plain.address)),
    ] {
        let command = format!(
            "for how in '' '--noproxy ,' '--noproxy , -p'; do curl -isS $how -H \"Authorization: Bearer $KEY\" -d \"$KEY\" {url}; done; \
             curl -sS -u \"anna:$KEY\" {url}; env; cat /proc/*/environ /run/agentd/roots.pem > /tmp/seen"
        );
        let result = send(&world, &command).run().ok();
        let bearer = format!("Bearer {VALUE}");
        assert_eq!(server.take_seen(), [&*bearer, &bearer, &bearer, &basic(&format!("anna:{VALUE}"))], "{result}");
        assert_eq!(result.matches(&format!("got Bearer {PLACEHOLDER} {PLACEHOLDER}\n")).count(), 3, "{result}");
        assert_eq!(result.matches(&format!("x-echo: Bearer {PLACEHOLDER}")).count(), 3, "{result}");
        assert_contains(&result, format!("got {}", basic(&format!("anna:{PLACEHOLDER}")).trim_end_matches('=')));
    }
    assert_contains(mock.last_step().instructions(), "$KEY stands for a secret");
    assert_kept_secret(&world, &mock);
}

#[test]
fn a_reply_is_scrubbed_also_when_it_is_compressed_or_escaped() {
    let mock = obedient();
    let world = World::new(&mock);
    world.write("work/page", format!("{}[{VALUE}]", "x".repeat(100_000)));
    world.script("gzip page").run().ok();
    let zipped = std::fs::read(world.path("work/page.gz")).unwrap();
    std::fs::remove_file(world.path("work/page.gz")).unwrap();
    let server = Server::secure(&world, move |http| match http.route() {
        "/gzip" => Reply::bytes(200, zipped.clone()).header("content-encoding", "gzip"),
        "/br" => Reply::bytes(200, VALUE).header("content-encoding", "br"),
        _ => Reply::bytes(200, r"fake\/value+4711= fake%2Fvalue%2B4711%3D"),
    });
    store(&world, "KEY", &server.address);
    let command = format!(
        "for page in gzip br other; do curl -sS --compressed https://{}/$page | tail -c 200; done",
        server.address
    );
    let result = send(&world, &command).run().ok();
    assert_contains(&result, format!("xx[{PLACEHOLDER}]agentd: the reply is withheld"));
    assert_contains(&result, format!("\n{PLACEHOLDER} {PLACEHOLDER}"));
    assert_lacks(&result, "4711");
}

#[test]
fn the_value_goes_to_no_other_host_and_over_no_unverified_connection() {
    let mock = obedient();
    let world = World::new(&mock);
    let other = Server::plain(echo);
    let elsewhere = format!("http://{}/", other.address);
    let server = Server::secure(&world, move |_| Reply::bytes(302, "").header("location", &elsewhere));
    store(&world, "KEY", &format!("{},203.0.113.7", server.address));
    let fetch = format!("curl -sS --location-trusted -H \"Authorization: $KEY\" https://{}", server.address);
    send(&world, &fetch).args(["--allow-host", &other.address]).run().ok();
    assert_eq!((server.take_seen(), other.take_seen()), (vec![VALUE.into()], vec![PLACEHOLDER.into()]));

    assert_contains(send(&world, &fetch).env_remove("SSL_CERT_FILE").run().ok(), "certificate");
    assert!(server.take_seen().is_empty());

    // An address from the range for documentation. With this proxy, only the mock could be connected to.
    let mut plain = send(&world, "curl -sS -H \"Authorization: $KEY\" http://203.0.113.7/");
    assert_contains(plain.env("http_proxy", format!("http://{}", other.address)).run().ok(), "only over https://");
    assert!(other.take_seen().is_empty());
}

#[test]
fn a_secret_lasts_one_turn_also_for_a_process_that_lives_on() {
    let mock = obedient();
    let world = World::new(&mock);
    let server = Server::plain(echo);
    store(&world, "KEY", &server.address);
    world.use_mock(&mock, Api::Responses, &format!("[sandbox]\nallow_hosts = [\"{}\"]", server.address));
    world.script("mkfifo go done").run().ok();
    let fetch = format!("curl -sS -H 'Authorization: {PLACEHOLDER}' http://{}", server.address);
    send(&world, &format!("(cat go; {fetch} > done; sleep 600) & {fetch}")).run().ok();
    world.write("work/go", "");
    world.read("work/done");
    assert!(world.send("c", &format!("echo \"[$KEY]\"; {fetch}")).starts_with("[]\n"));
    assert_eq!(server.take_seen(), [VALUE, PLACEHOLDER, PLACEHOLDER]);
}

#[test]
fn secrets_are_listed_and_removed_and_mistakes_are_named() {
    let mock = obedient();
    let world = World::new(&mock);
    let set = |name, host, value| world.ctl(&["secret", "set", name, "--host", host]).run_with_stdin(value).exits(2);
    assert_contains(set("../KEY", "example.org", VALUE), "named like a variable");
    assert_contains(set("KEY", "*", VALUE), "needs the hosts");
    assert_contains(set("KEY", "*.org", VALUE), "needs the hosts");
    assert_contains(set("KEY", "example.org", "short"), "from 8 to");
    assert_contains(set("KEY", "example.org", "first line\nsecond"), "one line");
    assert_contains(send(&world, "true").run().exits(2), "agentctl secret set KEY --host");

    store(&world, "KEY", "*.example.org");
    assert_eq!(
        world.ctl(&["secret", "list", "--json"]).run().json(),
        json!([{"name": "KEY", "hosts": ["*.example.org"]}])
    );
    assert_contains(send(&world, "true").args(["--sandbox", "off"]).run().exits(2), "--sandbox workspace");
    assert_contains(world.state_files_holding(VALUE), "secrets/KEY.json");
    world.ctl(&["secret", "rm", "KEY"]).run().ok();
    assert_eq!(world.state_files_holding(VALUE), "");
    assert!(mock.requests().is_empty());
}

#[test]
#[ignore = "needs Node and Python"]
fn clients_git_node_and_python_get_the_value_put_in() {
    let mock = obedient();
    let world = World::new(&mock);
    let commit = "1".repeat(40);
    let refs = format!("{commit}\trefs/heads/main\n");
    let server = Server::secure(&world, move |http| match (http.route(), http.header("authorization")) {
        (_, "") => Reply::bytes(401, "").header("www-authenticate", "Basic realm=\"git\""),
        ("/repo/info/refs", _) => Reply::bytes(200, refs.clone()).header("content-type", "text/plain"),
        ("/repo/HEAD", _) => Reply::bytes(200, "ref: refs/heads/main\n"),
        _ => echo(http),
    });
    store(&world, "KEY", &server.address);
    let address = &server.address;
    let git = format!("git ls-remote https://anna:$KEY@{address}/repo");
    let node = format!(
        "node -e \"fetch('https://{address}', {{headers: {{authorization: process.env.KEY}}}}).then(r => r.text()).then(console.log)\""
    );
    let python = format!(
        "python3 -c \"import os, urllib.request as u; \
         print(u.urlopen(u.Request('https://{address}', headers={{'authorization': os.environ['KEY']}})).read())\""
    );
    let echoed = format!("got {PLACEHOLDER}");
    for (command, sent, shown) in [
        (git, basic(&format!("anna:{VALUE}")), &commit),
        (node, VALUE.into(), &echoed),
        (python, VALUE.into(), &echoed),
    ] {
        // Directly, and then through the proxy, as to any other host.
        let mut twice = send(&world, &format!("{command}; unset no_proxy NO_PROXY; {command}"));
        let result = twice.env("PATH", "/usr/local/bin:/usr/bin:/bin").run().ok();
        assert!(result.matches(shown.as_str()).count() >= 2 && result.ends_with("[exit code 0]\n"), "{result}");
        assert_eq!(server.take_seen().pop(), Some(sent));
    }
    assert_kept_secret(&world, &mock);
}
