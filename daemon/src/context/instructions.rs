//! The instructions: our own prompt, a description of the container, and the AGENTS.md files.

use std::{
    fs,
    io::{self, ErrorKind},
    path::Path,
    sync::{Arc, LazyLock},
};

use agentd_protocol::entry::{Body, SandboxMode, Section, Shape};
use anyhow::Result;

use super::{Compactor, Context, PRIMER};
use crate::{
    provider::{Item, Message, without_tags},
    sandbox::{Hidden, Policy},
    text,
};

/// The first of these that a folder has, and that is not empty, is its file.
const FILE_NAMES: &[&str] = &["AGENTS.override.md", "AGENTS.md", "agents.md", "Agents.md", "AGENTS.MD", "CLAUDE.md"];

pub const PROMPT: &str = include_str!("prompt.md");

const WITHOUT_TOOLS: &str = "You are a helpful assistant. You cannot run commands or read files.";

const MAX_PROJECT_BYTES: usize = 32 << 10;

/// A filter that refuses shorter rules than these does not do so for their length.
const MIN_OUTLINED_CHARS: usize = 2000;

/// Logs each section that differs from the one in force, with any notice about it.
pub async fn update_instructions(
    context: &mut Context,
    compactor: &mut Compactor,
    policy: &Policy,
    shape: Shape,
) -> Result<()> {
    let (general, environment) = match context.tools.is_empty() {
        true => (WITHOUT_TOOLS, String::new()),
        false if context.has_primer => (PRIMER.instructions.as_str(), describe_briefly(policy).to_owned()),
        false if shape >= Shape::Plain => {
            (include_str!("plain.md"), format!("The workspace is {}.", policy.working_folder().display()))
        }
        false => (PROMPT, describe(policy)),
    };
    context.set_section(Section::General, general.trim_end().to_owned())?;
    context.set_section(Section::Environment, environment)?;

    let (mut warnings, mut notices) = (Vec::new(), Vec::new());
    let files = read_files(policy, &mut warnings);
    let whole = join(files.clone(), &mut notices);
    let others = context.render(|section| section != Section::Project);
    let mut outlined = compactor.fit_instructions(&context.tools, &others, &whole, || outline(&files)).await?;
    let mut cause = "AGENTS.md would take over half of this model's window";
    if outlined.is_none() && shape == Shape::Outline && whole.len() > MIN_OUTLINED_CHARS {
        outlined = Some(text::shorten(&outline(&files), MIN_OUTLINED_CHARS));
        cause = "the provider's filter refused the request with all of AGENTS.md";
    }
    if outlined.is_some() {
        notices = vec![format!("{cause}, so the model gets its outline and path")];
    }
    let (is_outline, text) = (outlined.is_some(), outlined.unwrap_or_else(|| whole.clone()));
    if context.section(Section::Project) != text {
        let body = Body::Instructions { section: Section::Project, text, outline: is_outline };
        context.log.append_with_output(context.turn, body, is_outline.then(|| whole.into()))?;
        context.catch_up()?;
        warnings.append(&mut notices);
    }
    context.reshape(shape)?;
    warnings.into_iter().try_for_each(|text| context.append(Body::Notice { text }).map(drop))
}

impl Context {
    pub fn section(&self, section: Section) -> &str {
        self.sections.get(&section).map_or("", |(_, text)| text)
    }

    /// Logs the text, unless it is in force already. No compaction changes it.
    pub fn set_section(&mut self, section: Section, text: String) -> Result<()> {
        if self.section(section) != text {
            self.append(Body::Instructions { section, text, outline: false })?;
        }
        Ok(())
    }

    /// Logs the shape, unless it is in force already.
    pub fn reshape(&mut self, shape: Shape) -> Result<()> {
        let logged = self.reshaped.as_ref().map_or(Shape::AsWritten, |(_, shape, _)| *shape);
        if logged != shape || self.shape() != shape {
            self.append(Body::Reshaped { shape, model: self.model.clone() })?;
        }
        Ok(())
    }

    /// What another model's filter needed does not count.
    pub fn shape(&self) -> Shape {
        self.reshaped
            .as_ref()
            .filter(|(.., model)| *model == self.model)
            .map_or(Shape::AsWritten, |(_, shape, _)| *shape)
    }

    /// The next shape that would make a difference to the request. Only a turn with our own tools
    /// has a prompt to shorten, and a way to read what an outline names.
    pub fn plainer_shape(&self) -> Option<Shape> {
        let (shape, has_tools) = (self.shape(), !self.section(Section::Environment).is_empty());
        let has_tags = || self.sections.values().any(|(_, text)| without_tags(text) != *text);
        if shape < Shape::Plain && (has_tools || (shape == Shape::AsWritten && has_tags())) {
            return Some(Shape::Plain);
        }
        let is_long = self.section(Section::Project).len() > MIN_OUTLINED_CHARS;
        (shape < Shape::Outline && has_tools && is_long).then_some(Shape::Outline)
    }

