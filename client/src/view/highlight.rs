//! Colours for code, a line at a time. It knows only what most languages share, which costs nothing
//! to load: comments, strings, numbers, keywords, calls and types.

use super::{Line, Look};

struct Language {
    names: &'static str,
    line_comment: Option<&'static str>,
    /// The start and the end of what may span lines, the longest first, and its look.
    blocks: &'static [(&'static str, &'static str, Look)],
    /// Of strings that end on their line.
    quotes: &'static str,
    keywords: &'static str,
}

const COMMENT: Look = Look::DIM.and(Look::ITALIC);
const STRING: Look = Look::GREEN;
const C_COMMENT: (&str, &str, Look) = ("/*", "*/", COMMENT);
const LONG_STRING: (&str, &str, Look) = ("\"\"\"", "\"\"\"", STRING);
const CONSTANTS: [&str; 9] = ["true", "false", "null", "nil", "True", "False", "None", "NULL", "undefined"];

const LANGUAGES: &[Language] = &[
    Language {
        names: "rust rs",
        line_comment: Some("//"),
        blocks: &[C_COMMENT, ("r#\"", "\"#", STRING), ("\"", "\"", STRING)],
        quotes: "",
        keywords: "as async await break const continue crate dyn else enum extern fn for if impl in let loop match mod \
                   move mut pub ref return self static struct super trait type unsafe use where while",
    },
    Language {
        names: "python py python3",
        line_comment: Some("#"),
        blocks: &[LONG_STRING, ("'''", "'''", STRING)],
        quotes: "\"'",
        keywords: "and as assert async await break case class continue def del elif else except finally for from \
                   global if import in is lambda match nonlocal not or pass raise return self try while with yield",
    },
    Language {
        names: "javascript js jsx mjs typescript ts tsx",
        line_comment: Some("//"),
        blocks: &[C_COMMENT, ("`", "`", STRING)],
        quotes: "\"'",
        keywords: "as async await break case catch class const continue default delete do else enum export extends \
                   finally for from function if implements import in instanceof interface let new of private readonly \
                   return static switch this throw try type typeof var void while yield",
    },
    Language {
        names: "go golang",
        line_comment: Some("//"),
        blocks: &[C_COMMENT, ("`", "`", STRING)],
        quotes: "\"'",
        keywords: "break case chan const continue default defer else for func go goto if import interface map package \
                   range return select struct switch type var",
    },
    Language {
        names: "c h cpp c++ cc hpp java kotlin kt csharp cs c# swift scala dart php zig",
        line_comment: Some("//"),
        blocks: &[C_COMMENT, LONG_STRING],
        quotes: "\"'",
        keywords: "abstract async auto await bool boolean break case catch char class const continue default define do \
                   double else enum extends final float fn for fun func function if implements import include int \
                   interface let long namespace new override package private protected public return sizeof static \
                   struct switch template this throw try typedef unsigned using val var virtual void when while",
    },
    Language {
        names: "sh bash zsh shell console fish dockerfile make makefile",
        line_comment: Some("#"),
        blocks: &[],
        quotes: "\"'",
        keywords: "case do done elif else esac export fi for function if in local return then until while",
    },
    Language {
        names: "ruby rb",
        line_comment: Some("#"),
        blocks: &[],
        quotes: "\"'",
        keywords: "begin case class def do else elsif end ensure if module raise require rescue return self unless when while yield",
    },
    Language {
        names: "lua",
        line_comment: Some("--"),
        blocks: &[("--[[", "]]", COMMENT), ("[[", "]]", STRING)],
        quotes: "\"'",
        keywords: "and break do else elseif end for function if in local not or repeat return then until while",
    },
    Language {
        names: "sql sqlite postgresql mysql",
        line_comment: Some("--"),
        blocks: &[C_COMMENT],
        quotes: "'",
        keywords: "alter and as by case create delete desc distinct drop else end from group having in index insert \
                   into is join key left limit not on or order primary select set table then union update values when \
                   where with",
    },
    Language {
        names: "json jsonc jsonl css scss",
        line_comment: None,
        blocks: &[C_COMMENT],
        quotes: "\"",
        keywords: "",
    },
    Language {
        names: "toml yaml yml ini",
        line_comment: Some("#"),
        blocks: &[LONG_STRING],
        quotes: "\"'",
        keywords: "",
    },
    Language {
        names: "html xml svg",
        line_comment: None,
        blocks: &[("<!--", "-->", COMMENT)],
        quotes: "\"",
        keywords: "",
    },
];

