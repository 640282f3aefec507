//! The instructions: our own prompt, a description of the container, and the AGENTS.md files.

use std::{
    collections::BTreeMap,
    fs,
    io::{self, ErrorKind},
    path::Path,
    sync::{Arc, LazyLock},
};

use agentd_protocol::entry::{Body, SandboxMode, Section, Seq};
use agentd_protocol::method::Pin;
use anyhow::Result;

use super::{Compactor, Context};
use crate::{
    provider::{Item, Message},
    sandbox::{Hidden, Policy},
    text,
};

/// The first of these that a folder has, and that is not empty, is its file.
const FILE_NAMES: &[&str] = &["AGENTS.override.md", "AGENTS.md", "agents.md", "Agents.md", "AGENTS.MD", "CLAUDE.md"];

const WITHOUT_TOOLS: &str = "You are a helpful assistant. You cannot run commands or read files.";

const MAX_PROJECT_BYTES: usize = 32 << 10;

/// Logs each section that differs from the one in force, with any notice about it.
pub async fn update_instructions(context: &mut Context, compactor: &mut Compactor, policy: &Policy) -> Result<()> {
    let is_in_force =
        |context: &Context, section, text: &str| context.sections.get(&section).map_or("", |(_, text)| text) == text;
    let (general, environment) = match compactor.model().has_tools() {
        true => (include_str!("prompt.md").trim_end(), describe(policy)),
        false => (WITHOUT_TOOLS, String::new()),
    };
    for (section, text) in [(Section::General, general.to_owned()), (Section::Environment, environment)] {
        if !is_in_force(context, section, &text) {
            context.append(Body::Instructions { section, text, outline: false })?;
        }
    }

    let (mut warnings, mut notices) = (Vec::new(), Vec::new());
    let files = read_files(policy, &mut warnings);
    let whole = join(files.clone(), &mut notices);
    let mut others = context.sections.clone();
    others.remove(&Section::Project);
    let outline = compactor.fit_instructions(&render(&others, &context.pins), &whole, || outline(&files)).await?;
    if outline.is_some() {
        notices = vec![
            "AGENTS.md would take over half of this model's window, so the model gets its outline and path".into(),
        ];
    }
    let (is_outline, text) = (outline.is_some(), outline.unwrap_or_else(|| whole.clone()));
    if !is_in_force(context, Section::Project, &text) {
        let body = Body::Instructions { section: Section::Project, text, outline: is_outline };
        context.log.append_with_output(context.turn, body, is_outline.then(|| whole.into()))?;
        context.catch_up()?;
        warnings.append(&mut notices);
    }
    warnings.into_iter().try_for_each(|text| context.append(Body::Notice { text }).map(drop))
}

pub(super) fn render(sections: &BTreeMap<Section, (Seq, String)>, pins: &[Pin]) -> Arc<Item> {
    let texts = sections.values().map(|(_, text)| text.as_str()).filter(|text| !text.is_empty());
    let texts: Vec<_> = texts.collect();
    let mut instructions = texts.join("\n\n");
    if !pins.is_empty() {
        instructions.push_str("\n\nRules that the user has pinned:");
        pins.iter().for_each(|pin| instructions.extend(["\n- ", &pin.text]));
    }
    Item::new(0, Message::Instructions(instructions))
}

pub(super) fn render_change(section: Section, text: &str) -> String {
    let text = if text.is_empty() { "There are none now." } else { text };
    format!("The {section} instructions have changed. These replace the earlier ones:\n\n{text}")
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
