//! One connection to a server. Only this file names the MCP library.

use std::{
    path::{Path, PathBuf},
    process::Stdio,
};

use agentd_protocol::{method::Env, paths::Paths, prompt::Tool};
use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Url, header::HeaderValue};
use rmcp::{
    RoleClient, ServiceError, ServiceExt,
    model::{CallToolRequestParams, ClientConfig, ContentBlock, Implementation, ResourceContents},
    service::RunningService,
    transport::{
        StreamableHttpClientTransport, TokioChildProcess, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use rustix::fs::Mode;
use serde_json::{Map, Value, json};
use tokio::{
    io::AsyncReadExt,
    process::{ChildStderr, Command},
    time::{Duration, timeout},
};

use crate::{
    config::{self, mcp::Server},
    files,
    http::root_cause,
    sandbox::{self, Upstream},
    text,
};

const MAX_MESSAGE_BYTES: usize = 32 << 20;
const MAX_DESCRIPTION_CHARS: usize = 4000;

/// Of what a server that failed wrote to stderr, and how long that is waited for.
const LAST_WORDS_BYTES: usize = 400;
const LAST_WORDS_WAIT: Duration = Duration::from_secs(1);

type Service = RunningService<RoleClient, ClientConfig>;

/// Where a server is started from.
pub struct Surroundings {
    client: Env,
    home: PathBuf,
    /// What commands can write to, and so is not searched for programs.
    writable: Vec<PathBuf>,
    umask: u32,
}

pub struct Session {
    service: Service,
    /// Its address as configured, which may hold a key, and as it is shown.
    address: Option<(String, String)>,
}

impl Surroundings {
    pub fn new(client: Env, paths: &Paths, writable: Vec<PathBuf>, umask: u32) -> Self {
        Self { client, home: paths.user_home.clone().unwrap_or_else(|| "/".into()), writable, umask }
    }

    /// With the sender's variables in place of `${NAME}`.
    fn expand(&self, mut text: &str) -> Result<String> {
        let mut expanded = String::new();
        while let Some((before, (name, after))) = text.split_once("${").and_then(|(a, b)| Some((a, b.split_once('}')?)))
        {
            let value = self.client.get(name).with_context(|| format!("the variable {name} is not set"))?;
            expanded.extend([before, value]);
            text = after;
        }
        Ok(expanded + text)
    }

    fn resolve(&self, path: &Path) -> PathBuf {
        self.home.join(path.strip_prefix("~").unwrap_or(path))
    }

    fn command(&self, program: &str, server: &Server) -> Result<Command> {
        let mut variables = sandbox::allowed_variables(&self.client);
        variables.insert("PATH".into(), sandbox::path_outside(&variables, &self.writable));
        variables.insert("HOME".into(), self.home.display().to_string());
        variables.extend(Upstream::from_env(&self.client).variables());
        for (name, value) in &server.env {
            variables.insert(name.clone(), self.expand(value)?);
        }
        let path = match program.contains('/') {
            true => self.resolve(program.as_ref()),
            false => files::find_program(program, &variables)
                .with_context(|| format!("there is no program `{program}` on PATH"))?,
        };
        let mut command = Command::new(path);
        command.args(&server.args).env_clear().envs(variables);
        command.current_dir(self.resolve(server.cwd.as_deref().unwrap_or("~".as_ref())));
        let umask = Mode::from_raw_mode(self.umask as _);
        let set_umask = move || {
            rustix::process::umask(umask);
            Ok(())
        };
        #[allow(unsafe_code)]
        // SAFETY: between fork and exec it makes one system call, which takes no lock and allocates nothing.
        unsafe {
            command.pre_exec(set_umask)
        };
        Ok(command)
    }
}

impl Session {
    /// Returns the tools too, in the order of their names.
    pub async fn start(server: &Server, surroundings: &Surroundings) -> Result<(Self, Vec<Tool>)> {
        let session = match (&server.command, &server.url) {
            (Some(program), None) => Self::spawn(surroundings.command(program, server)?).await?,
            (None, Some(url)) => Self::connect(url, server, surroundings).await?,
            _ => bail!("it needs either a command or a url"),
        };
        let listed = match session.service.peer_info().is_some_and(|info| info.capabilities.tools.is_none()) {
            true => Vec::new(),
            false => session.service.list_all_tools().await.map_err(|error| session.explain(&error))?,
        };
        let mut tools: Vec<_> = listed.into_iter().map(definition).collect();
        tools.sort_by(|a, b| a.name.cmp(&b.name));
        tools.dedup_by(|a, b| a.name == b.name);
        Ok((session, tools))
    }

    async fn spawn(command: Command) -> Result<Self> {
        let program = command.as_std().get_program().display().to_string();
        let builder = TokioChildProcess::builder(command).max_line_length(MAX_MESSAGE_BYTES).stderr(Stdio::piped());
        let (transport, stderr) = builder.spawn().with_context(|| format!("cannot run {program}"))?;
        let last_words = tokio::spawn(read_to_last_words(stderr.context("it has no stderr")?));
        match introduction().serve(transport).await {
            Ok(service) => Ok(Self { service, address: None }),
            Err(error) => match timeout(LAST_WORDS_WAIT, last_words).await {
                Ok(Ok(words)) if !words.is_empty() => bail!("it stopped, saying: {words}"),
                _ => bail!("{error}"),
            },
        }
    }

    async fn connect(url: &str, server: &Server, surroundings: &Surroundings) -> Result<Self> {
        let url = Url::parse(&surroundings.expand(url)?).context("its url is not an address")?;
        let mut config = StreamableHttpClientTransportConfig::with_uri(url.as_str());
        (config.max_sse_event_size, config.max_json_response_size) = (MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES);
        for (name, value) in &server.headers {
            let mut value =
                HeaderValue::try_from(surroundings.expand(value)?).with_context(|| format!("the header {name}"))?;
            value.set_sensitive(true);
            config.custom_headers.insert(name.parse()?, value);
        }
        let client =
            Upstream::from_env(&surroundings.client).client(&url, sandbox::own_roots(&surroundings.client))?.build()?;
        let (whole, public) = (url.to_string(), config::public_url(&url));
        match introduction().serve(StreamableHttpClientTransport::with_client(client, config)).await {
            Ok(service) => Ok(Self { service, address: Some((whole, public)) }),
            Err(error) if error.is_authorization_required() => bail!("{public} wants a key: add it to `headers`"),
            Err(error) => bail!("cannot talk to {public}: {}", root_cause(&error).replace(&whole, &public)),
        }
    }

    pub fn is_open(&self) -> bool {
        !self.service.is_closed() && !self.service.is_transport_closed()
    }

    pub fn close(&self) {
        self.service.cancellation_token().cancel();
    }

    pub async fn call(&self, tool: &str, arguments: Map<String, Value>) -> Result<(String, bool)> {
        let request = CallToolRequestParams::new(tool.to_owned()).with_arguments(arguments);
        let result = match self.service.call_tool(request).await {
            Ok(result) => result,
            Err(ServiceError::McpError(refusal)) => return Ok((refusal.message.into_owned(), true)),
            Err(error) => {
                self.close();
                return Err(self.explain(&error).context("the server failed, outcome unknown"));
            }
        };
        let structured = result.structured_content.filter(|_| result.content.is_empty()).map(|json| json.to_string());
        let parts: Vec<_> = result.content.into_iter().map(as_text).chain(structured).collect();
        Ok((parts.join("\n"), result.is_error == Some(true)))
    }

    fn explain(&self, error: &ServiceError) -> anyhow::Error {
        let cause = root_cause(error);
        anyhow!(self.address.iter().fold(cause, |cause, (whole, public)| cause.replace(whole, public)))
    }
}

fn introduction() -> ClientConfig {
    ClientConfig::new(Default::default(), Implementation::new("agentd", env!("CARGO_PKG_VERSION")))
}

fn definition(tool: rmcp::model::Tool) -> Tool {
    let mut schema = Map::clone(&tool.input_schema);
    // Some providers refuse a schema with the first, or without the others.
    schema.remove("$schema");
    schema.insert("type".into(), "object".into());
    schema.entry("properties").or_insert_with(|| json!({}));
    let description = text::shorten(tool.description.as_deref().unwrap_or(&tool.name), MAX_DESCRIPTION_CHARS);
    Tool { name: tool.name.into(), description, parameters: schema.into() }
}

fn as_text(block: ContentBlock) -> String {
    match block {
        ContentBlock::Text(block) => block.text,
        ContentBlock::ResourceLink(link) => format!("[a link to {}]", link.uri),
        ContentBlock::Resource(block) => match block.resource {
            ResourceContents::TextResourceContents { text, .. } => text,
            _ => "[binary data, not shown]".into(),
        },
        ContentBlock::Image(_) => "[an image, not shown]".into(),
        _ => "[audio or other content, not shown]".into(),
    }
}

/// Keeps the pipe from filling for as long as the server runs.
async fn read_to_last_words(mut stderr: ChildStderr) -> String {
    let mut said = Vec::with_capacity(4096);
    while let Ok(1..) = stderr.read_buf(&mut said).await {
        said.drain(..said.len().saturating_sub(LAST_WORDS_BYTES));
    }
    text::one_line(&String::from_utf8_lossy(&said), LAST_WORDS_BYTES)
}
