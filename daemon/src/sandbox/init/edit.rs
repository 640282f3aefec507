//! File edits, made inside the container so that they can reach only what a command could.

use std::{
    fs::{self, File, Permissions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use rustix::fs::Access;
use tempfile::NamedTempFile;

use super::lenient;
use crate::{
    sandbox::wire::{Edit, Edited},
    text,
};

const MAX_FILE_BYTES: u64 = 16 << 20;
const MAX_DIFF_CHARS: usize = 64 << 10;
const MAX_SHOWN_LINES: usize = 30;

struct Draft {
    name: String,
    /// With links resolved, so that an edit changes their target and leaves them links.
    path: PathBuf,
    before: Option<String>,
    after: String,
}

/// Makes all of the edits or, if one cannot be made, none.
pub fn apply(edits: &[Edit], folder: &Path) -> Result<Vec<Edited>, String> {
    let mut drafts: Vec<Draft> = Vec::new();
    for edit in edits {
        let (name, path) = (edit.path.display().to_string(), folder.join(&edit.path));
        let path = path.canonicalize().unwrap_or_else(|_| path.components().collect());
        let position = match drafts.iter().position(|draft| draft.path == path) {
            Some(position) => position,
            None => {
                let before = read(&path).map_err(|error| format!("{name}: {error}"))?;
                drafts.push(Draft { name: name.clone(), path, after: before.clone().unwrap_or_default(), before });
                drafts.len() - 1
            }
        };
        drafts[position].change(edit).map_err(|problem| format!("{name}: {problem}"))?;
    }

    let failed = |draft: &Draft, error: io::Error| format!("{}: {error}", draft.name);
    let staged = drafts
        .iter()
        .map(|draft| draft.stage().map_err(|error| failed(draft, error)))
        .collect::<Result<Vec<_>, _>>()?;
    for (draft, file) in drafts.iter().zip(staged) {
        let put = draft.path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| Ok(file.persist(&draft.path)?));
        put.map_err(|error| failed(draft, error) + ", and the files before it have been changed")?;
    }
    Ok(drafts.iter().map(Draft::describe).collect())
}

fn read(path: &Path) -> io::Result<Option<String>> {
    let metadata = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        metadata => metadata?,
    };
    if !metadata.is_file() || metadata.len() > MAX_FILE_BYTES {
        return Err(io::Error::other("it is hidden, not a regular file, or larger than 16 MiB"));
    }
    // Replacing it would get round its mode, and fail late on a file that is mounted read-only.
    rustix::fs::access(path, Access::WRITE_OK)?;
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes)?;
    String::from_utf8(bytes).map(Some).map_err(|_| io::Error::other("it is not UTF-8, so change it with the shell"))
}

impl Draft {
    fn change(&mut self, edit: &Edit) -> Result<(), String> {
        let edit = &if edit.is_lean { lenient::restate(edit, &self.after)? } else { edit.clone() };
        let with_crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
        let is_mostly_crlf = self.after.matches("\r\n").count() * 2 > self.after.matches('\n').count();
        let Some(old) = edit.old.as_deref().filter(|old| !old.is_empty()) else {
            self.after = if is_mostly_crlf { with_crlf(&edit.new) } else { edit.new.clone() };
            return Ok(());
        };
        if self.before.is_none() && self.after.is_empty() {
            return Err("there is no such file; leave out `old` to create it".into());
        }
        // Models write `\n` whatever the file has.
        let mut spellings = [(old.to_owned(), edit.new.clone()), (with_crlf(old), with_crlf(&edit.new))];
        spellings.rotate_left(usize::from(is_mostly_crlf));
        let Some((old, new)) = spellings.iter().find(|(old, _)| self.after.contains(old)) else {
            return Err(format!("`old` is not in the file. The nearest lines are:\n{}", nearest(&self.after, old)));
        };
        let count = self.after.matches(old).count();
        if count > 1 && edit.all != Some(true) {
            return Err(format!("`old` is in the file {count} times; add lines around it, or set `all`"));
        }
        self.after = self.after.replace(old, new);
        Ok(())
    }

    /// Writes the new content beside the file, or in the nearest folder above it that exists.
    fn stage(&self) -> io::Result<NamedTempFile> {
        let folder = self.path.ancestors().skip(1).find(|folder| folder.exists()).ok_or(ErrorKind::NotFound)?;
        let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        file.write_all(self.after.as_bytes())?;
        if let Ok(old) = self.path.metadata() {
            file.as_file().set_permissions(Permissions::from_mode(old.mode()))?;
        }
        Ok(file)
    }

    fn describe(&self) -> Edited {
        let old_name = if self.before.is_some() { format!("a/{}", self.name) } else { "/dev/null".into() };
        let diff = text::unified_diff(
            self.before.as_deref().unwrap_or_default(),
            &self.after,
            &old_name,
            &format!("b/{}", self.name),
        );
        let count = |sign| diff.lines().skip(2).filter(|line| line.starts_with(sign)).count();
        let verb = if self.before.is_some() { "edited" } else { "created" };
        Edited {
            summary: format!("{verb} {} (+{} -{})", self.name, count('+'), count('-')),
            diff: text::shorten(&diff, MAX_DIFF_CHARS),
        }
    }
}

/// The lines around the one that is most like the longest line of `old`, with their numbers.
fn nearest(content: &str, old: &str) -> String {
    let comparable = |line| text::head(str::trim(line), 200);
    let (offset, longest) =
        old.lines().map(comparable).enumerate().max_by_key(|(_, line)| line.len()).unwrap_or_default();
    let lines: Vec<_> = content.lines().map(comparable).collect();
    let closest = similar::get_close_matches(longest, &lines, 1, 0.4).pop();
    let Some(found) = lines.iter().position(|line| Some(*line) == closest) else { return "(none is close)".into() };
    let shown = content
        .lines()
        .enumerate()
        .skip(found.saturating_sub(offset + 1))
        .take((old.lines().count() + 2).min(MAX_SHOWN_LINES));
    shown.map(|(index, line)| format!("{}: {}\n", index + 1, text::head(line, 200))).collect()
}
