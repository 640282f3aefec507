//! Calls to the tools of MCP servers, which run outside the sandbox.

use agentd_protocol::{approval::Subject, entry::ToolResult};
use serde_json::{Map, Value};

use super::{Finished, Toolbox, capture::Capture, shell};
use crate::equipment::mcp::Server;

pub async fn run(
    toolbox: &Toolbox<'_>,
    server: &Server,
    tool: &str,
    arguments: Map<String, Value>,
) -> Result<Finished, String> {
    if !server.settings.trust {
        shell::ask(toolbox, Subject::Tool { server: server.name.clone(), tool: tool.into() }).await?;
    }
    let (text, note) = match server.call(tool, arguments, toolbox.cancel).await {
        Ok((text, is_error)) => (text, is_error.then(|| "the tool reports an error".into())),
        Err(error) => (String::new(), Some(format!("{error:#}"))),
    };
    let mut capture = Capture::new();
    text.as_bytes().chunks(64 << 10).for_each(|piece| _ = capture.push(piece));
    let captured = capture.finish(toolbox.limits.default);
    let result =
        ToolResult { output: captured.shown, omitted_bytes: captured.omitted_bytes, note, ..ToolResult::default() };
    Ok(Finished { result, whole_output: captured.whole.map(Into::into) })
}
