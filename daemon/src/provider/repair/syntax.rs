//! The ways in which model families write a call when the server does not parse it for them.

use serde_json::{Map, Value};

use super::json::{self, Stop};

/// No tool's or parameter's name is longer.
const MAX_NAME_BYTES: usize = 128;

type Family = fn(&mut Reader<'_>) -> Result<(), Stop>;

const MARKERS: &[(&str, Family)] = &[
    ("<tool_call>", |reader| reader.tagged()),
    ("[TOOL_CALL_START]", |reader| reader.named("").map(|()| reader.closing("[TOOL_CALL_END]"))?),
    ("TOOL_CALL:", |reader| reader.named(":")),
    ("[TOOL_CALLS]", |reader| if reader.peek("[")? { reader.described() } else { reader.named("[ARGS]") }),
    ("<|python_tag|>", |reader| reader.described()),
    ("<｜tool▁calls▁begin｜>", |reader| reader.deepseek()),
    ("<|tool_calls_section_begin|>", |reader| reader.kimi()),
    ("<｜DSML｜function_calls>", |reader| reader.dsml("｜DSML｜", "function_calls")),
    ("<｜DSML｜tool_calls>", |reader| reader.dsml("｜DSML｜", "tool_calls")),
    ("<function_calls>", |reader| reader.dsml("", "function_calls")),
    ("<tool_calls>", |reader| reader.dsml("", "tool_calls")),
];

/// A call as it was written.
pub struct Written {
    pub name: String,
    pub arguments: Map<String, Value>,
    /// The arguments that came as bare text, whose type only the tool's schema knows.
    pub untyped: Vec<String>,
}

pub struct Reader<'a> {
    pub rest: &'a str,
    /// No more text follows.
    pub is_final: bool,
    pub calls: Vec<Written>,
    /// The arguments of a call were reached, and could not be read.
    pub is_garbled: bool,
}

impl<'a> Reader<'a> {
    pub fn new(rest: &'a str, is_final: bool) -> Self {
        Self { rest, is_final, calls: Vec::new(), is_garbled: false }
    }

    /// One call, or one group of them, in a family's markers.
    pub fn marked(&mut self) -> Result<(), Stop> {
        for (marker, family) in MARKERS {
            if self.eat(marker)? {
                return family(self);
            }
        }
        Err(Stop::Mismatch)
    }

    /// The name is the fence's info string or its first line.
    pub fn fenced(&mut self, is_tool: impl Fn(&str) -> bool) -> Result<(), Stop> {
        self.expect("```")?;
        let mut name = self.name()?;
        if !is_tool(name) {
            name = self.name()?;
        }
        if !is_tool(name) {
            return Err(Stop::Mismatch);
        }
        self.arguments(name)?;
        self.expect("```")
    }

    /// A name, a separator and the arguments in JSON.
    pub fn named(&mut self, separator: &str) -> Result<(), Stop> {
        let name = self.name()?;
        self.expect(separator)?;
        self.arguments(name)
    }

    /// `{"name": …, "arguments": …}`, or an array of them.
    pub fn described(&mut self) -> Result<(), Stop> {
        let described = match self.json()? {
            Value::Array(calls) if !calls.is_empty() => calls,
            call => vec![call],
        };
        for call in described {
            let arguments = match call.get("arguments").or(call.get("parameters")) {
                Some(Value::String(text)) => serde_json::from_str(text).ok(),
                arguments => arguments.and_then(Value::as_object).cloned(),
            };
            let (name, arguments) = call["name"].as_str().zip(arguments).ok_or(Stop::Mismatch)?;
            self.calls.push(Written { name: name.to_owned(), arguments, untyped: Vec::new() });
        }
        Ok(())
    }

    /// Hermes, Qwen3-Coder and GLM share the tag.
    fn tagged(&mut self) -> Result<(), Stop> {
        if self.peek("{")? {
            self.described()?;
        } else if self.eat("<function=")? {
            self.begin()?;
            self.expect(">")?;
            while self.eat("<parameter=")? {
                let key = self.name()?;
                self.expect(">")?;
                let value = self.until("</parameter>")?;
                let value = value.strip_prefix('\n').unwrap_or(value);
                self.add(key, value.strip_suffix('\n').unwrap_or(value), false);
            }
            self.expect("</function>")?;
        } else {
            self.begin()?;
            while self.eat("<arg_key>")? {
                let key = self.name()?;
                self.expect("</arg_key>")?;
                self.expect("<arg_value>")?;
                let value = self.until("</arg_value>")?;
                self.add(key, value, false);
            }
            // Nothing else shows that no argument is missing.
            return self.expect("</tool_call>");
        }
        self.closing("</tool_call>")
    }

