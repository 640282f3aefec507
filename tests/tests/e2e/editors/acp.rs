//! `agentctl acp` against a scripted editor.

use std::fs;

use agentd_tests::*;
use serde_json::{Value, json};

use super::{
    WAIT_FOR_GO, edit,
    editor::{Editor, of_kind, screen},
    outside,
};

const PERMISSION: &str = "session/request_permission";

#[test]
fn a_turn_shows_its_thoughts_plan_commands_and_diffs_and_loads_the_same() {
    let plan = json!({"steps": [{"text": "Look", "status": "completed"}, {"text": "Fix"}]});
    let mock = Mock::replying([
        Reply::text("Looking.").reasoning("Hmm.").and_call("plan", plan),
        Reply::shell("echo '```'; exit 3"),
        edit("a.txt", "-- two", "++ два"),
        Reply::text("Done."),
    ]);
    let world = World::new(&mock);
    let file = world.write("work/a.txt", "one\n-- two\nthree");
    let mut editor = Editor::in_new_session(&world);
    assert!(world.list().is_empty());
    let live = editor.turn("Fix it");

    let shown = [
        "agent_thought: Hmm.",
        "agent: Looking.",
        "echo '```'; exit 3: failed",
        "edit a.txt: completed",
        "agent: Done.",
    ];
    assert_eq!(screen(&live), shown);
    assert_eq!(
        of_kind(&live, "plan")[0]["entries"][1],
        json!({"content": "Fix", "status": "pending", "priority": "medium"})
    );
    let results: Vec<_> =
        of_kind(&live, "tool_call_update").into_iter().filter(|update| update["status"].is_string()).collect();
    assert_eq!(results[0]["content"][0]["content"]["text"], "````\n```\n[exit code 3]\n````\n");
    let diff = json!({"type": "diff", "path": file, "oldText": "one\n-- two\nthree", "newText": "one\n++ два\nthree"});
    assert_eq!(results[1]["content"], json!([diff]));
    assert_eq!(of_kind(&live, "session_info_update")[0]["title"], "Fix it");

    let mut other = Editor::start(&world);
    other.open("session/load", Some(editor.name()));
    assert_eq!(screen(&other.updates()), [&["user: Fix it"], &shown[..]].concat());
    other.open("session/resume", Some(editor.name()));
    assert_eq!(screen(&other.turn("Again")), ["agent: Done."]);
    editor.wait_for("Again");
}

#[test]
fn the_window_and_compactions_are_shown() {
    let gate = Gate::default();
    let summary = Reply::text("The gist.").paused_by(&gate);
    let mock = Mock::start(
        move |request| if request.is_summary() { summary.clone() } else { Reply::text("Noted.").usage(Some(700)) },
    );
    let world = World::with(&mock, Api::Responses, "context_window = 20000");
    let (mut editor, _) = Editor::with(&world, json!({"session": {"compaction": {}, "notices": {}}}));
    editor.open("session/new", None);
    editor.prompt("Hello");
    let usage = &editor.wait_for("usage_update")["params"]["update"];
    assert!((700..720).contains(&usage["used"].as_u64().unwrap()) && usage["size"] == 20_000, "{usage}");

    editor.turn(&"word ".repeat(3000));
    editor.turn("And more");
    editor.prompt("/compact the words");
    let started = editor.wait_for("compaction_update")["params"]["update"].take();
    gate.open();
    let ended = editor.wait_for(r#""summary":"#)["params"]["update"].take();
    assert_eq!([&started["status"], &ended["status"]], ["in_progress", "completed"]);
    assert_eq!(started["compactionId"], ended["compactionId"]);
    assert_contains(mock.summaries()[0].text(), "the words");
}

#[test]
fn a_permission_is_granted_refused_or_withdrawn() {
    let mock = Mock::start(|request| match request.last() {
        result if result.role == "tool" => Reply::text("Over."),
        message => outside(&message.text),
    });
    let world = World::new(&mock);
    let mut editor = Editor::in_new_session(&world);
    for (option, status) in [("once", "completed"), ("no", "failed"), ("never heard of", "failed")] {
        let id = editor.prompt("echo >> ~/runs");
        let request = editor.wait_for(PERMISSION);
        editor.answer(&request, option);
        assert_eq!(editor.stop_reason(&id), "end_turn");
        assert_eq!(
            screen(&editor.updates())[1],
            format!("Allow it to run outside the sandbox: echo >> ~/runs?: {status}")
        );
        assert_eq!(world.read("home/runs"), "\n");
    }

    let id = editor.prompt("echo >> ~/runs");
    let request = editor.wait_for(PERMISSION);
    editor.cancel();
    editor.send(json!({"id": request["id"], "result": {"outcome": {"outcome": "cancelled"}}}));
    assert_eq!(editor.stop_reason(&id), "cancelled");
    assert_lacks(screen(&editor.updates()).concat(), "answered already");

    let id = editor.prompt("echo >> ~/runs");
    let request = editor.wait_for(PERMISSION);
    let mut other = Editor::start(&world);
    other.open("session/resume", Some(editor.name()));
    let same = other.wait_for(PERMISSION);
    other.answer(&same, "conversation");
    assert_eq!(editor.wait_for("$/cancel_request")["params"]["requestId"], request["id"]);
    editor.send(json!({"id": request["id"], "error": {"code": -32800, "message": "cancelled"}}));
    assert_eq!(editor.stop_reason(&id), "end_turn");
    editor.turn("echo >> ~/runs");
    assert_eq!(world.read("home/runs"), "\n\n\n");
}

#[test]
fn cancel_and_close_end_the_editors_own_turns_and_leaving_ends_none() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let mut editor = Editor::in_new_session(&world);
    let name = editor.name().to_owned();
    let at_once = editor.prompt(WAIT_FOR_GO);
    editor.cancel();
    assert_eq!(editor.stop_reason(&at_once), "cancelled");

    let theirs = world.ctl(&["send", "-c", &name, WAIT_FOR_GO]).start();
    editor.wait_for("user_message_chunk");
    let queued = editor.prompt("echo never");
    editor.cancel();
    assert_eq!(editor.stop_reason(&queued), "cancelled");
    let go = world.write("work/go", "");
    theirs.finish().ok();
    fs::remove_file(go).unwrap();

    let closed = editor.prompt("echo clos''ing; sleep 600");
    editor.wait_for("closing");
    editor.request("session/close", json!({}));
    assert_eq!(editor.stop_reason(&closed), "cancelled");
    assert_eq!(editor.error("session/prompt", json!({"prompt": []}))["code"], -32002);

    editor.open("session/resume", Some(&name));
    editor.prompt(WAIT_FOR_GO);
    editor.wait_for("waiting");
    drop(editor);
    world.write("work/go", "");
    world.ctl(&["attach", &name]).run().ok();
    let endings: Vec<_> = world.entries(&name, "turn_finished").iter().map(|entry| entry["status"].clone()).collect();
    assert_eq!(endings, ["cancelled", "cancelled", "completed", "cancelled", "completed"]);
}