    /// These sections and the pins, as one block. A pin is the user's own words in any shape.
    pub(super) fn render(&self, includes: impl Fn(Section) -> bool) -> Arc<Item> {
        let texts = self.sections.iter().filter(|(section, (_, text))| includes(**section) && !text.is_empty());
        let mut instructions = self.shaped(&texts.map(|(_, (_, text))| text.as_str()).collect::<Vec<_>>().join("\n\n"));
        if !self.pins.is_empty() {
            instructions.push_str("\n\nRules that the user has pinned:");
            self.pins.iter().for_each(|pin| instructions.extend(["\n- ", &pin.text]));
        }
        Item::new(0, Message::Instructions(instructions))
    }

    pub(super) fn render_change(&self, section: Section, text: &str) -> String {
        let text = self.shaped(if text.is_empty() { "There are none now." } else { text });
        format!("The {section} instructions have changed. These replace the earlier ones:\n\n{text}")
    }

    fn shaped(&self, text: &str) -> String {
        let is_untagged = self.reshaped.as_ref().is_some_and(|(_, shape, _)| *shape >= Shape::Untagged);
        if is_untagged { without_tags(text) } else { text.to_owned() }
    }
}

fn describe(policy: &Policy) -> String {
    let (folder, data) = (policy.working_folder(), policy.data_folder());
    let asking = "A host on the network or a write to .git may need the user's approval: just try, and they are asked.";
    let limits = match policy.mode {
        SandboxMode::Workspace => {
            format!("They are sandboxed: only the workspace, /tmp and $HOME are writable. {asking}")
        }
        SandboxMode::ReadOnly => {
            "They are sandboxed: the workspace is read-only, and only /tmp and $HOME are writable.".into()
        }
        SandboxMode::Off => "They are not sandboxed, so take care outside the workspace.".into(),
    };
    let (system, folder, data) = (std::env::consts::OS, folder.display(), data.display());
    format!(
        "Commands run on {system} in the workspace {folder}. {limits} Files in {data} last as long as this conversation."
    )
}

/// A small model needs only relative paths.
fn describe_briefly(policy: &Policy) -> &'static str {
    match policy.mode {
        SandboxMode::ReadOnly => "Commands start in the user's folder, which is read-only.",
        SandboxMode::Workspace | SandboxMode::Off => "Commands start in the user's folder.",
    }
}

/// The user's own file, then one for each folder from the repository's root down to the workspace.
fn read_files(policy: &Policy, warnings: &mut Vec<String>) -> Vec<(String, String)> {
    let hidden = LazyLock::new(|| Hidden::new(&policy.paths));
    let ancestors: Vec<&Path> = policy.workspace.iter().flat_map(|workspace| workspace.ancestors()).collect();
    let root = ancestors.iter().position(|folder| folder.join(".git").exists()).unwrap_or(0);
    let own = policy.paths.config_dir.as_path();

    let mut files = Vec::new();
    for folder in [own].into_iter().chain(ancestors.into_iter().take(root + 1).rev()) {
        for (name, path) in FILE_NAMES.iter().map(|name| (name, folder.join(name))) {
            let read = || -> io::Result<_> {
                path.symlink_metadata()?;
                // Enough to tell that it is too long, in any encoding.
                if folder == own { fs::read(&path) } else { hidden.read_beneath(folder, name, 4 * MAX_PROJECT_BYTES) }
            };
            match read().map(|bytes| text::decode_file(&bytes).replace("\r\n", "\n")) {
                Ok(text) if text.trim().is_empty() => {}
                Ok(text) => {
                    files.push((path.display().to_string(), text.trim().to_owned()));
                    break;
                }
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => warnings.push(format!("{} was not read: {error}", path.display())),
            }
        }
    }
    files
}

/// The nearest files get their share first, so that a long one at the root cannot crowd them out.
fn join(mut files: Vec<(String, String)>, notices: &mut Vec<String>) -> String {
    let mut room = MAX_PROJECT_BYTES;
    for (path, text) in files.iter_mut().rev() {
        if text.len() > room {
            text.truncate(text.floor_char_boundary(room));
            notices.push(format!(
                "only the first {} bytes of {path} are sent: instruction files may total 32 KiB",
                text.len()
            ));
            text.push_str("\n[The file goes on. Read the rest before you rely on it.]");
        }
        room = room.saturating_sub(text.len());
    }
    let sections = files.iter().map(|(path, text)| format!("Instructions from {path}:\n\n{text}"));
    let precedence = (files.len() > 1).then(|| "Where these files disagree, the later one wins.".to_owned());
    sections.chain(precedence).collect::<Vec<_>>().join("\n\n")
}

fn outline(files: &[(String, String)]) -> String {
    let mut outline =
        "These instructions are too long to show. Before you act, read the files, or search them with recall."
            .to_owned();
    for (path, text) in files {
        outline.extend(["\n\n", path]);
        text.lines().filter(|line| line.starts_with('#')).for_each(|heading| outline.extend(["\n", heading]));
    }
    outline
}
