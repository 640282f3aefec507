//! The hosted shell, its containers, files, skills and secrets.

use agentd_tests::{gateway::*, *};
use serde_json::{Value, json};

use super::add_tool;

fn shell(environment: Value) -> Value {
    json!([{"type": "shell", "environment": environment}])
}

fn automatic() -> Value {
    shell(json!({"type": "container_auto"}))
}

fn in_container(container: &Value) -> Value {
    shell(json!({"type": "container_reference", "container_id": container["id"]}))
}

fn path_of(container: &Value) -> String {
    format!("containers/{}", container["id"].as_str().unwrap())
}

/// What the obedient model's command printed.
#[track_caller]
fn run(client: &Client, tools: &Value, command: &str) -> String {
    let response = client.post("responses", &json!({"input": command, "tools": tools})).ok();
    response["output"][1]["output"][0]["stdout"].as_str().unwrap().to_owned()
}

#[test]
fn it_needs_its_own_kind_of_key() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let (plain, owner, other) = (world.key(&["plain"]), world.key(&["a", "--hosted"]), world.key(&["b", "--hosted"]));
    let refused = [
        plain.post("responses", &json!({"input": "ls", "tools": automatic()})),
        plain.post("containers", &json!({"name": "c"})),
        plain.get("skills"),
    ];
    refused.into_iter().for_each(|answer| assert_contains(answer.fails(403), "--hosted"));

    let container = owner.post("containers", &json!({"name": "c"})).ok();
    other.post("responses", &json!({"input": "ls", "tools": in_container(&container)})).fails(404);
    other.get(&format!("{}/files", path_of(&container))).fails(404);
    assert_eq!(mock.requests().len(), 0);
}

#[test]
fn it_is_sandboxed_whatever_the_config_says_and_gets_nothing_of_the_users() {
    let (mock, site) = (Mock::obedient(), Mock::answering("").with_page("/page", json!("reached")));
    let world = World::empty();
    let private = world.write("home/private.txt", "the user's words");
    world.write("agentd/AGENTS.md", "The user's rule.");
    world.write("home/.agents/skills/own/SKILL.md", "---\nname: own\ndescription: The user's skill.\n---\n");
    let host = site.origin().replace("http://", "");
    world.use_mock(
        &mock,
        Api::Chat,
        &format!("[sandbox]\nmode = \"off\"\nallow_hosts = [\"{host}\"]\nread = [{private:?}]"),
    );
    let client = world.key(&["k", "--hosted"]);
    let (keys, page) = (world.state("gateway/keys.json"), format!("{}/page", site.origin()));
    let output = run(
        &client,
        &automatic(),
        &format!("pwd; cat {private:?} {keys:?}; curl -s {page} http://{}/v1/models", client.address),
    );
    assert!(output.starts_with("/mnt/data\n") && output.matches("No such file").count() == 2, "{output}");
    ["reached", "invalid_api_key"].iter().for_each(|part| assert_lacks(&output, part));
    assert_lacks(mock.last_step().text(), "The user's");
    assert_eq!(mock.last_step().tools().as_array().unwrap().len(), 1);
}

#[test]
fn output_streams_while_the_command_runs_and_the_callers_call_comes_back() {
    let calls = Reply::shell("echo early; until [ -f go ]; do sleep 0.02; done; echo late; exit 3")
        .and_call("shell", json!({"command": "sleep 60", "timeout_ms": 50}))
        .and_call("add", "{}");
    let mock = Mock::replying([calls, Reply::shell("cat go"), Reply::text("Done.")]);
    let world = World::with(&mock, Api::Messages, "");
    let client = world.key(&["k", "--hosted"]);
    let tools = json!([automatic()[0], add_tool(Api::Responses)[0]]);
    let mut events = client.post("responses", &json!({"input": "Work", "tools": tools, "stream": true}));
    let container = json!({"id": events.wait_for("shell_call")["item"]["environment"]["container_id"]});
    assert_eq!(events.wait_for("shell_call_output_content.delta")["delta"]["stdout"], "early\n");
    client.upload(&format!("{}/files", path_of(&container)), &[("go", b"uploaded")]).ok();

    let response = &events.wait_for("response.completed")["response"];
    let [_, _, call, first, second] = &response["output"].as_array().unwrap()[..] else { panic!("{response}") };
    assert_eq!(
        first["output"],
        json!([{"stdout": "early\nlate\n", "stderr": "", "outcome": {"type": "exit", "exit_code": 3}}])
    );
    assert_eq!((&second["output"][0]["outcome"], &call["name"]), (&json!({"type": "timeout"}), &json!("add")));

    let result = json!([{"type": "function_call_output", "call_id": call["call_id"], "output": "added"}]);
    let next = client
        .post("responses", &json!({"input": result, "tools": tools, "previous_response_id": response["id"]}))
        .ok();
    assert_eq!(next["output"][1]["output"][0]["stdout"], "uploaded");
    assert_eq!(next["output"][2]["content"][0]["text"], "Done.");
    let sent = mock.last_step();
    assert_eq!((sent.texts("tool")[0], sent.texts("tool")[2]), ("early\nlate\n[exit code 3]", "added"));
}

