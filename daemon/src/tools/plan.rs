//! `plan`: the model's list of steps, which the user sees and a compaction keeps.

use agentd_protocol::entry::PlanStep;
use agentd_protocol::prompt::Tool;
use serde::Deserialize;
use serde_json::json;

use super::Finished;

pub const NAME: &str = "plan";

const MAX_STEPS: usize = 100;

#[derive(Deserialize)]
pub struct Arguments {
    steps: Vec<PlanStep>,
}

pub fn definition() -> Tool {
    let status = json!({"type": "string", "enum": ["pending", "in_progress", "completed"]});
    let step =
        json!({"type": "object", "properties": {"text": {"type": "string"}, "status": status}, "required": ["text"]});
    Tool {
        name: NAME.into(),
        description: "Set your whole plan. The user sees it.".into(),
        parameters: json!({"type": "object", "properties": {"steps": {"type": "array", "items": step}}, "required": ["steps"]}),
    }
}

pub fn run(Arguments { steps }: Arguments) -> Result<Finished, String> {
    if steps.len() > MAX_STEPS {
        return Err(format!("a plan has at most {MAX_STEPS} steps"));
    }
    let mut finished = Finished::saying("The plan is set.");
    finished.result.plan = Some(steps);
    Ok(finished)
}
