//! What each of the editor's requests does.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use agentd_protocol::{
    method::{ConversationInfo, List, Remove, WindowOf},
    paths::Paths,
    rpc::{Message, RpcError},
};
use anyhow::{Result, bail};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json, value::RawValue};

use super::{
    commands,
    editor::{self, Abilities},
    options::{self, Options},
    prompt::{Block, Place, Prompt},
    session::{Handle, History},
};
use crate::{connection, setup::ensure_login, terminal};

const ACP_VERSION: u32 = 1;
const SESSIONS_PER_PAGE: usize = 100;

pub struct Bridge {
    paths: Paths,
    abilities: Abilities,
    sessions: HashMap<String, Handle>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct About<T = Nothing> {
    session_id: String,
    #[serde(flatten)]
    rest: T,
}

#[derive(Deserialize)]
struct Nothing {}

#[derive(Deserialize)]
struct Blocks {
    prompt: Vec<Block>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Choice {
    config_id: String,
    value: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mode {
    mode_id: String,
}

#[derive(Deserialize)]
struct Listing {
    cwd: Option<PathBuf>,
    cursor: Option<String>,
}

impl Bridge {
    pub fn new(paths: &Paths) -> Self {
        Self { paths: paths.clone(), abilities: Abilities::default(), sessions: HashMap::new() }
    }

    pub fn take(&mut self, message: Message) {
        let params = message.params.as_deref();
        match (message.id, message.method.as_deref()) {
            (Some(id), Some(method)) => {
                if let Some(result) = self.answer(&id, method, params).transpose() {
                    editor::respond(&id, result);
                }
            }
            (None, Some("session/cancel")) => {
                if let Ok(session) = parse::<About>(params).and_then(|about| self.session(&about.session_id)) {
                    session.lock().cancel(None);
                }
            }
            (None, Some("$/cancel_request")) => {
                let id = &parse::<Value>(params).unwrap_or_default()["requestId"];
                self.sessions.values().for_each(|session| session.lock().cancel(Some(id)));
            }
            (Some(id), None) => {
                let result = parse::<Value>(message.result.as_deref()).unwrap_or_default();
                self.sessions.values().for_each(|session| session.lock().take_answer(&id, &result["outcome"]));
            }
            (None, _) => {}
        }
    }

    /// `None` where a session responds.
    fn answer(&mut self, id: &Value, method: &str, params: Option<&RawValue>) -> Result<Option<Value>> {
        Ok(Some(match method {
            "initialize" => self.initialize(&parse::<Value>(params)?["clientCapabilities"]),
            "authenticate" => ensure_login(&self.paths, None).map(|()| json!({}))?,
            "session/list" => self.list(parse(params)?)?,
            "session/new" => return self.create(id, parse(params)?).map(|()| None),
            "session/load" => return self.join(id, parse(params)?, true).map(|()| None),
            "session/resume" => return self.join(id, parse(params)?, false).map(|()| None),
            "session/prompt" => return self.prompt(id, parse(params)?).map(|()| None),
            "session/set_config_option" => {
                let About { session_id, rest: Choice { config_id, value } } = parse(params)?;
                json!({"configOptions": self.session(&session_id)?.lock().choose(&config_id, value)?})
            }
            "session/set_mode" => {
                let About { session_id, rest: Mode { mode_id } } = parse(params)?;
                self.session(&session_id)?.lock().choose(options::SANDBOX, mode_id).map(|_| json!({}))?
            }
            "session/close" => self.close(&parse::<About>(params)?.session_id),
            "session/delete" => {
                let conversation = parse::<About>(params)?.session_id;
                self.close(&conversation);
                if self.find(&conversation)?.is_some() {
                    connection::query(&self.paths, &Remove { conversation })?;
                }
                json!({})
            }
            _ => bail!(RpcError::new(RpcError::UNKNOWN_METHOD, format!("there is no method `{method}`"))),
        }))
    }

    fn initialize(&mut self, client: &Value) -> Value {
        let has = |ability: &str| client["session"][ability].is_object();
        self.abilities = Abilities { notices: has("notices"), compactions: has("compaction") };
        let login = if client["auth"]["terminal"] == true {
            json!({"type": "terminal", "id": "login", "name": "Sign in", "args": ["--login"]})
        } else {
            json!({"id": "login", "name": "Sign in", "description": "Run `agentctl login` in a terminal, then try again"})
        };
        json!({
            "protocolVersion": ACP_VERSION,
            "agentInfo": {"name": "agentd", "version": env!("CARGO_PKG_VERSION")},
            "authMethods": [login],
            "agentCapabilities": {
                "loadSession": true,
                "promptCapabilities": {"image": true, "embeddedContext": true},
                "mcpCapabilities": {"http": true},
                "sessionCapabilities": {"list": {}, "resume": {}, "close": {}, "delete": {}},
            },
        })
    }

    /// The daemon learns of the conversation with its first turn, so an unused session leaves nothing.
    fn create(&mut self, id: &Value, place: Place) -> Result<()> {
        ensure_login(&self.paths, None)?;
        let model = connection::query(&self.paths, &WindowOf { model: None })?.model;
        self.open(id, format!("acp-{:012x}", fastrand::u64(..1 << 48)), place, model, None)
    }

    fn join(&mut self, id: &Value, About { session_id, rest }: About<Place>, is_shown: bool) -> Result<()> {
        let Some(info) = self.find(&session_id)? else {
            bail!(RpcError::new(editor::NOT_FOUND, format!("there is no conversation `{session_id}`")))
        };
        self.open(id, session_id, rest, info.model, Some(History { last: info.entries, is_shown }))
    }

    fn open(&mut self, id: &Value, name: String, place: Place, model: String, history: Option<History>) -> Result<()> {
        if !place.cwd.is_absolute() {
            bail!(RpcError::invalid("`cwd` must be an absolute path"));
        }
        self.sessions.remove(&name);
        let session = Handle::open(&self.paths, self.abilities, &name, place, Options::new(model), id, history)?;
        self.sessions.insert(name, session);
        Ok(())
    }

    fn prompt(&self, id: &Value, About { session_id, rest }: About<Blocks>) -> Result<()> {
        let session = self.session(&session_id)?;
        let prompt = Prompt::of(rest.prompt, &session.lock().updates.workspace);
        match commands::parse(&prompt.text) {
            Some((command, argument)) => command.run(session, id, argument),
            None => session.submit(id, Some(prompt.text), prompt.files),
        }
    }

    fn close(&mut self, name: &str) -> Value {
        self.sessions.remove(name).inspect(|session| session.lock().cancel(None));
        json!({})
    }

    fn list(&self, Listing { cwd, cursor }: Listing) -> Result<Value> {
        let start = cursor.map_or(Ok(0), |cursor| cursor.parse::<usize>());
        let start = start.map_err(|_| RpcError::invalid("`cursor` must be a `nextCursor` from an earlier page"))?;
        // The daemon knows a workspace by its real path, and the editor by the one that it asks with.
        let real = cwd.as_ref().map(|cwd| cwd.canonicalize().unwrap_or_else(|_| cwd.clone()));
        let request = List { workspace: real, limit: start.checked_add(SESSIONS_PER_PAGE + 1), name: None };
        let listed = connection::query(&self.paths, &request)?;
        let mut found = listed.iter().skip(start);
        let describe = |info: &ConversationInfo| {
            json!({
                "sessionId": info.name,
                "cwd": cwd.as_deref().or(info.workspace.as_deref()).unwrap_or(Path::new("/")),
                "title": info.title,
                "updatedAt": terminal::timestamp(info.updated),
            })
        };
        let sessions: Vec<_> = found.by_ref().take(SESSIONS_PER_PAGE).map(describe).collect();
        Ok(json!({"sessions": sessions, "nextCursor": found.next().map(|_| (start + SESSIONS_PER_PAGE).to_string())}))
    }

    fn find(&self, name: &str) -> Result<Option<ConversationInfo>> {
        Ok(connection::query(&self.paths, &List { name: Some(name.to_owned()), ..List::default() })?.pop())
    }

    fn session(&self, name: &str) -> Result<&Handle> {
        let unknown = || RpcError::new(editor::NOT_FOUND, format!("the session `{name}` is not open: load it first"));
        Ok(self.sessions.get(name).ok_or_else(unknown)?)
    }
}

fn parse<T: DeserializeOwned>(params: Option<&RawValue>) -> Result<T> {
    let parsed = serde_json::from_str(params.map_or("{}", RawValue::get));
    Ok(parsed.map_err(|error| RpcError::new(RpcError::INVALID_PARAMS, format!("invalid params: {error}")))?)
}
