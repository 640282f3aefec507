//! An editor that speaks ACP to `agentctl acp`.

use std::{env, mem, process::Command};

use agentd_tests::*;
use serde_json::{Value, json};

use super::{node, script};

pub struct Editor<'a> {
    world: &'a World,
    bridge: Running,
    /// Every message, in both directions.
    traffic: Vec<Value>,
    /// Those that `updates` has not returned yet.
    updates: Vec<Value>,
    pub session: Value,
}

impl<'a> Editor<'a> {
    pub fn start(world: &'a World) -> Self {
        Self::with(world, json!({})).0
    }

    /// Also returns the result of `initialize`.
    pub fn with(world: &'a World, capabilities: Value) -> (Self, Value) {
        Self::running(world, &mut world.ctl(&["acp"]), capabilities)
    }

    pub fn running(world: &'a World, bridge: &mut Command, capabilities: Value) -> (Self, Value) {
        let bridge = bridge.current_dir("/").start_with_open_stdin();
        let mut editor = Self { world, bridge, traffic: Vec::new(), updates: Vec::new(), session: Value::Null };
        let agent = editor.ok("initialize", json!({"protocolVersion": 1, "clientCapabilities": capabilities}));
        (editor, agent)
    }

    pub fn in_new_session(world: &'a World) -> Self {
        let mut editor = Self::start(world);
        editor.open("session/new", None);
        editor
    }

    pub fn open(&mut self, method: &str, session: Option<&str>) -> Value {
        self.session = json!(session);
        let opened = self.ok(method, json!({"cwd": self.world.path("work"), "mcpServers": []}));
        self.session = session.map_or(opened["sessionId"].clone(), Value::from);
        opened
    }

    pub fn name(&self) -> &str {
        self.session.as_str().unwrap()
    }

    pub fn write(&mut self, line: &str) {
        self.bridge.write(format!("{line}\n").as_bytes());
    }

    pub fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.write(&message.to_string());
        self.traffic.push(json!({"from": "client", "message": message}));
    }

    /// Sends a request about the session, if there is one, and returns its id.
    pub fn request(&mut self, method: &str, mut params: Value) -> Value {
        if !self.session.is_null() {
            params["sessionId"] = self.session.clone();
        }
        let id = json!(self.traffic.len());
        self.send(json!({"id": id, "method": method, "params": params}));
        id
    }

    pub fn prompt(&mut self, text: &str) -> Value {
        self.request("session/prompt", json!({"prompt": [{"type": "text", "text": text}]}))
    }

    pub fn cancel(&mut self) {
        self.send(json!({"method": "session/cancel", "params": {"sessionId": self.session}}));
    }

    pub fn answer(&mut self, request: &Value, option: &str) {
        self.send(json!({"id": request["id"], "result": {"outcome": {"outcome": "selected", "optionId": option}}}));
    }

    #[track_caller]
    pub fn wait_until(&mut self, is_it: impl Fn(&Value) -> bool) -> Value {
        loop {
            let message: Value = serde_json::from_str(&self.bridge.wait_for("")).unwrap();
            self.traffic.push(json!({"from": "agent", "message": message}));
            self.updates.extend(message["params"].get("update").cloned());
            if is_it(&message) {
                return message;
            }
        }
    }

    /// Waits for a message that holds `part`.
    #[track_caller]
    pub fn wait_for(&mut self, part: &str) -> Value {
        self.wait_until(|message| message.to_string().contains(part))
    }

    #[track_caller]
    pub fn response(&mut self, id: &Value) -> Value {
        self.wait_until(|message| message["id"] == *id && message.get("method").is_none())
    }

    #[track_caller]
    pub fn stop_reason(&mut self, id: &Value) -> String {
        let response = self.response(id);
        response["result"]["stopReason"].as_str().unwrap_or_else(|| panic!("{response}")).to_owned()
    }

    #[track_caller]
    pub fn ok(&mut self, method: &str, params: Value) -> Value {
        let id = self.request(method, params);
        let response = self.response(&id);
        response.get("result").unwrap_or_else(|| panic!("{response}")).clone()
    }

    #[track_caller]
    pub fn error(&mut self, method: &str, params: Value) -> Value {
        let id = self.request(method, params);
        // It may be wrong on purpose.
        self.traffic.last_mut().unwrap()["is_wrong"] = true.into();
        self.response(&id)["error"].take()
    }

    /// Runs a turn to its end, and returns the updates since the last call.
    #[track_caller]
    pub fn turn(&mut self, text: &str) -> Vec<Value> {
        let id = self.prompt(text);
        assert_eq!(self.stop_reason(&id), "end_turn");
        self.updates()
    }

    pub fn updates(&mut self) -> Vec<Value> {
        mem::take(&mut self.updates)
    }
}

/// `contrib/check --real` runs these tests again with the ACP schema at hand.
impl Drop for Editor<'_> {
    fn drop(&mut self) {
        if env::var_os("AGENTD_TEST_NODE_MODULES").is_some() && !std::thread::panicking() {
            validate(self.world, &self.traffic).ok();
        }
    }
}

pub fn validate(world: &World, traffic: &[Value]) -> Finished {
    node(world, script("validate-acp.mjs")).run_with_stdin(json!(traffic).to_string())
}

pub fn of_kind<'a>(updates: &'a [Value], kind: &str) -> Vec<&'a Value> {
    updates.iter().filter(|update| update["sessionUpdate"] == kind).collect()
}

/// What an editor would show: a line for each message and call, with the call's last state.
pub fn screen(updates: &[Value]) -> Vec<String> {
    let mut rows: Vec<(&Value, String, String)> = Vec::new();
    for update in updates {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let Some(id) = update.get("messageId").or(update.get("toolCallId")) else { continue };
        let row = rows.iter().position(|row| row.0 == id).unwrap_or_else(|| {
            let kind = text(&update["sessionUpdate"]).replace("_chunk", "").replace("_message", "");
            rows.push((id, update.get("title").map_or(kind, text), String::new()));
            rows.len() - 1
        });
        match update.get("status") {
            Some(status) => rows[row].2 = text(status),
            None => rows[row].2 += &text(&update["content"]["text"]),
        }
    }
    rows.into_iter().map(|(_, title, text)| format!("{title}: {}", text.trim())).collect()
}
