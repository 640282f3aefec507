//! The model, sandbox and effort that the editor lets its user choose for the coming turns.

use agentd_protocol::{method::Submit, rpc::RpcError};
use anyhow::{Result, bail};
use serde_json::{Value, json};

pub const SANDBOX: &str = "sandbox";
const MODEL: &str = "model";
const EFFORT: &str = "effort";

/// Leaves the choice to the config or the provider.
const DEFAULT: &str = "default";

const SANDBOXES: [(&str, &str, &str); 4] = [
    (DEFAULT, "Default sandbox", "What config.toml sets for this folder"),
    ("read-only", "Read only", "Commands cannot change the workspace"),
    ("workspace", "Workspace", "Commands can change the workspace, and ask for the network"),
    ("off", "No sandbox", "Commands can do all that you can"),
];

const EFFORTS: [(&str, &str); 4] =
    [(DEFAULT, "Default effort"), ("low", "Low"), ("medium", "Medium"), ("high", "High")];

pub struct Options {
    /// Those that the providers list.
    pub models: Vec<String>,
    pub model: String,
    pub sandbox: String,
    effort: String,
}

impl Options {
    pub fn new(model: String) -> Self {
        Self { models: Vec::new(), model, sandbox: DEFAULT.into(), effort: DEFAULT.into() }
    }

    /// Any model will do, since a provider may serve more than it lists. The turn checks its name.
    pub fn choose(&mut self, option: &str, value: String) -> Result<()> {
        match option {
            MODEL => self.model = value,
            SANDBOX if SANDBOXES.iter().any(|(id, ..)| *id == value) => self.sandbox = value,
            EFFORT if EFFORTS.iter().any(|(id, _)| *id == value) => self.effort = value,
            _ => bail!(RpcError::invalid(format!("there is no option `{option}` that can be `{value}`"))),
        }
        Ok(())
    }

    pub fn apply_to(&self, submit: &mut Submit) {
        submit.model = Some(self.model.clone());
        submit.sandbox = self.sandbox.parse().ok();
        submit.terms.effort = Some(self.effort.clone()).filter(|effort| effort != DEFAULT);
    }

    pub fn describe(&self) -> Value {
        let unlisted = Some(&self.model).filter(|model| !self.models.contains(model));
        let models = unlisted.into_iter().chain(&self.models).map(|model| json!({"value": model, "name": model}));
        let sandboxes =
            SANDBOXES.map(|(id, name, description)| json!({"value": id, "name": name, "description": description}));
        let efforts = EFFORTS.map(|(id, name)| json!({"value": id, "name": name}));
        let select = |id: &str, name: &str, category: &str, current: &str, options: Value| json!({"type": "select", "id": id, "name": name, "category": category, "currentValue": current, "options": options});
        json!([
            select(SANDBOX, "Sandbox", "mode", &self.sandbox, sandboxes.into()),
            select(MODEL, "Model", "model", &self.model, models.collect()),
            select(EFFORT, "Effort", "thought_level", &self.effort, efforts.into()),
        ])
    }

    /// The sandbox again, for editors that know no config options.
    pub fn describe_modes(&self) -> Value {
        let modes =
            SANDBOXES.map(|(id, name, description)| json!({"id": id, "name": name, "description": description}));
        json!({"currentModeId": self.sandbox, "availableModes": modes})
    }
}
