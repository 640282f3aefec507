//! The way out of the sandbox. Every server here is a mock that the test has started.

use agentd_tests::*;
use serde_json::json;

/// A web server, with its `HOST:PORT`.
pub fn server(page: &str) -> (Mock, String) {
    let server = Mock::answering("unused").with_page("/page", json!(page));
    let address = server.url().split('/').nth(2).unwrap().to_owned();
    (server, address)
}

/// Directly, as a plain proxy request, and through a tunnel.
fn fetch_three_ways(address: &str) -> String {
    format!(
        "for how in '' '--noproxy ,' '--noproxy , -p'; do curl -sSf $how http://{address}/page 2> /dev/null || echo -n -; done"
    )
}

#[test]
fn an_allowed_server_is_reached_in_every_way_and_another_in_none() {
    let ((_allowed, allowed), (_other, other)) = (server("A"), server("B"));
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let command =
        format!("{}; {}; env -i curl -s http://{other}/page", fetch_three_ways(&allowed), fetch_three_ways(&other));
    let sent = world.ctl(&["send", "-c", "c", "--json", "--allow-host", &allowed, &command]).run();
    let finished = sent.events().pop().unwrap();
    assert!(finished["text"].as_str().unwrap().starts_with("\"A\"\"A\"\"A\"---\n[exit code 7]"), "{finished}");
    assert_contains(finished["text"].as_str().unwrap(), format!("--allow-host {other}"));
    assert_eq!(
        finished["denied"],
        json!([{"kind": "host", "host": other, "allow_with": format!("--allow-host {other}")}])
    );
    assert_contains(sent.exits(0), format!("denied: connect to {other}"));

    let decisions = world.ctl(&["show", "c", "--network"]).run().ok();
    assert_eq!(decisions.matches(&format!("allowed  {allowed}")).count(), 3, "{decisions}");
    assert!(decisions.contains(&format!("denied   {other}")) && !decisions.contains(&format!("allowed  {other}")));
}

#[test]
fn a_flag_lasts_one_turn_also_for_a_container_that_lives_on() {
    let (_server, address) = server("A");
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let fetch = fetch_three_ways(&address);
    world.script("mkfifo go done").run().ok();
    let between_turns = format!("(cat go; ({fetch}) > done; sleep 600) & {fetch}");
    assert_contains(
        world.ctl(&["send", "-c", "c", "--allow-host", &address, &between_turns]).run().ok(),
        "\"A\"\"A\"\"A\"",
    );
    world.write("work/go", "");
    assert_eq!(world.read("work/done"), "---");
    assert!(world.send("c", &fetch).starts_with("---"));
}

#[test]
fn the_config_allows_ports_and_wildcards_and_deny_wins() {
    let ((_first, first), (_second, second), (_third, third)) = (server("A"), server("B"), server("C"));
    let port = |address: &str| address.rsplit(':').next().unwrap().to_owned();
    let mock = Mock::obedient();
    let config = format!(
        "[sandbox]\nports = [{}, {}]\nallow_hosts = [\"*:*\"]\ndeny_hosts = [\"localhost:{1}\"]",
        port(&first),
        port(&second)
    );
    let world = World::with(&mock, Api::Chat, &config);
    let result = world.send("c", &[&first, &second, &third].map(|address| fetch_three_ways(address)).join("; "));
    // A wildcard never covers this machine.
    assert!(result.starts_with("\"A\"\"A\"\"A\"------"), "{result}");
    assert_contains(result, "a change to deny_hosts");
    assert_contains(world.ctl(&["send", "--allow-host", "not a host", "hi"]).run().exits(2), "*.example.org");
}

#[test]
fn a_name_that_is_not_allowed_is_refused_with_the_flag_that_would_allow_it() {
    let mock = Mock::obedient();
    let result = World::new(&mock).send("c", "curl -s http://denied.invalid/; curl -s https://denied.invalid/");
    assert_contains(&result, "agentd: not allowed to connect to denied.invalid:80");
    assert_contains(&result, "--allow-host denied.invalid:443");
}

#[test]
fn the_users_own_proxy_is_used_and_its_password_stays_outside() {
    let upstream = Mock::answering("through the proxy");
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let body = json!({"messages": [{"role": "system", "content": "x"}]});
    // An address from the range for documentation, which is public and needs no look-up. Only the mock is connected to.
    let command = format!("curl -s -d '{body}' http://203.0.113.7/v1/chat/completions; env");
    let mut send = world.ctl(&["send", "--allow-host", "203.0.113.7", &command]);
    let result =
        send.env("http_proxy", upstream.url().replace("//", "//anna:fake%2Dsecret@").replace("/v1", "")).run().ok();
    assert_contains(&result, "proxy\"");
    assert_lacks(&result, "secret");
    let request = upstream.last_step();
    assert_eq!(
        (request.path.as_str(), request.headers["proxy-authorization"].as_str()),
        ("http://203.0.113.7:80/v1/chat/completions", "Basic YW5uYTpmYWtlLXNlY3JldA==")
    );
}

#[test]
fn nonsense_sent_to_the_proxy_costs_only_that_connection() {
    let (_server, address) = server("A");
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let command = format!(
        "for text in 'GET /relative HTTP/1.1' 'CONNECT : HTTP/1.1' '\\x00\\xff'; do exec 3<> /dev/tcp/127.0.0.1/${{http_proxy##*:}}; \
         printf \"$text\\r\\n\\r\\n\" >&3; head -n 1 <&3; done; {}",
        fetch_three_ways(&address)
    );
    let result = world.ctl(&["send", "--allow-host", &address, &command]).run().ok();
    assert!(result.starts_with(&("HTTP/1.1 400 Bad Request\r\n".repeat(3) + "\"A\"\"A\"\"A\"")), "{result}");
}