#[test]
fn a_container_keeps_its_processes_until_it_is_deleted_and_its_files_through_a_restart() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let client = world.key(&["k", "--hosted"]);
    let container = client.post("containers", &json!({"name": "c"})).ok();
    let (tools, marker) = (in_container(&container), format!("{}.5", 1_000_000 + fastrand::u32(..1_000_000)));
    run(&client, &tools, "echo kept-$((6*7)) > a");
    world.kill_daemon();
    world.ctl(&["daemon", "start"]).run().ok();
    run(&client, &tools, &format!("sleep {marker} >/dev/null 2>&1 & echo $! > pid"));
    assert_eq!(run(&client, &tools, "kill -0 $(cat pid) && wc -c < a"), "8\n");

    let mut events =
        client.post("responses", &json!({"input": "echo begun; sleep 60", "tools": tools, "stream": true}));
    events.wait_for("shell_call_output_content.delta");
    client.delete(&path_of(&container)).ok();
    events.wait_for("response.failed");
    assert_eq!((processes_matching(&marker), world.state_files_holding("kept-42")), (0, String::new()));
}

#[test]
fn a_hang_up_stops_the_command_and_a_cancelled_response_can_be_continued() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let client = world.key(&["k", "--hosted"]);
    let marker = format!("{}.25", 1_000_000 + fastrand::u32(..1_000_000));
    let start = || {
        let mut events = client.post(
            "responses",
            &json!({"input": format!("echo begun; sleep {marker}"), "tools": automatic(), "stream": true}),
        );
        let id = events.wait_for("response.created")["response"]["id"].as_str().unwrap().to_owned();
        events.wait_for("shell_call_output_content.delta");
        (events, id)
    };
    drop(start());
    eventually("the command has gone", || processes_matching(&marker) == 0);

    let (_events, id) = start();
    assert_eq!(client.post(&format!("responses/{id}/cancel"), &json!({})).ok()["status"], "cancelled");
    client.post("responses", &json!({"input": "true", "tools": automatic(), "previous_response_id": id})).ok();
    assert_contains(mock.last_step().texts("tool")[0], "outcome unknown");
}

#[test]
fn a_containers_files_are_never_a_way_out_of_it() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let private = world.write("home/private.txt", "the user's words");
    let client = world.key(&["k", "--hosted"]);
    let container = client.post("containers", &json!({"name": "c"})).ok();
    let files = format!("{}/files", path_of(&container));
    let script =
        format!("mkdir out; echo made > out/b; echo x > link; mkfifo pipe; ln -s {:?} folder", world.path("home"));
    run(&client, &in_container(&container), &script);
    let listed = client.get(&files).ok();
    let id_of = |path: &str| {
        listed["data"].as_array().unwrap().iter().find(|file| file["path"] == path).unwrap()["id"].as_str().unwrap()
    };
    assert_eq!(listed["data"].as_array().unwrap().len(), 2);
    assert_eq!(client.get(&format!("{files}/{}/content", id_of("/mnt/data/out/b"))).text(), "made\n");

    run(&client, &in_container(&container), &format!("ln -sf {private:?} link"));
    client.get(&format!("{files}/{}/content", id_of("/mnt/data/link"))).fails(404);
    let uploaded = client.upload(&files, &[("../../link", b"new")]).ok();
    assert_eq!(json!([uploaded["path"], uploaded["source"]]), json!(["/mnt/data/link-2", "user"]));
    assert_eq!(world.read("home/private.txt"), "the user's words");
}