#[test]
fn a_session_outlives_the_daemon_but_does_not_keep_it_running() {
    let mock = Mock::replying([Reply::text("First.").and_shell(WAIT_FOR_GO), Reply::text("Last.")]);
    let world = World::new(&mock);
    let mut editor = Editor::in_new_session(&world);
    let id = editor.prompt("Go");
    editor.wait_for("waiting");
    world.kill_daemon();
    assert_eq!(editor.stop_reason(&id), "end_turn");
    let recovered = "agent: > the turn goes on from its last step";
    assert_eq!(
        screen(&editor.updates()),
        ["agent: First.", &format!("{WAIT_FOR_GO}: failed"), recovered, "agent: Last."]
    );

    world.stop_daemon();
    // Longer than the bridge waits between two tries.
    std::thread::sleep(std::time::Duration::from_millis(400));
    assert_eq!(world.daemon_pid(), None);
    world.send(editor.name(), "From a script");
    editor.wait_for("Last.");
    assert_eq!(screen(&editor.updates()), ["user: From a script", "agent: Last."]);
    world.ctl(&["rm", editor.name()]).run().ok();
    editor.wait_for("was removed");
}

#[test]
fn a_turn_goes_on_through_a_restart_with_the_editors_key() {
    let mock = Mock::replying([Reply::shell(WAIT_FOR_GO), Reply::text("Last.")]);
    let world = World::with(&mock, Api::Responses, "auth.kind = \"api-key\"");
    let mut editor = Editor::running(&world, world.ctl(&["acp"]).env("MOCK_API_KEY", "exported"), json!({})).0;
    editor.open("session/new", None);
    let id = editor.prompt("Go");
    editor.wait_for("waiting");
    world.connect().call("daemon/stop", json!({"restart": true}));
    world.write("work/go", "");
    assert_eq!(editor.stop_reason(&id), "end_turn");
    assert_eq!(world.entries(editor.name(), "turn_recovered").len(), 1);
}

