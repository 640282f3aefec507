//! The Neovim plugin, headless. Each test's other half is the scenario of that name in `nvim.lua`.

use agentd_tests::*;
use serde_json::Value;

use super::{
    WAIT_FOR_GO, beside_agentctl, edit,
    editor::{Editor, screen},
    in_repository, installed, outside, script,
};

fn nvim(world: &World, scenario: &str) -> Running {
    let mut command = beside_agentctl(world, installed("AGENTD_TEST_NVIM"));
    command
        .args(["--clean", "--headless", "--cmd"])
        .arg(format!("set rtp^={}", in_repository("contrib/nvim").display()));
    command.arg("-l").arg(script("nvim.lua")).arg(scenario).start()
}

/// Without the deltas, the conversation's name, and the nulls that Lua cannot hold.
fn entries(mut events: Vec<Value>) -> Vec<Value> {
    events.retain(|event| event["seq"].is_u64());
    for entry in &mut events {
        entry.as_object_mut().unwrap().retain(|field, value| field != "conversation" && !value.is_null());
    }
    events
}

#[test]
#[ignore = "needs Neovim"]
fn nvim_sends_a_selection_approves_and_reloads() {
    let mock = Mock::replying([
        edit("a.py", "two", "2").and_shell("seq 30; printf '\\033[31m%%{x}\\n'"),
        outside("touch ~/ran"),
        Reply::text("All **done**, 語."),
    ]);
    let world = World::new(&mock);
    world.write("work/a.py", "one\ntwo\nthree\n");
    nvim(&world, "work").finish().ok();
    let steps = mock.steps();
    assert_eq!(steps[0].last().text, "Use a \"digit\" | here\n\na.py:2-3\n```python\ntwo\nthree\n```");
    assert_eq!(steps[3].last().text, "Fix these problems.\n\n```\na.py:1:3: error: no such name\n```");
    assert!(world.path("home/ran").exists());
}

#[test]
#[ignore = "needs Neovim"]
fn nvim_picks_steers_cancels_and_misses_nothing_through_restarts() {
    let mock = Mock::start(|request| match request.last() {
        message if message.role == "user" && message.text == "Wait" => Reply::shell(WAIT_FOR_GO),
        message => Reply::text(&format!("Heard: {}", message.text)),
    });
    let world = World::new(&mock);
    world.send("old", "From a script");
    let printed = nvim(&world, "restarts").finish();
    assert_eq!(printed.code, 0, "{}", printed.stderr);
    assert_eq!(entries(printed.events()), entries(world.log("old")));
}

#[test]
#[ignore = "needs Neovim"]
fn nvim_says_what_is_wrong_and_keeps_the_message() {
    nvim(&World::empty(), "problems").finish().ok();
}

#[test]
#[ignore = "needs Neovim"]
fn nvim_the_cli_and_acp_see_one_turn_alike() {
    let gate = Gate::default();
    let mock = Mock::replying([
        Reply::text("Looking.").and_shell("echo found").paused_by(&gate),
        outside("echo outside"),
        Reply::text("All done."),
    ]);
    let world = World::new(&mock);
    let mut cli = world.ctl(&["send", "--json", "-c", "shared", "Look"]).start();
    cli.wait_for_event("text_delta");
    let mut nvim = nvim(&world, "watch");
    nvim.wait_for("has the first words");
    gate.open();
    // The script cannot answer, so the turn waits only because Neovim is there.
    nvim.wait_for("has the question");

    let mut late = Editor::start(&world);
    late.open("session/load", Some("shared"));
    let request = late.wait_for("session/request_permission");
    late.answer(&request, "once");
    let (cli, nvim) = (cli.finish(), nvim.finish());
    assert_eq!((cli.code, nvim.code), (0, 0), "{}", nvim.stderr);

    let log = entries(world.log("shared"));
    assert_eq!([entries(cli.events()), entries(nvim.events())], [log.clone(), log]);
    late.wait_for("done.");
    let shown = [
        "user: Look",
        "agent: Looking.",
        "echo found: completed",
        "echo outside: completed",
        "Allow it to run outside the sandbox: echo outside?: completed",
        "agent: All done.",
    ];
    assert_eq!(screen(&late.updates()), shown);
}
