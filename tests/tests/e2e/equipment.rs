//! Files, tables, secrets, skills and MCP servers.

mod files;
mod mcp;
mod secrets;
mod skills;
mod tables;
mod workflow;

use agentd_tests::*;

/// Runs the user's message as a command, whatever the daemon has added to it, and answers with the result.
fn obedient() -> Mock {
    Mock::start(|request| match request.last().role {
        "tool" => Reply::text(&request.last().text),
        _ => Reply::shell(request.texts("user").iter().rfind(|text| !text.starts_with("[From agentd")).unwrap()),
    })
}
