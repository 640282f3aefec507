//! Reads a small model's edit for what it means, and refuses one that would lose text by mistake.

use crate::{sandbox::wire::Edit, text};

const MAX_SHOWN_PLACES: usize = 4;
const MAX_PLACE_CHARS: usize = 300;

/// The exact edit that is meant for a file with this content.
pub fn restate(edit: &Edit, content: &str) -> Result<Edit, String> {
    let exact = |old: Option<String>, new: String| Ok(Edit { old, new, ..edit.clone() });
    let content = content.replace("\r\n", "\n");
    let with_line_end =
        |text: &str| if text.is_empty() || text.ends_with('\n') { text.to_owned() } else { format!("{text}\n") };
    let Some(old) = edit.old.as_deref() else {
        // It overwrites a file when it means to add to it.
        if !content.trim().is_empty() && edit.new.lines().count() < content.lines().count().max(2) {
            return Err("it exists, and would lose its text. Use edit to change it, or >> to add to it".into());
        }
        return exact(None, with_line_end(&edit.new));
    };
    if old.is_empty() {
        return exact(None, with_line_end(&content) + &with_line_end(&edit.new));
    }
    if content.is_empty() {
        return Err("it is missing or empty, so use write".into());
    }
    if old == edit.new {
        return Err("`old` and `new` are the same".into());
    }
    match content.matches(old).count() {
        0 => match reindented(&content, old, &edit.new) {
            Some((old, new)) => exact(Some(old), new),
            None => Ok(edit.clone()),
        },
        1 => Ok(edit.clone()),
        count => Err(format!(
            "`old` is in the file {count} times. To change all, use sed -i. To change one, edit with:{}",
            places(&content, old)
        )),
    }
}

/// `old` as the file has it, if it differs only in its indentation, and `new` indented to match.
fn reindented(content: &str, old: &str, new: &str) -> Option<(String, String)> {
    let (lines, old): (Vec<_>, Vec<_>) = (content.lines().collect(), old.trim().lines().collect());
    let is_alike = |place: &&[&str]| place.iter().map(|line| line.trim()).eq(old.iter().map(|line| line.trim()));
    let mut places = lines.windows(old.len().max(1)).filter(is_alike);
    let (place, None) = (places.next()?, places.next()) else { return None };

    // The first line has often lost its indentation alone, so the last one shows what the others lack.
    let missing = indentation(place.last()?).strip_suffix(indentation(old.last()?))?;
    let indent = |(index, line): (usize, &str)| match index == 0 || line.is_empty() {
        true => line.to_owned(),
        false => format!("{missing}{line}"),
    };
    let new: Vec<_> = new.trim().lines().enumerate().map(indent).collect();
    Some((place.join("\n").trim_start().to_owned(), new.join("\n")))
}

fn indentation(line: &str) -> &str {
    &line[..line.len() - line.trim_start().len()]
}

/// The first places where `old` stands, each from the start of the line before it, ready to be copied into a call.
fn places(content: &str, old: &str) -> String {
    let mut places = String::new();
    for (at, _) in content.match_indices(old).take(MAX_SHOWN_PLACES) {
        let start = content[..at].rmatch_indices('\n').nth(1).map_or(0, |(newline, _)| newline + 1);
        let place = text::shorten(content[start..at + old.len()].trim_start_matches('\n'), MAX_PLACE_CHARS);
        places += &format!("\n\"old\": {}", serde_json::json!(place));
    }
    places
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_is_restated_or_refused() {
        let code = "def f(a):\n    if a:\n        return 1\n    return 1\n";
        let cases = [
            ("", None, "a", Ok("a\n")),
            ("a\nb\n", None, "c\nd", Ok("c\nd\n")),
            ("a\nb\n", None, "c", Err("would lose its text")),
            ("a\n", None, "c", Err("would lose its text")),
            ("a", Some(""), "b", Ok("a\nb\n")),
            ("x a\n\ny a\n", Some("a"), "b", Err(r#""old": "y a""#)),
            ("", Some("a"), "b", Err("use write")),
            ("a", Some("a"), "a", Err("are the same")),
            (code, Some("if a:"), "if not a:", Ok("def f(a):\n    if not a:\n        return 1\n    return 1\n")),
            (
                code,
                Some("if a:\n    return 1"),
                "if a:\n    return 2",
                Ok("def f(a):\n    if a:\n        return 2\n    return 1\n"),
            ),
            (code, Some("return 1"), "return 2", Err(r#""old": "    if a:\n        return 1""#)),
        ];
        for (content, old, new, expected) in cases {
            let edit = Edit { path: "f".into(), old: old.map(String::from), new: new.into(), all: None, is_lean: true };
            let outcome = restate(&edit, content).map(|edit| match edit.old {
                Some(old) => content.replace(&old, &edit.new),
                None => edit.new,
            });
            match expected {
                Ok(after) => assert_eq!(outcome.as_deref(), Ok(after)),
                Err(problem) => assert!(outcome.clone().unwrap_err().contains(problem), "{outcome:?}"),
            }
        }
    }
}