#[test]
fn a_secret_reaches_its_domain_and_nothing_else() {
    let site = Mock::answering("")
        .with_front(|http| Some(Reply::bytes(200, format!("valid: {}", http.bearer() == "the-real-value"))));
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let client = world.key(&["k", "--hosted"]);
    let domain = site.origin().replace("http://", "");
    let secrets = json!([{"domain": domain, "name": "TOKEN", "value": "the-real-value"}]);
    let network = json!({"type": "allowlist", "allowed_domains": [domain], "domain_secrets": secrets});
    let command = format!("echo $TOKEN; curl -s -H \"Authorization: Bearer $TOKEN\" {}/", site.origin());
    let tools = shell(json!({"type": "container_auto", "network_policy": network}));
    let response = client.post("responses", &json!({"input": command, "tools": tools})).ok().to_string();
    assert_contains(&response, "valid: true");
    assert_lacks(response + &mock.last_step().json().to_string(), "the-real-value");

    let container = client.post("containers", &json!({"name": "c", "network_policy": network})).ok();
    assert_contains(run(&client, &in_container(&container), &command), "valid: true");
    assert_eq!(world.state_files_holding("the-real-value"), "");
    world.ctl(&["daemon", "restart"]).run().ok();
    assert_contains(
        client.post("responses", &json!({"input": command, "tools": in_container(&container)})).fails(400),
        "secrets were lost",
    );
}

#[test]
fn an_uploaded_file_and_a_version_of_a_skill_are_in_the_container() {
    let mock = Mock::obedient();
    let world = World::new(&mock);
    let client = world.key(&["k", "--hosted"]);
    let upload = |path: &str, script: &str| {
        client
            .upload(path, &[("sum/SKILL.md", b"---\ndescription: Adds up.\n---\n"), ("sum/run", script.as_bytes())])
            .ok()
    };
    let skill = upload("skills", "#!/bin/sh\necho first");
    upload(&format!("skills/{}/versions", skill["id"].as_str().unwrap()), "#!/bin/sh\necho second");
    let file = client.upload("files", &[("данные.csv", b"1,2\n")]).ok();
    for (version, expected) in [(json!(null), "first\n1,2\n"), (json!("latest"), "second\n1,2\n")] {
        let skills = json!([{"type": "skill_reference", "skill_id": skill["id"], "version": version}]);
        let tools = shell(json!({"type": "container_auto", "skills": skills, "file_ids": [file["id"]]}));
        assert_eq!(run(&client, &tools, "/run/agentd/skills/sum/run; cat *.csv"), expected);
    }
    ["sum: Adds up.", "/mnt/data/данные.csv"]
        .iter()
        .for_each(|part| assert_contains(mock.last_step().instructions(), part));
    assert_contains(client.upload("skills", &[("../SKILL.md", b"")]).fails(400), "leads out");
}

#[test]
fn an_upload_past_a_limit_is_refused_by_name() {
    let mock = Mock::answering("Hello.");
    let world = World::new(&mock);
    let client = world.key(&["k", "--hosted"]);
    let form = ("content-type", "multipart/form-data; boundary=cut");
    for (path, length, limit) in [("files", "600000000", "512 MiB"), ("skills", "70000000", "64 MiB")] {
        assert_contains(client.send("POST", path, &[form, ("content-length", length)], b"").fails(413), limit);
    }
    let field =
        format!("--cut\r\ncontent-disposition: form-data; name=\"file\"\r\n\r\n{}\r\n--cut--\r\n", "x".repeat(5000));
    assert_contains(client.send("POST", "files", &[form], field.as_bytes()).fails(400), "4096 bytes");

    let part =
        json!({"type": "input_file", "file_id": client.upload("files", &[("a", &vec![b'x'; 49 << 20])]).ok()["id"]});
    let request = json!({"input": [{"role": "user", "content": [part]}]});
    assert_contains(client.post("responses", &request).fails(400), "48 MiB");
}

#[test]
fn a_long_turn_is_compacted_and_hands_that_on_and_a_loop_ends_at_its_limit() {
    let mock = Mock::replying([Reply::shell("seq 1 400")]).with_window(8000);
    let world = World::with(&mock, Api::Chat, "context_window = 8000");
    let client = world.key(&["k", "--hosted"]);
    let response =
        client.post("responses", &json!({"input": "Count", "tools": automatic(), "max_tool_calls": 20})).ok();
    let output = response["output"].as_array().unwrap();
    assert_eq!(
        json!([response["incomplete_details"]["reason"], output.last().unwrap()["type"]]),
        json!(["max_messages", "compaction"])
    );
    assert_eq!(output.iter().filter(|item| item["type"] == "shell_call_output").count(), 20);
    client.post("responses", &json!({"input": "And?", "previous_response_id": response["id"]})).ok();
    assert_contains(mock.last_step().text(), "Count");
}
