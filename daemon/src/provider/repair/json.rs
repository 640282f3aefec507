//! The narrow mending of JSON that a model wrote. Nothing that was cut off is ever completed.

use serde_json::{Map, Value};

/// Why some text is not what was expected.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// It may yet be, once more has come.
    Incomplete,
    Mismatch,
}

/// Arguments that are not JSON as they stand, but become it.
pub fn mend_arguments(arguments: &str) -> Option<String> {
    let parses = |json: &str| serde_json::from_str::<Map<String, Value>>(json).is_ok();
    let mut rest = Some(arguments.trim()).filter(|arguments| !parses(arguments))?;
    take(&mut rest).ok().filter(|mended| rest.is_empty() && parses(mended))
}

/// Takes an object or an array off the front of `rest`, with `\'`, raw control characters in strings
/// and trailing commas put right.
pub fn take(rest: &mut &str) -> Result<String, Stop> {
    let mut json = String::new();
    let (mut depth, mut is_in_string, mut is_escaped) = (0, false, false);
    while let Some(c) = rest.chars().next() {
        match c {
            '\'' if is_escaped => drop(json.pop()),
            _ if is_escaped => {}
            '"' if depth > 0 => is_in_string = !is_in_string,
            _ if is_in_string => {}
            '{' | '[' => depth += 1,
            _ if depth == 0 => return Err(Stop::Mismatch),
            '}' | ']' => {
                depth -= 1;
                json.truncate(json.trim_end().strip_suffix(',').map_or(json.len(), str::len));
            }
            _ if c.is_ascii_alphanumeric() || c.is_ascii_whitespace() || ":,.+-".contains(c) => {}
            _ => return Err(Stop::Mismatch),
        }
        match c {
            '\0'..' ' if is_in_string && !is_escaped => json += &format!("\\u{:04x}", u32::from(c)),
            _ => json.push(c),
        }
        is_escaped = c == '\\' && !is_escaped;
        *rest = &rest[c.len_utf8()..];
        if depth == 0 {
            return Ok(json);
        }
    }
    Err(Stop::Incomplete)
}
