//! A first look at the working folder, taken inside the container so that it sees only what a command could.

use std::{
    collections::BTreeSet,
    fs::File,
    io::Read,
    path::{Component, Path, PathBuf},
};

use agentd_protocol::text::fenced;
use ignore::WalkBuilder;

use crate::{
    sandbox::{hidden::is_env_file, wire::Glance},
    text,
};

/// A processor reads some 35 tokens a second, so all of this is kept short.
const MAX_LISTED: usize = 40;
const MAX_SHOWN_FILES: usize = 6;
const MAX_SHOWN_BYTES: usize = 2400;

/// Of a longer file only the start is shown, so that the model asks a command about the rest.
const MAX_WHOLE_LINES: usize = 40;
const START_LINES: usize = 3;
const MAX_FOUND_LINES: usize = 3;
const MAX_LINE_CHARS: usize = 200;

/// Which words of the message are looked for in such a file, and in how much of it.
const MIN_WORD_BYTES: usize = 5;
const MAX_WORDS: usize = 20;
const MAX_READ_BYTES: u64 = 256 << 10;

const IMPORT_WORDS: [&str; 3] = ["import", "require", "#include"];
const PRIVATE_WORDS: [&str; 7] = ["secret", "credential", "passw", "token", "key", ".pem", "id_"];

const MAX_WALKED: usize = 5000;

/// Lists the folder and shows the files that `message` names, with those that they import. With no
/// sandbox, only `hidden` keeps the user's credentials out.
pub fn take(folder: &Path, message: &str, hidden: &[PathBuf]) -> Glance {
    let files = walk(folder, None).into_iter().filter(|path| !path.ends_with('/')).collect::<Vec<_>>();
    let mut listed = if files.len() <= MAX_LISTED { files.clone() } else { walk(folder, Some(1)) };
    if listed.len() > MAX_LISTED {
        listed.truncate(MAX_LISTED);
        listed.push("and more".into());
    }
    let listing = if listed.is_empty() { "none".into() } else { listed.join(", ") };

    let named = named_files(folder, message, &files);
    let mut shown = Shown { folder, message, hidden, sections: Vec::new(), room: MAX_SHOWN_BYTES };
    for path in &named {
        shown.add(path, true);
    }
    // In a very small folder, every file is likely to matter.
    let is_tiny = files.len() <= MAX_SHOWN_FILES;
    let lines = shown.sections.iter().flat_map(|section| section.lines());
    let imports: Vec<_> = lines.filter(|line| IMPORT_WORDS.iter().any(|word| mentions(line, word))).collect();
    let imports = imports.join("\n");
    for path in files.iter().filter(|path| !named.contains(path) && !looks_private(path)) {
        let stem = file_name(path).split('.').next().unwrap_or_default();
        if is_tiny || (!stem.is_empty() && mentions(&imports, stem)) {
            shown.add(path, false);
        }
    }
    let kind = if folder.join(".git").exists() { ", a git repository" } else { "" };
    shown.sections.insert(0, format!("Files in the folder{kind}: {listing}"));
    Glance { text: shown.sections.join("\n\n"), has_named_file: !named.is_empty() }
}

struct Shown<'a> {
    folder: &'a Path,
    message: &'a str,
    hidden: &'a [PathBuf],
    sections: Vec<String>,
    /// For more text, in bytes.
    room: usize,
}

impl Shown<'_> {
    /// Only a file that the user has named is worth showing in part.
    fn add(&mut self, path: &str, is_named: bool) {
        if self.sections.len() == MAX_SHOWN_FILES {
            return;
        }
        let Some(bytes) = self.read(path) else { return };
        let content = text::decode_file(&bytes);
        if content.trim().is_empty() || content.contains('\0') {
            return;
        }
        let columns = columns(path, &content).unwrap_or_default();
        if bytes.len() <= self.room && content.lines().count() <= MAX_WHOLE_LINES {
            self.room -= bytes.len();
            self.sections.push(format!("{path}{columns}:\n{}", fenced("", &content)));
        } else if is_named {
            let excerpt = excerpt(&content, self.message);
            self.sections.push(format!("{path}{columns} starts with:\n{}", fenced("", &excerpt)));
        }
    }

    fn read(&self, path: &str) -> Option<Vec<u8>> {
        let real = self.folder.join(path).canonicalize().ok()?;
        // A hidden folder may hold the workspace itself.
        let is_hidden = |hidden: &PathBuf| real.starts_with(hidden) && !self.folder.starts_with(hidden);
        if !real.starts_with(self.folder) || self.hidden.iter().any(is_hidden) {
            return None;
        }
        if !real.is_file() || is_env_file(real.file_name()?) {
            return None;
        }
        let mut bytes = Vec::new();
        File::open(real).ok()?.take(MAX_READ_BYTES).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }
}