    fn deepseek(&mut self) -> Result<(), Stop> {
        while self.eat("<｜tool▁call▁begin｜>")? {
            let name = self.name()?;
            self.expect("<｜tool▁sep｜>")?;
            if self.peek("{")? {
                self.arguments(name)?;
            } else {
                self.named("```json")?;
                self.expect("```")?;
            }
            self.closing("<｜tool▁call▁end｜>")?;
        }
        self.closing("<｜tool▁calls▁end｜>")
    }

    fn kimi(&mut self) -> Result<(), Stop> {
        while self.eat("<|tool_call_begin|>")? {
            self.eat("functions.")?;
            let name = self.name()?;
            self.expect(":")?;
            self.name()?;
            self.expect("<|tool_call_argument_begin|>")?;
            self.arguments(name)?;
            self.closing("<|tool_call_end|>")?;
        }
        self.closing("<|tool_calls_section_end|>")
    }

    fn dsml(&mut self, mark: &str, outer: &str) -> Result<(), Stop> {
        while self.eat(&format!("<{mark}invoke name=\""))? {
            let name = self.name()?;
            self.expect("\">")?;
            if self.peek("{")? {
                self.arguments(name)?;
            } else {
                self.start(name);
            }
            while self.eat(&format!("<{mark}parameter name=\""))? {
                let key = self.name()?;
                self.expect("\"")?;
                let is_string = self.eat("string=\"true\"")?;
                self.eat("string=\"false\"")?;
                self.expect(">")?;
                let value = self.until(&format!("</{mark}parameter>"))?;
                self.add(key, value, is_string);
            }
            self.expect(&format!("</{mark}invoke>"))?;
        }
        self.closing(&format!("</{mark}{outer}>"))
    }

    fn begin(&mut self) -> Result<(), Stop> {
        self.name().map(|name| self.start(name))
    }

    fn start(&mut self, name: &str) {
        self.calls.push(Written { name: name.to_owned(), arguments: Map::new(), untyped: Vec::new() });
    }

    fn add(&mut self, key: &str, value: &str, is_string: bool) {
        if let Some(call) = self.calls.last_mut() {
            call.arguments.insert(key.to_owned(), value.into());
            call.untyped.extend((!is_string).then(|| key.to_owned()));
        }
    }

    fn arguments(&mut self, name: &str) -> Result<(), Stop> {
        let Value::Object(arguments) = self.json()? else { return Err(Stop::Mismatch) };
        self.calls.push(Written { name: name.to_owned(), arguments, untyped: Vec::new() });
        Ok(())
    }

    fn json(&mut self) -> Result<Value, Stop> {
        let is_object = self.peek("{")?;
        let json = json::take(&mut self.rest).and_then(|json| serde_json::from_str(&json).map_err(|_| Stop::Mismatch));
        self.is_garbled = is_object && json.is_err();
        json
    }

    fn name(&mut self) -> Result<&'a str, Stop> {
        self.rest = self.rest.trim_start();
        let is_in_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
        let (name, rest) = self.rest.split_at(self.rest.bytes().take(MAX_NAME_BYTES).take_while(is_in_name).count());
        match (name, rest) {
            (_, "") => Err(Stop::Incomplete),
            ("", _) => Err(Stop::Mismatch),
            _ => {
                self.rest = rest;
                Ok(name)
            }
        }
    }

    fn until(&mut self, end: &str) -> Result<&'a str, Stop> {
        let Some((text, rest)) = self.rest.split_once(end) else {
            self.is_garbled = true;
            return Err(Stop::Incomplete);
        };
        self.rest = rest;
        Ok(text)
    }

    /// Whether this comes next, after any white space.
    pub fn peek(&mut self, literal: &str) -> Result<bool, Stop> {
        self.rest = self.rest.trim_start();
        match self.rest.starts_with(literal) {
            false if !self.is_final && literal.starts_with(self.rest) => Err(Stop::Incomplete),
            found => Ok(found),
        }
    }

    fn eat(&mut self, literal: &str) -> Result<bool, Stop> {
        let found = self.peek(literal)?;
        self.rest = &self.rest[if found { literal.len() } else { 0 }..];
        Ok(found)
    }

    fn expect(&mut self, literal: &str) -> Result<(), Stop> {
        if self.eat(literal)? { Ok(()) } else { Err(Stop::Mismatch) }
    }

    /// A server that stops at a closing marker leaves it out.
    fn closing(&mut self, marker: &str) -> Result<(), Stop> {
        self.eat(marker).map(drop)
    }
}
