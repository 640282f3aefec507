//! Checking JSON against a JSON Schema.

use std::error::Error;

use boon::{Compiler, SchemaIndex, Schemas, UrlLoader};
use serde_json::Value;

use crate::text;

const ADDRESS: &str = "urn:agentd:schema";
const MAX_PROBLEM_CHARS: usize = 1000;

pub struct Schema(Schemas, SchemaIndex);

/// A schema may come from a program, which must not get to read the user's files through it.
struct NoLoader;

impl Schema {
    pub fn compile(schema: &Value) -> Result<Self, String> {
        let (mut compiler, mut schemas) = (Compiler::new(), Schemas::new());
        compiler.use_loader(Box::new(NoLoader));
        let explain = |error| text::one_line(&format!("{error:#}"), MAX_PROBLEM_CHARS);
        compiler.add_resource(ADDRESS, schema.clone()).map_err(explain)?;
        let index = compiler.compile(ADDRESS, &mut schemas).map_err(explain)?;
        Ok(Self(schemas, index))
    }

    pub fn check(&self, value: &Value) -> Result<(), String> {
        self.0.validate(value, self.1).map_err(|error| {
            // The first line only names our own address.
            let report = error.to_string();
            text::one_line(report.split_once("\n- ").map_or(&report, |(_, causes)| causes), MAX_PROBLEM_CHARS)
        })
    }
}

impl UrlLoader for NoLoader {
    fn load(&self, _: &str) -> Result<Value, Box<dyn Error>> {
        Err("only references within the schema are followed: copy that part into $defs".into())
    }
}