#[derive(Clone, Copy)]
pub struct Highlighter {
    language: Option<&'static Language>,
    is_diff: bool,
    /// The end of the block that the last line left open.
    open: Option<(&'static str, Look)>,
}

impl Highlighter {
    /// An unknown language stays plain.
    pub fn new(name: &str) -> Self {
        let is_named = |names: &str| names.split(' ').any(|known| known.eq_ignore_ascii_case(name));
        let language = LANGUAGES.iter().find(|language| is_named(language.names));
        Self { language, is_diff: is_named("diff patch"), open: None }
    }

    pub fn line(&mut self, text: &str) -> Line {
        let Some(language) = self.language else {
            return Line::new(if self.is_diff { diff_look(text) } else { Look::PLAIN }, text);
        };
        let (mut line, mut rest) = (Line::default(), text);
        while !rest.is_empty() {
            let (look, length) = self.token(language, &text[..text.len() - rest.len()], rest);
            line.push(look, &rest[..length]);
            rest = &rest[length..];
        }
        line
    }

    /// The look and the length of what `text` starts with.
    fn token(&mut self, language: &Language, before: &str, text: &str) -> (Look, usize) {
        if let Some((end, look)) = self.open {
            let length = find_end(text, end);
            self.open.take_if(|_| length.is_some());
            return (look, length.unwrap_or(text.len()));
        }
        if let Some((start, end, look)) = language.blocks.iter().find(|(start, ..)| text.starts_with(start)) {
            self.open = Some((end, *look));
            return (*look, start.len());
        }
        // In `$#` or `page#part`, a hash starts no comment.
        let is_comment =
            |mark: &str| text.starts_with(mark) && (mark != "#" || !before.ends_with(|c: char| !c.is_whitespace()));
        if language.line_comment.is_some_and(is_comment) {
            return (COMMENT, text.len());
        }
        if let Some(character) = ["'\"'", "'\\\"'"].into_iter().find(|character| text.starts_with(character)) {
            return (STRING, character.len());
        }
        if let Some(inside) = text.strip_prefix(|c| language.quotes.contains(c)) {
            let length = find_end(inside, &text[..1]).map_or(text.len(), |length| length + 1);
            return (
                if text[length..].starts_with(':') && before.trim().is_empty() { Look::BLUE } else { STRING },
                length,
            );
        }
        let (word, after) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        let ignores_case = language.names.starts_with("sql");
        let is_it = |keyword: &str| keyword == word || (ignores_case && keyword.eq_ignore_ascii_case(word));
        let look = match () {
            () if word.is_empty() => return (Look::PLAIN, text.ceil_char_boundary(1)),
            () if word.starts_with(|c: char| c.is_ascii_digit()) || CONSTANTS.contains(&word) => Look::YELLOW,
            () if !before.ends_with('.') && language.keywords.split(' ').any(is_it) => Look::MAGENTA,
            () if after.starts_with('(') || after.starts_with("!(") => Look::BLUE,
            () if language.keywords.is_empty() => {
                if after.starts_with([':', '=']) || after.starts_with(" =") {
                    Look::BLUE
                } else {
                    Look::PLAIN
                }
            }
            () if word.starts_with(|c: char| c.is_ascii_uppercase()) => Look::CYAN,
            () => Look::PLAIN,
        };
        (look, word.len())
    }
}

/// The length up to and including the first `end` that is not escaped.
fn find_end(text: &str, end: &str) -> Option<usize> {
    let is_escaped = |at: usize| text[..at].bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1;
    text.match_indices(end).map(|(at, _)| at).find(|at| !is_escaped(*at)).map(|at| at + end.len())
}

pub fn diff_look(line: &str) -> Look {
    match line.as_bytes() {
        [b'+', b'+', b'+', b' ', ..] | [b'-', b'-', b'-', b' ', ..] | [b'd', b'i', b'f', b'f', ..] => Look::BOLD,
        [b'+', ..] => Look::GREEN,
        [b'-', ..] => Look::RED,
        [b'@', ..] => Look::CYAN,
        _ => Look::PLAIN,
    }
}
