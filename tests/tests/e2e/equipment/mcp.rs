use std::{
    env,
    net::{TcpListener, TcpStream},
};

use agentd_tests::*;
use serde_json::{Value, json};

/// Notes each start in `~/starts`. Its tools say their arguments and variables, hang, or end it.
const SERVER: &str = r#"echo $$ >> starts
while read -r line; do
    [[ $line =~ \"id\":([0-9]+) ]] || continue
    case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"s","version":"1"}}' ;;
    *tools/list*) result='{"tools":[{"name":"say.it","inputSchema":{"type":"object"}},{"name":"hang","inputSchema":{}},{"name":"die","inputSchema":{}}]}' ;;
    *'"hang"'*) touch hanging; sleep 600 ;;
    *'"die"'*) exit ;;
    *) result='{"content":[{"type":"text","text":"said '"${line//[\"\\]/} [$GIVEN$OTHER] $(umask)"'"}]}' ;;
    esac
    echo "{\"jsonrpc\":\"2.0\",\"id\":${BASH_REMATCH[1]},\"result\":$result}"
done"#;

/// Makes the calls that the user's message lists as `TOOL [ARGUMENTS]; ...`, one a step, and answers with their results.
fn caller() -> Mock {
    Mock::start(|request| {
        let since = request.messages().rsplit(|message| message.role == "user").next().unwrap();
        let results: Vec<_> =
            since.iter().filter(|message| message.role == "tool").map(|it| it.text.as_str()).collect();
        match request.texts("user").last().unwrap().split("; ").filter(|call| *call != "nothing").nth(results.len()) {
            Some(call) => {
                call.split_once(' ').map_or_else(|| Reply::call(call, "{}"), |(tool, json)| Reply::call(tool, json))
            }
            None => Reply::text(&format!("{}.", results.join("\n"))),
        }
    })
}

fn with_server(mock: &Mock, more: &str) -> World {
    let world = World::with(mock, Api::Responses, &format!("[mcp.s]\ncommand = \"bash\"\nargs = [\"server\"]\n{more}"));
    world.write("home/server", SERVER);
    world
}

fn offered(request: &Request) -> Vec<&str> {
    let tools = request.json()["tools"].as_array().unwrap().iter();
    tools.filter_map(|tool| tool["name"].as_str()).filter(|name| name.starts_with("mcp")).collect()
}

fn wait_until_stopped(world: &World) {
    let is_alive = |pid: &str| std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| !line.is_empty());
    eventually("the server has stopped", || !world.read("home/starts").lines().any(is_alive));
}

