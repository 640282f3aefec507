//! The MCP client. A server's tools are offered from a cache, and it starts when one is called.

mod cache;
mod session;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use agentd_protocol::prompt::Tool;
use anyhow::{Result, anyhow, bail};
use futures_util::future::join_all;
use serde_json::{Map, Value};
use tokio::{sync::Mutex, time::timeout};
use tokio_util::sync::CancellationToken;

use self::session::Session;
pub use self::{cache::Cache, session::Surroundings};
use crate::{config::mcp, text};

const DEFAULT_START_SECS: u64 = 30;
const DEFAULT_CALL_SECS: u64 = 300;

/// What the strictest provider takes, with room for our own tools.
const MAX_TOOLS: usize = 120;
const MAX_NAME_CHARS: usize = 64;

/// One conversation's servers. They stop when this is dropped.
#[derive(Default)]
pub struct Servers {
    servers: BTreeMap<String, Server>,
    /// By the name that the model knows: the server, and its own name for the tool.
    routes: BTreeMap<String, (String, String)>,
}

pub struct Server {
    pub name: String,
    pub settings: mcp::Server,
    surroundings: Arc<Surroundings>,
    cache: Arc<Cache>,
    session: Mutex<Option<Arc<Session>>>,
}

impl Servers {
    /// Takes up a turn's servers, and returns their tools and any notices. One that is unchanged keeps running.
    pub async fn offer(
        &mut self,
        wanted: mcp::Mcp,
        surroundings: Surroundings,
        cache: &Arc<Cache>,
    ) -> (Vec<Tool>, Vec<String>) {
        let (mut earlier, surroundings) = (std::mem::take(self).servers, Arc::new(surroundings));
        for (name, settings) in wanted {
            let session =
                earlier.remove(&name).filter(|server| server.settings == settings).map(|server| server.session);
            let server = Server::new(name.clone(), settings, surroundings.clone(), cache.clone());
            self.servers.insert(name, Server { session: session.unwrap_or_default(), ..server });
        }
        let lists = join_all(self.servers.values().map(Server::tools)).await;
        let (mut offered, mut notices) = (Vec::new(), Vec::new());
        for (server, list) in self.servers.keys().zip(lists) {
            match list {
                Ok(tools) if offered.len() + tools.len() > MAX_TOOLS => notices.push(format!(
                    "the MCP server {server} is left out, since a model takes {MAX_TOOLS} tools: choose some with `tools` under [mcp.{server}]"
                )),
                Ok(tools) => offered.extend(tools.into_iter().map(|tool| {
                    let name = public_name(server, &tool.name, |name| self.routes.contains_key(name));
                    self.routes.insert(name.clone(), (server.clone(), tool.name));
                    Tool { name, ..tool }
                })),
                Err(error) => notices.push(format!("the MCP server {server} is left out: {error:#}")),
            }
        }
        (offered, notices)
    }

    /// The server behind one of the offered tools, and its own name for that.
    pub fn route(&self, name: &str) -> Option<(&Server, &str)> {
        let (server, tool) = self.routes.get(name)?;
        Some((self.servers.get(server)?, tool))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.routes.keys().map(String::as_str)
    }
}

impl Server {
    pub fn new(name: String, settings: mcp::Server, surroundings: Arc<Surroundings>, cache: Arc<Cache>) -> Self {
        Self { name, settings, surroundings, cache, session: Mutex::default() }
    }

    /// By their own names. It starts the server only if they are not known.
    pub async fn tools(&self) -> Result<Vec<Tool>> {
        let mut tools = match self.cache.get(&self.name, &self.settings)? {
            Some(tools) => tools,
            None => {
                let (session, tools) = self.start().await?;
                *self.session.lock().await = Some(session);
                tools
            }
        };
        tools.retain(|tool| self.settings.tools.as_ref().is_none_or(|chosen| chosen.contains(&tool.name)));
        Ok(tools)
    }

    /// The result as text, and whether the tool calls it an error. A server that does not answer is stopped.
    pub async fn call(
        &self,
        tool: &str,
        arguments: Map<String, Value>,
        cancel: &CancellationToken,
    ) -> Result<(String, bool)> {
        let connect = async {
            let mut kept = self.session.lock().await;
            match kept.as_ref().filter(|session| session.is_open()) {
                Some(session) => anyhow::Ok(session.clone()),
                None => Ok(kept.insert(self.start().await?.0).clone()),
            }
        };
        let Some(session) = cancel.run_until_cancelled(connect).await.transpose()? else {
            bail!("the turn was stopped first")
        };
        let seconds = self.settings.timeout_secs.map_or(DEFAULT_CALL_SECS, Into::into);
        let problem = match cancel
            .run_until_cancelled(timeout(Duration::from_secs(seconds), session.call(tool, arguments)))
            .await
        {
            Some(Ok(answer)) => return answer,
            Some(Err(_)) => {
                anyhow!("no answer in {seconds} s (timeout_secs under [mcp.{}]), outcome unknown", self.name)
            }
            None => anyhow!("cancelled, outcome unknown"),
        };
        session.close();
        Err(problem)
    }

    /// Also renews the cache, for the next turn.
    async fn start(&self) -> Result<(Arc<Session>, Vec<Tool>)> {
        let seconds = self.settings.start_timeout_secs.map_or(DEFAULT_START_SECS, Into::into);
        let starting = Box::pin(Session::start(&self.settings, &self.surroundings));
        let Ok(started) = timeout(Duration::from_secs(seconds), starting).await else {
            self.cache.note_silence(&self.settings);
            bail!("it did not start in {seconds} s (start_timeout_secs under [mcp.{}])", self.name);
        };
        let (session, tools) = started?;
        self.cache.put(&self.name, &self.settings, &tools);
        Ok((Arc::new(session), tools))
    }
}

/// `mcp__SERVER__TOOL`, in the letters and length that every provider takes.
fn public_name(server: &str, tool: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let whole = format!("mcp__{server}__{tool}");
    let plain = whole.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    if plain.len() <= MAX_NAME_CHARS && !is_taken(&plain) {
        return plain;
    }
    let hash = blake3::hash(format!("{server}\n{tool}").as_bytes()).to_hex();
    format!("{}_{}", text::head(&plain, MAX_NAME_CHARS - 9), &hash[..8])
}
