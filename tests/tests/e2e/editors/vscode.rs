//! The packaged VS Code extension in code-server, which `vscode.mjs` drives through Chromium.

use agentd_tests::*;
use serde_json::json;

use super::{WAIT_FOR_GO, edit, in_repository, installed, node, outside, script};

const ANSWER: &str = "## Fixed\n\nThe sum now starts at `0`, so an **empty** cart costs nothing.\n\n```js\ntotal([]); // 0\n```\n\n\
    <img src=x onerror=\"document.title='ran'\"> ![picture](https://example.org/a.png) [close](command:workbench.action.closeWindow)";

#[test]
#[ignore = "needs code-server and Chromium"]
fn vscode_chats_approves_diffs_and_misses_nothing_through_restarts() {
    let plan =
        json!({"steps": [{"text": "Fix the sum", "status": "completed"}, {"text": "Try it", "status": "in_progress"}]});
    let mock = Mock::start(move |request| match (request.last().role, request.last().text.as_str()) {
        ("user", "Wait") => Reply::shell(WAIT_FOR_GO),
        ("user", text) if text.starts_with("cart.js") => edit("cart.js", "= 1;", "= 0;")
            .reasoning("It starts at one.")
            .and_call("plan", &plan)
            .and_shell("echo '<b>3 passed</b>'"),
        ("user", text) => Reply::text(&format!("Heard: {text}")),
        _ if request.texts("tool").len() == 3 => outside("touch ~/ran"),
        _ => Reply::text(ANSWER),
    })
    .with_page("/v1/models", json!({"data": [{"id": "big"}]}));
    let world = World::new(&mock);
    let code =
        "function total(prices) {\n  let sum = 1;\n  for (const price of prices) sum += price;\n  return sum;\n}\n";
    world.write("work/cart.js", code);
    world.write("work/broken.json", "{\"a\" 1}\n");
    world.send("old", "From a script");

    let mut driver = node(&world, script("vscode.mjs"));
    driver.args([
        installed("AGENTD_TEST_CODE_SERVER"),
        installed("AGENTD_TEST_CHROMIUM"),
        in_repository("contrib/vscode/agentd.vsix"),
    ]);
    driver.arg(std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("screenshots")).run().ok();
    assert_eq!(
        mock.steps()[1].last().text,
        "cart.js:2-2\n```javascript\n  let sum = 1;\n```\nWhy is an empty cart not free?"
    );
    assert_eq!(mock.last_step().json()["model"], "big");
    assert!(world.path("home/ran").exists());
    assert_eq!(world.read("work/cart.js"), code);
}
