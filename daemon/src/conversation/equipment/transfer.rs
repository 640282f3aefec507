//! A conversation's files, on their way in and out.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use agentd_protocol::{
    entry::Body,
    equipment::{Delivery, InputFile, Produced},
    method::{FileList, Receipt},
    rpc::RpcError,
};
use anyhow::{Result, bail};

use crate::{
    conversation::{Conversation, Job, Services},
    equipment::{
        blocking,
        files::{Destination, Shelf},
    },
};

/// In a turn's ending. All are copied.
const MAX_LISTED_FILES: usize = 100;

/// Before the turn's ending is logged, however it ended.
pub async fn produced(conversation: &Conversation, job: &Job) -> Result<Vec<Produced>> {
    let (equipment, log) = (&job.spec.equipment, &conversation.log);
    // A turn that failed at once leaves its files for the next.
    if let Some(delivery) = &equipment.delivery {
        conversation.take(delivery).await?;
    }
    let shelf = conversation.shelf();
    if shelf.is_empty() {
        return Ok(Vec::new());
    }
    let (turn, umask, output) = (job.turn, job.spec.umask, equipment.output.clone());
    let mut files = blocking(move || match (shelf.produced(turn)?, output) {
        (files, Some(folder)) if !files.is_empty() => shelf.copy_out(files, &folder, umask),
        (files, _) => {
            Ok(files.into_iter().map(|file| Produced { path: shelf.folder.join(file.path), ..file }).collect())
        }
    })
    .await?;
    let notice = if log.is_ephemeral() && equipment.output.is_none() && !files.is_empty() {
        files.clear();
        "the files that this turn made go with it: -o DIR keeps them".to_owned()
    } else if files.len() > MAX_LISTED_FILES {
        let more = files.split_off(MAX_LISTED_FILES).len();
        format!("{more} more files were made: `agentctl files list {}` shows them", log.name())
    } else {
        return Ok(files);
    };
    log.append(job.turn, Body::Notice { text: notice }).map(|_| files)
}

/// Deletes the files of a submit that was refused, or that repeated an earlier one.
pub fn discard_unused(services: &Services, delivery: Option<Delivery>, logged: Option<&(Arc<Conversation>, Receipt)>) {
    let Some(delivery) = delivery else { return };
    match logged.map(|(conversation, receipt)| conversation.log.entry(receipt.seq).map(|entry| entry.body)) {
        Some(Ok(Body::TurnStarted(spec) | Body::TurnQueued(spec)))
            if spec.equipment.delivery.as_ref() == Some(&delivery) => {}
        Some(Err(_)) => {}
        _ => services.stock.inbox.discard(&delivery),
    }
}

pub fn output_folder(path: &Path) -> Result<PathBuf, RpcError> {
    Destination::resolve(path)
        .map_err(|error| RpcError::invalid(format!("cannot copy files to {}: {error}", path.display())))
}

impl Conversation {
    pub async fn list_files(&self) -> Result<FileList> {
        let shelf = self.shelf();
        blocking(move || Ok(FileList { files: shelf.list(), folder: shelf.folder })).await
    }

    /// The next turn tells the model of them.
    pub async fn put_files(&self, inputs: Vec<InputFile>) -> Result<()> {
        let inbox = self.services.stock.inbox.clone();
        self.take(&blocking(move || inbox.receive(inputs)).await?).await
    }

    /// The files at or below these paths, or all of them.
    pub async fn get_files(&self, paths: Vec<PathBuf>, folder: &Path, umask: u32) -> Result<Vec<Produced>> {
        let (shelf, folder, name) = (self.shelf(), output_folder(folder)?, self.log.name().to_owned());
        blocking(move || {
            let mut files = shelf.list();
            if let Some(missing) = paths.iter().find(|path| !files.iter().any(|file| file.path.starts_with(path))) {
                let missing = missing.display();
                bail!(RpcError::invalid(format!(
                    "there is no file {missing}: `agentctl files list {name}` shows them"
                )));
            }
            files.retain(|file| paths.is_empty() || paths.iter().any(|path| file.path.starts_with(path)));
            shelf.copy_out(files, &folder, umask)
        })
        .await
    }

    pub async fn copy_files_to(&self, fork: &Self) -> Result<()> {
        let (ours, theirs) = (self.shelf(), fork.shelf());
        blocking(move || ours.copy_to(&theirs)).await
    }

    pub(super) fn shelf(&self) -> Shelf {
        Shelf::new(&self.folders())
    }

    pub(super) async fn take(&self, delivery: &Delivery) -> Result<()> {
        let (shelf, inbox, delivery) = (self.shelf(), self.services.stock.inbox.clone(), delivery.clone());
        blocking(move || shelf.take(&inbox, &delivery)).await
    }
}
