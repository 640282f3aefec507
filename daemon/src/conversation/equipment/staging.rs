//! Telling the model of the user's files: a map of them all, and the small ones themselves.

use agentd_protocol::{
    entry::{Body, Section},
    method::Source,
    prompt::Image,
    text::{fenced, human_size},
};
use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::Outfitting;
use crate::{
    equipment::{
        blocking,
        files::{Content, Given, Kind},
    },
    tables, text,
};

/// A larger file is the model's to search. Piped text is part of the message, and goes in if it fits.
const MAX_INCLUDED_BYTES: u64 = 32 << 10;

const MAX_IMAGES: usize = 20;
const MAX_DESCRIPTION_CHARS: usize = 6000;

/// What goes into the context with the message.
#[derive(Default)]
struct Attachment {
    texts: Vec<String>,
    images: Vec<Image>,
    /// For more text, in bytes.
    room: u64,
}

impl Outfitting<'_> {
    /// Looks at the files that no turn has looked at, and sets the section on data.
    pub(super) async fn stage_files(&mut self) -> Result<()> {
        if let Some(delivery) = &self.job.spec.equipment.delivery {
            self.conversation.take(delivery).await?;
        }
        let shelf = self.conversation.shelf();
        let mut given = shelf.given()?;
        // At three bytes a token, a third of the window.
        let mut attachment = Attachment { room: self.window(), ..Attachment::default() };
        let mut described = Vec::new();
        for file in given.iter_mut().filter(|file| file.description.is_none()) {
            file.description = Some(self.describe(file, &mut attachment).await?);
            described.push(file.clone());
        }
        self.context.set_section(Section::Data, self.data_section(&given))?;

        let Attachment { texts, images, .. } = attachment;
        if !texts.is_empty() {
            self.context.append(Body::Attached { text: texts.join("\n\n"), images })?;
        }
        if !described.is_empty() {
            self.conversation.log.sync(self.conversation.log.last_seq()).await?;
            blocking(move || shelf.set_descriptions(&described)).await?;
        }
        Ok(())
    }

    async fn describe(&mut self, file: &Given, attachment: &mut Attachment) -> Result<String> {
        let (name, has_tools) = (&file.name, !self.context.tools.is_empty());
        let limit = if file.is_piped || !has_tools { attachment.room } else { attachment.room.min(MAX_INCLUDED_BYTES) };
        let (shelf, owned_name) = (self.conversation.shelf(), name.clone());
        let content = match blocking(move || Ok(Content::read(shelf.open(&owned_name)?, &owned_name, limit)?)).await {
            Ok(content) => content,
            Err(error) => return Ok(format!("cannot be read: {error}")),
        };

        let mut lines = vec![format!("{}, {}", content.kind.name(), human_size(content.bytes))];
        let path = shell_word(&self.policy.data_folder().join(name).to_string_lossy());
        let import = format!("import --progress {path}");
        match content.kind {
            Kind::Delimited | Kind::Workbook if has_tools => lines.extend(self.load(name, &import, true).await?),
            Kind::Database if has_tools => lines.extend(self.load(name, &format!("list --db {path}"), true).await?),
            Kind::Text if has_tools => {
                if content.may_be_table {
                    lines.extend(self.load(name, &import, false).await?);
                }
                if content.is_whole() && (lines.len() == 1 || content.bytes <= MAX_INCLUDED_BYTES) {
                    self.include(name, &content, attachment)?;
                }
            }
            Kind::Text | Kind::Delimited => self.include(name, &content, attachment)?,
            Kind::Image(media_type) => {
                let obstacle = match () {
                    () if !self.model.sees_images() => Some("it sees no images"),
                    () if !content.is_whole() => Some("an image may have 3.7 MB"),
                    () if attachment.images.len() == MAX_IMAGES => Some("a turn may have 20 images"),
                    () => None,
                };
                if let Some(obstacle) = obstacle {
                    self.notify([format!("the model is not shown {name}: {obstacle}")])?;
                } else {
                    attachment.images.push(Image::from_base64(media_type, &BASE64_STANDARD.encode(&content.start)));
                    attachment.texts.push(format!("The user's image {name} follows."));
                }
            }
            _ if !has_tools => self.notify([format!("the model cannot read {name}, since the turn has no tools")])?,
            _ => {}
        }
        Ok(text::shorten(&lines.join("\n  "), MAX_DESCRIPTION_CHARS))
    }

    fn include(&mut self, name: &str, content: &Content, attachment: &mut Attachment) -> Result<()> {
        let text = text::decode_file(&content.start);
        if text.trim_end_matches(char::REPLACEMENT_CHARACTER).contains(char::REPLACEMENT_CHARACTER) {
            self.notify([format!("{name} is not UTF-8, so the model gets some of its letters garbled")])?;
        }
        if !content.is_whole() {
            self.notify([format!(
                "the model gets only the first {} of {name}",
                human_size(content.start.len() as u64)
            )])?;
        }
        attachment.room -= content.start.len() as u64;
        let part = if content.is_whole() { "The" } else { "The start of the" };
        attachment.texts.push(format!("{part} user's file {name}:\n{}", fenced("", text.trim_end())));
        Ok(())
    }

    /// Runs the helper, shows its progress, and returns its report.
    async fn load(&mut self, name: &str, arguments: &str, is_expected: bool) -> Result<Vec<String>> {
        let notices = self.workbench.prepare(self.policy).await?;
        self.notify(notices)?;
        let source = Source::Progress { label: format!("loading {name}") };
        let progress = self.conversation.previews.open(&self.conversation.log, self.job.turn, source);
        let program = shell_word(&self.policy.helper_folder().join(tables::PROGRAM).to_string_lossy());
        let mut report = Vec::new();
        let on_line = |line: &str| match line.parse::<u8>() {
            Ok(percent) => progress.push(&format!("{percent}\n")),
            Err(_) => report.push(line.to_owned()),
        };
        let code = self.workbench.run(self.policy, &format!("exec {program} {arguments}"), on_line).await?;
        drop(progress);
        if code != 0 {
            let problem = report.pop().unwrap_or_else(|| format!("the import ended with code {code}"));
            report = is_expected.then(|| format!("{}not loaded: {problem}", tables::NOTE)).into_iter().collect();
        }
        let notes = report.iter().filter_map(|line| line.strip_prefix(tables::NOTE)).filter(|_| is_expected);
        self.notify(notes.map(|note| format!("{name}: {note}")))?;
        Ok(report)
    }

    fn data_section(&self, given: &[Given]) -> String {
        if self.context.tools.is_empty() {
            return String::new();
        }
        let (folder, mut lines) = (self.policy.data_folder(), Vec::new());
        let folder = folder.display();
        if !given.is_empty() {
            let line = |file: &Given| format!("\n- {}: {}", file.name, file.description.as_deref().unwrap_or_default());
            let map: String = given.iter().map(line).collect();
            let has_tables =
                ["\n  table ", ": CSV, ", ": spreadsheet, ", ": SQLite, "].iter().any(|sign| map.contains(sign));
            lines.push(format!("The user's files are in {folder}:{}", text::shorten(&map, self.window() as usize / 3)));
            lines.extend(has_tables.then(|| {
                format!(
                    "Query tables rather than reading their files: `tables query SQL` runs SQLite (add `--db FILE` for \
                     a SQLite file), and `tables export {folder}/NAME.xlsx SQL` writes xlsx or csv. See `tables --help`."
                )
            }));
        }
        if !given.is_empty() || self.job.spec.equipment.output.is_some() {
            lines.push(format!("The user is handed the files that you write in {folder}."));
        }
        lines.extend(self.policy.secrets.iter().map(|secret| {
            let (name, hosts) = (&secret.name, secret.hosts.join(", "));
            format!("${name} stands for a secret, and works only in a request header or as Basic auth to {hosts}.")
        }));
        lines.join("\n")
    }
}

fn shell_word(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