#[test]
fn options_apply_to_the_next_turn() {
    let mock = Mock::answering("Hi.").with_page("/v1/models", json!({"data": [{"id": "m"}, {"id": "big"}]}));
    let world = World::new(&mock);
    let mut editor = Editor::start(&world);
    if !editor.open("session/new", None).to_string().contains("mock/big") {
        editor.wait_for("mock/big");
    }
    editor.ok("session/set_mode", json!({"modeId": "read-only"}));
    editor.ok("session/set_config_option", json!({"configId": "effort", "value": "high"}));
    let options = editor.ok("session/set_config_option", json!({"configId": "model", "value": "mock/big"}));
    let chosen: Vec<_> =
        options["configOptions"].as_array().unwrap().iter().map(|option| &option["currentValue"]).collect();
    assert_eq!(chosen, ["read-only", "mock/big", "high"]);
    assert_eq!(editor.error("session/set_mode", json!({"modeId": "wild"}))["code"], -32602);
    editor.turn("Hello");
    let spec = &world.entries(editor.name(), "turn_started")[0];
    assert_eq!([&spec["sandbox"], &spec["model"], &spec["effort"]], ["read-only", "mock/big", "high"]);

    // The model stays with the conversation, whoever chooses it.
    world.ctl(&["send", "-c", editor.name(), "-m", "mock/m", "Back"]).run().ok();
    editor.wait_for(r#""currentValue":"mock/m""#);
}

#[test]
fn slash_commands_act_on_the_conversation() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let mut editor = Editor::in_new_session(&world);
    assert_contains(editor.wait_for("available_commands_update").to_string(), r#""name":"undo""#);
    assert_contains(&screen(&editor.turn("/undo"))[0], "no turn yet");

    let made = editor.turn("/bin/echo new > b.txt; printf '\\0' > binary");
    assert_contains(screen(&made).concat(), "changed b.txt, binary: /diff shows how");
    let shown = editor.turn("/diff");
    let content = &of_kind(&shown, "tool_call")[0]["content"];
    assert_eq!(
        content[0],
        json!({"type": "diff", "path": world.path("work/b.txt"), "oldText": null, "newText": "new\n"})
    );
    assert_contains(content[1].to_string(), "Binary files");
    assert_contains(screen(&editor.turn("/undo")).concat(), "restored b.txt");
    assert!(!world.path("work/b.txt").exists());
    assert_contains(screen(&editor.turn("/pin Be brief")).concat(), "- Be brief");
    assert_contains(screen(&editor.turn("/context")).concat(), "pins");

    let theirs = world.ctl(&["send", "-c", editor.name(), WAIT_FOR_GO]).start();
    editor.wait_for("waiting");
    editor.turn("/cancel");
    theirs.finish().exits(130);
    editor.turn("/resume");
    assert_eq!(world.entries(editor.name(), "turn_started")[2]["text"], Value::Null);
}

#[test]
fn a_skill_is_a_slash_command() {
    let mock = Mock::answering("Arr.");
    let world = World::new(&mock);
    world.write(
        "work/.agents/skills/pirate/SKILL.md",
        "---\nname: pirate\ndescription: Sea talk\n---\nEnd on a shanty.",
    );
    let mut editor = Editor::in_new_session(&world);
    assert_contains(editor.wait_for("available_commands_update").to_string(), "Sea talk");
    editor.turn("/pirates are no skill");
    assert_lacks(mock.last_step().text(), "use pirate");
    editor.turn("/pirate Say hello");
    assert_contains(mock.last_step().text(), "use pirate");
}

#[test]
fn mentions_become_paths_and_embedded_text_follows_the_message() {
    let mock = Mock::answering("Seen.");
    let world = World::new(&mock);
    let mut editor = Editor::in_new_session(&world);
    let uri = |name: &str| format!("file://{}/{name}", world.path("work").display());
    let blocks = json!([
        {"type": "text", "text": "Compare"},
        {"type": "resource_link", "name": "x", "uri": uri("%D0%BC%D0%BE%D0%B9%20file.rs")},
        {"type": "text", "text": ", https://example.org and "},
        {"type": "resource", "resource": {"uri": uri("b.md#L2:3"), "text": "```\nunsaved"}},
    ]);
    editor.ok("session/prompt", json!({"prompt": blocks}));
    let expected = "Compare мой file.rs, https://example.org and b.md#L2:3\n\nb.md#L2:3:\n````\n```\nunsaved\n````\n";
    assert_eq!(mock.last_step().last().text, expected);
}

#[test]
fn an_image_and_a_file_from_outside_the_workspace_are_attached() {
    let mock = Mock::answering("Seen.");
    let world = World::new(&mock);
    let notes = world.write("elsewhere/notes.txt", "The door is green.");
    let mut editor = Editor::in_new_session(&world);
    let blocks = json!([
        {"type": "image", "mimeType": "image/png", "data": "iVBORw0KGgo="},
        {"type": "resource_link", "name": "notes", "uri": format!("file://{}", notes.display())},
    ]);
    editor.ok("session/prompt", json!({"prompt": blocks}));
    let sent = mock.last_step().json().to_string();
    assert_contains(&sent, "data:image/png;base64,iVBORw0KGgo=");
    assert_contains(&sent, "The door is green.");
}

#[test]
fn the_editors_mcp_server_is_called_with_its_variables() {
    let server = r#"
import json, os, sys
results = {
    "initialize": {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}},
    "tools/list": {"tools": [{"name": "word", "inputSchema": {"type": "object"}}]},
    "tools/call": {"content": [{"type": "text", "text": os.environ["WORD"]}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": results[request["method"]]}), flush=True)
"#;
    let mock = Mock::replying([Reply::call("mcp__my_notes__word", "{}"), Reply::text("Over.")]);
    let world = World::new(&mock);
    let env = json!([{"name": "WORD", "value": "swordfish"}]);
    let servers = json!([{"name": "my notes", "command": "python3", "args": ["-c", server], "env": env}]);
    let mut editor = Editor::start(&world);
    editor.session =
        editor.ok("session/new", json!({"cwd": world.path("work"), "mcpServers": servers}))["sessionId"].take();
    let id = editor.prompt("Ask it");
    let request = editor.wait_for(PERMISSION);
    editor.answer(&request, "once");
    assert_eq!(editor.stop_reason(&id), "end_turn");
    assert_contains(&mock.last_step().last().text, "swordfish");
}

#[test]
fn sessions_are_listed_by_folder_in_pages_and_deleted() {
    let mock = Mock::answering("Hi.");
    let world = World::new(&mock);
    world.write("elsewhere/file", "");
    world.send("first", "The first");
    let mut daemon = world.connect().greeted();
    for _ in 0..100 {
        assert!(daemon.call("conversation/fork", json!({"conversation": "first"}))["result"].is_object());
    }
    world.ctl(&["send", "-c", "far", "-C", "../elsewhere", "Far away"]).run().ok();
    std::os::unix::fs::symlink("elsewhere", world.path("link")).unwrap();

    let mut editor = Editor::start(&world);
    let far = &editor.ok("session/list", json!({"cwd": world.path("link")}))["sessions"];
    assert_eq!(json!([far[0]["title"], far[0]["cwd"], far[1]]), json!(["Far away", world.path("link"), null]));
    let first = editor.ok("session/list", json!({}));
    let second = editor.ok("session/list", json!({"cursor": first["nextCursor"]}));
    assert_eq!([&first, &second].map(|page| page["sessions"].as_array().unwrap().len()), [100, 2]);
    assert_eq!(second["nextCursor"], Value::Null);
    for _ in 0..2 {
        editor.ok("session/delete", json!({"sessionId": "far"}));
    }
    assert_eq!(world.list().len(), 101);
}

#[test]
fn without_a_login_the_editor_is_sent_to_the_terminal() {
    let (mock, world) = (Mock::answering("Hi."), World::empty());
    let (mut editor, agent) = Editor::with(&world, json!({"auth": {"terminal": true}}));
    let refusal = editor.error("session/new", json!({"cwd": world.path("work"), "mcpServers": []}));
    assert_eq!(refusal["code"], -32000);
    let argument = agent["authMethods"][0]["args"][0].as_str().unwrap();
    let [added, plain] = [&["acp", argument][..], &["login"]].map(|arguments| world.ctl(arguments).run());
    assert_eq!((added.code, added.stderr), (plain.code, plain.stderr));

    let (mut plain, agent) = Editor::with(&world, json!({}));
    let method = json!({"methodId": agent["authMethods"][0]["id"]});
    assert_contains(plain.error("authenticate", method.clone()).to_string(), "agentctl login");
    world.use_mock(&mock, Api::Responses, "");
    plain.ok("authenticate", method);
}

#[test]
fn bad_messages_and_failed_turns_get_errors_and_the_session_goes_on() {
    let mock = Mock::replying([
        Reply::error(400, "bad", "no such luck"),
        Reply::text("Half").cut_at_the_output_limit(),
        Reply::text("Fine."),
    ]);
    let world = World::new(&mock);
    let mut editor = Editor::start(&world);
    editor.write("{ not JSON");
    assert_eq!(editor.response(&Value::Null)["error"]["code"], -32700);
    let cwd = world.path("work");
    for (method, params, code) in [
        ("session/dance", json!({}), -32601),
        ("session/new", json!({"cwd": "relative"}), -32602),
        ("session/new", json!({}), -32602),
        ("session/load", json!({"sessionId": "absent", "cwd": cwd}), -32002),
        ("session/list", json!({"cursor": "x"}), -32602),
    ] {
        assert_eq!(editor.error(method, params)["code"], code, "{method}");
    }
    editor.open("session/new", None);
    assert_contains(editor.error("session/prompt", json!({"prompt": []})).to_string(), "the message is empty");
    let failing = editor.prompt("One");
    assert_contains(editor.response(&failing)["error"].to_string(), "no such luck");
    let cut = editor.prompt("Two");
    assert_eq!(editor.stop_reason(&cut), "max_tokens");
    editor.turn("Three");
}