/// The first lines, and then the lines that hold a word of the message which is rare in the file.
fn excerpt(content: &str, message: &str) -> String {
    let lines: Vec<_> = content.lines().map(|line| text::head(line, MAX_LINE_CHARS)).collect();
    let (start, rest) = lines.split_at(START_LINES.min(lines.len()));
    let words = message.split(|c| !is_in_word(c)).filter(|word| word.len() >= MIN_WORD_BYTES);
    let mut found = BTreeSet::new();
    for word in words.take(MAX_WORDS) {
        let holders: Vec<_> = (0..rest.len()).filter(|index| mentions(rest[*index], word)).take(3).collect();
        if holders.len() <= 2 {
            found.extend(holders);
        }
    }
    let mut excerpt = start.join("\n") + "\n...";
    for index in found.into_iter().take(MAX_FOUND_LINES) {
        excerpt += &format!("\n{}\n...", rest[index]);
    }
    excerpt
}

/// A table's columns with their numbers, since a small model miscounts them.
fn columns(path: &str, content: &str) -> Option<String> {
    if !path.to_lowercase().ends_with(".csv") {
        return None;
    }
    let header = text::head(content.lines().next()?, MAX_LINE_CHARS);
    let names: Vec<_> = header.split(',').zip(1..).map(|(name, number)| format!("${number} = {name}")).collect();
    (names.len() > 1).then(|| format!(" (columns: {})", names.join(", ")))
}

/// By their paths, even if git ignores them, or else by a name that is no ordinary word.
fn named_files(folder: &Path, message: &str, files: &[String]) -> Vec<String> {
    let words = message.split(|c: char| c.is_whitespace() || "\"'`,:;!?()@".contains(c));
    let is_inside = |word: &&str| Path::new(word).components().all(|part| matches!(part, Component::Normal(_)));
    let paths = words.map(|word| word.trim_start_matches("./").trim_end_matches('.')).filter(is_inside);
    let mut named: Vec<String> = Vec::new();
    for path in paths.filter(|path| folder.join(path).is_file()) {
        if !named.iter().any(|known| known == path) {
            named.push(path.to_owned());
        }
    }
    for path in files.iter().filter(|path| file_name(path).contains('.') && mentions(message, file_name(path))) {
        if !named.iter().any(|known| file_name(known) == file_name(path)) {
            named.push(path.clone());
        }
    }
    named
}

/// Such a file is shown only if the user names it.
fn looks_private(path: &str) -> bool {
    let path = path.to_lowercase();
    path.split('/').any(|name| name.starts_with('.')) || PRIVATE_WORDS.iter().any(|word| path.contains(word))
}

fn mentions(text: &str, name: &str) -> bool {
    text.match_indices(name)
        .any(|(at, _)| !text[..at].ends_with(is_in_word) && !text[at + name.len()..].starts_with(is_in_word))
}

fn is_in_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Sorted relative paths, less what git ignores. A folder's ends in a slash.
fn walk(folder: &Path, max_depth: Option<usize>) -> Vec<String> {
    let mut walker = WalkBuilder::new(folder);
    walker.hidden(false).require_git(false).max_depth(max_depth).filter_entry(|entry| entry.file_name() != ".git");
    let mut paths = Vec::new();
    for entry in walker.build().flatten().skip(1).take(MAX_WALKED) {
        let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
        let path = entry.path().strip_prefix(folder).unwrap_or(entry.path());
        paths.push(format!("{}{}", path.display(), if is_folder { "/" } else { "" }));
    }
    paths.sort_unstable();
    paths
}