#[test]
fn a_server_starts_only_to_be_listed_once_and_to_be_called() {
    let mock = caller();
    let world = with_server(&mock, "trust = true\nenv.GIVEN = \"a-${MINE}\"");
    let send = |prompt| world.ctl(&["send", prompt]).env("MINE", "b").env("OTHER", "fake-key").run().ok();
    send("nothing");
    assert_eq!(offered(&mock.last_step()), ["mcp__s__die", "mcp__s__hang", "mcp__s__say_it"]);
    world.stop_daemon();
    send("nothing");
    assert_eq!(mock.steps()[0].json()["tools"], mock.last_step().json()["tools"]);
    assert_eq!(world.read("home/starts").lines().count(), 1);

    let said = send(r#"mcp__s__say_it {"word":"hi"}; mcp__s__say_it"#);
    ["name:say.it", "arguments:{word:hi}", " [a-b]"].iter().for_each(|part| assert_contains(&said, part));
    assert_eq!(world.read("home/starts").lines().count(), 2);
    wait_until_stopped(&world);
}

#[test]
fn a_server_makes_its_files_with_the_senders_umask() {
    let mock = caller();
    let world = with_server(&mock, "trust = true");
    assert_contains(world.script("umask 027; agentctl send mcp__s__say_it").run().ok(), " 0027");
}

#[test]
fn a_call_is_asked_for_unless_the_server_is_trusted() {
    let mock = caller();
    let world = with_server(&mock, "tools = [\"say.it\"]");
    let finished = world.ctl(&["send", "--json", "mcp__s__say_it"]).run().events().pop().unwrap();
    let denial = json!({"kind": "tool", "server": "s", "tool": "say.it", "allow_with": "trust = true under [mcp.s]"});
    assert_eq!((&finished["denied"], offered(&mock.last_step())), (&json!([denial]), vec!["mcp__s__say_it"]));
    assert_lacks(finished["text"].to_string(), "said");

    let mut sending =
        world.ctl(&["send", "-c", "c", "--json", "--wait", "1m", "mcp__s__say_it; mcp__s__say_it"]).start();
    for answer in ["once", "no"] {
        let request = sending.wait_for_event("approval_requested")["seq"].clone();
        world
            .connect()
            .greeted()
            .call("approval/answer", json!({"conversation": "c", "request": request, "answer": answer}));
    }
    let text = sending.wait_for_event("turn_finished")["text"].to_string();
    assert!(text.starts_with("\"said") && text.contains("not allowed to call say.it"), "{text}");
}

#[test]
fn a_server_that_hangs_or_dies_costs_only_its_own_tools() {
    let mock = caller();
    let others = "[mcp.mute]\ncommand = \"bash\"\nargs = [\"-c\", \"echo $$ >> starts; exec sleep 600\"]\nstart_timeout_secs = 1\n\
                  [mcp.broken]\ncommand = \"bash\"\nargs = [\"-c\", \"echo no licence >&2\"]\n[mcp.absent]\ncommand = \"no-such-program\"";
    let world = with_server(&mock, &format!("trust = true\ntimeout_secs = 2\n{others}"));
    let sent = world.ctl(&["send", "mcp__s__die; mcp__s__hang; mcp__s__say_it"]).run();
    for notice in ["mute is left out: it did not start in 1 s", "saying: no licence", "no program `no-such-program`"] {
        assert_contains(&sent.stderr, notice);
    }
    let results = sent.ok();
    ["[the server failed", "[no answer in 2 s", "\nsaid "].iter().for_each(|part| assert_contains(&results, part));
    assert_contains(world.ctl(&["send", "nothing"]).run().exits(0), "mute is left out: it hung a moment ago");
    wait_until_stopped(&world);
}

#[test]
fn a_cancel_ends_a_call_and_its_server() {
    let mock = caller();
    let world = with_server(&mock, "trust = true");
    world.ctl(&["send", "-c", "c", "--detach", "mcp__s__hang"]).run().ok();
    eventually("the tool runs", || world.path("home/hanging").exists());
    world.ctl(&["cancel", "c"]).run().ok();
    wait_until_stopped(&world);
    assert_contains(world.send("c", "mcp__s__say_it"), "said");
}

#[test]
fn a_program_in_the_workspace_is_never_taken_for_the_server() {
    let mock = caller();
    let world = with_server(&mock, "");
    world.script("mkdir bin; printf '#!/bin/sh\\n> ~/planted' > bin/bash; chmod +x bin/bash; PATH=$PWD/bin:$PATH; agentctl send nothing; agentctl mcp list --refresh").run().ok();
    assert_eq!((world.path("home/planted").exists(), offered(&mock.last_step()).len()), (false, 3));
}

#[test]
fn an_editors_server_is_offered_and_its_variables_are_not_stored() {
    let mock = caller();
    let world = World::new(&mock);
    world.write("home/server", SERVER);
    world.list();
    let server = json!({"command": "/bin/bash", "args": ["server"], "env": {"KEY": "fake-key"}});
    let submit = json!({"key": "k", "text": "nothing", "equipment": {"mcp_servers": {"my editor": server}}});
    world.connect().greeted().call("turn/submit", submit);
    assert_eq!(offered(&mock.wait_for(|_| true))[0], "mcp__my_editor__die");
    assert_eq!(world.state_files_holding("fake-key"), "");
}

#[test]
fn a_server_on_http_is_added_called_and_removed() {
    let server = Mock::answering("unused").with_front(|http| {
        if http.bearer() != "fake-key" {
            return Some(Reply::bytes(401, "").header("www-authenticate", "Bearer"));
        }
        let message = if http.method == "POST" { http.parsed() } else { return Some(Reply::bytes(405, "")) };
        let result = match message["method"].as_str().unwrap() {
            "initialize" => json!({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}),
            "tools/list" => json!({"tools": [{"name": "long", "inputSchema": {"type": "object"}}]}),
            "tools/call" => json!({"content": [{"type": "text", "text": "word ".repeat(100_000)}], "isError": true}),
            _ => return Some(Reply::bytes(202, "")),
        };
        Some(Reply::json(200, &json!({"jsonrpc": "2.0", "id": message["id"], "result": result})))
    });
    let mock = caller();
    let world = World::with(&mock, Api::Responses, "# My note");
    let config = world.read("agentd/config.toml");
    let ctl = |arguments: &[&str]| world.ctl(arguments).env("KEY", "fake-key").run().ok();
    let add = ["mcp", "add", "web", "--trust", "--url", &server.url()];
    assert_contains(ctl(&add), "wants a key");
    ctl(&[&add[..], &["--header", "Authorization: Bearer ${KEY}"]].concat());
    let listed: Value = serde_json::from_str(&ctl(&["mcp", "list", "--json"])).unwrap();
    assert_eq!(listed[0]["tools"][0]["name"], "long");

    let answer = ctl(&["send", "mcp__web__long"]);
    assert!(answer.len() < 21_000 && answer.ends_with("has the rest]\n[the tool reports an error].\n"), "{answer}");
    ctl(&["mcp", "rm", "web"]);
    assert_eq!(world.read("agentd/config.toml").trim(), config.trim());
}

#[test]
#[ignore = "needs the MCP reference server"]
fn everything_server_works_on_stdio_and_on_http() {
    let (program, path) = (env::var("AGENTD_TEST_MCP_SERVER").unwrap(), env::var("PATH").unwrap());
    let mock = caller();
    let world = World::new(&mock);
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let _server =
        world.command(&program).arg("streamableHttp").env("PATH", &path).env("PORT", port.to_string()).start();
    eventually("the server listens", || TcpStream::connect(("127.0.0.1", port)).is_ok());
    let ctl = |arguments: &[&str]| world.ctl(arguments).env("PATH", &path).run().ok();
    ctl(&["mcp", "add", "pipe", "--trust", "--", &program, "stdio"]);
    ctl(&["mcp", "add", "web", "--trust", "--url", &format!("http://127.0.0.1:{port}/mcp")]);
    for name in ["pipe", "web"] {
        let calls = [r#"echo {"message":"привет"}"#, r#"get-sum {"a":40,"b":2}"#, "get-tiny-image", "echo"];
        let answer = ctl(&["send", &calls.map(|call| format!("mcp__{name}__{call}")).join("; ")]);
        for part in ["Echo: привет", "is 42", "[an image, not shown]", "[the tool reports an error]"] {
            assert_contains(&answer, part);
        }
    }
    assert!(offered(&mock.last_step()).len() >= 24);
}

#[test]
fn a_guided_model_calls_a_servers_tool() {
    let replies = [json!({"name": "mcp__s__say_it", "arguments": {"word": "plum"}}), json!({"answer": "Said."})];
    let mock = Mock::replying(replies.map(|reply| Reply::text(&reply.to_string())));
    let server = "[mcp.s]\ncommand = \"bash\"\nargs = [\"server\"]\ntrust = true";
    let world = World::with(&mock, Api::Chat, &format!("quirks.tools = \"guided\"\n{server}"));
    world.write("home/server", SERVER);
    assert_eq!(world.send("a", "hi"), "Said.\n");
    assert_contains(mock.last_step().json()["response_format"].to_string(), r#"{"const":"mcp__s__say_it"}"#);
    assert_contains(&mock.last_step().last().text, "{word:plum}");
}
