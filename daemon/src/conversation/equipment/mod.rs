//! Where a turn meets its files, skills, secrets and MCP servers.

mod staging;
mod transfer;

use std::mem;

use agentd_protocol::{
    entry::{Body, SandboxMode, Section},
    equipment::{Equipment, Wanted},
    method::Submit,
    rpc::RpcError,
};
use anyhow::{Result, bail};

pub use self::transfer::{discard_unused, produced};
use super::{Conversation, Job, Services, coach::Coach};
use crate::{
    config::Config,
    context::Context,
    equipment::{
        blocking, mcp,
        skills::{self, Skill},
    },
    provider::{Model, Tools},
    sandbox::Policy,
    tools::Workbench,
};

/// A turn that is about to take its first step, or to go on after a restart.
pub struct Outfitting<'a> {
    pub conversation: &'a Conversation,
    pub job: &'a Job,
    pub wanted: &'a Wanted,
    pub config: &'a Config,
    pub model: &'a Model,
    pub context: &'a mut Context,
    pub policy: &'a mut Policy,
    pub workbench: &'a mut Workbench,
}

/// Before the turn is logged and acknowledged.
pub async fn accept(services: &Services, request: &mut Submit) -> Result<Equipment> {
    let (stock, wanted) = (&services.stock, &mut request.equipment);
    wanted.secrets.iter().try_for_each(|name| stock.vault.get(name).map(drop))?;
    let output = wanted.output.as_deref().map(transfer::output_folder).transpose()?;
    let mut delivery = None;
    if !wanted.files.is_empty() {
        let (inbox, files) = (stock.inbox.clone(), mem::take(&mut wanted.files));
        delivery = Some(blocking(move || inbox.receive(files)).await?);
    }
    Ok(Equipment { delivery, skills: wanted.skills.clone(), secrets: wanted.secrets.clone(), output })
}

impl Outfitting<'_> {
    /// Before a running container is brought under the policy.
    pub async fn extend_policy(&mut self) -> Result<()> {
        let vault = &self.conversation.services.stock.vault;
        for name in &self.job.spec.equipment.secrets {
            self.policy.secrets.push(vault.get(name)?);
        }
        if self.policy.mode == SandboxMode::Off && !self.policy.secrets.is_empty() {
            bail!(RpcError::invalid("a secret is put in by the sandbox's proxy: pass --sandbox workspace"));
        }
        self.load_skills()
    }

    /// Once commands can run and approvals be asked for. Returns a coach if the model needs one.
    pub async fn equip(&mut self) -> Result<Option<Coach>> {
        self.offer_mcp_tools().await?;
        let is_lean = self.model.is_lean() && !self.context.tools.is_empty();
        let has_named_file = is_lean && self.show_workspace().await?;
        self.stage_files().await?;
        Ok(is_lean.then(|| Coach::new(self.model, self.window(), has_named_file)))
    }

    /// A small model does not look by itself. Returns whether the message names a file.
    async fn show_workspace(&mut self) -> Result<bool> {
        let Some(message) = &self.job.spec.text else { return Ok(false) };
        if self.policy.workspace.is_none() || self.context.has_begun_turn() {
            return Ok(false);
        }
        // Where no container starts, the model can still answer, and its first command reports why.
        let Ok(notices) = self.workbench.prepare(self.policy).await else { return Ok(false) };
        self.notify(notices)?;
        let glance = self.workbench.glance(self.policy, message).await?;
        if self.job.turn == 1 || glance.has_named_file {
            self.context.append(Body::Hint { text: glance.text })?;
        }
        Ok(glance.has_named_file)
    }

    /// An editor's server takes the place of a configured one of the same name.
    async fn offer_mcp_tools(&mut self) -> Result<()> {
        let mut servers = self.config.mcp.clone();
        servers.extend(self.wanted.mcp_servers.iter().map(|(name, server)| (name.clone(), server.clone().into())));
        if servers.is_empty() || self.context.tools.is_empty() {
            self.workbench.mcp_servers = mcp::Servers::default();
            return Ok(());
        }
        let Services { stock, paths, .. } = &*self.conversation.services;
        let env = self.job.unstored.get().map(|unstored| unstored.env.clone()).unwrap_or_default();
        let surroundings = mcp::Surroundings::new(env, paths, self.policy.writable(), self.policy.umask);
        let (tools, notices) = self.workbench.mcp_servers.offer(servers, surroundings, &stock.mcp_tools).await;
        self.context.tools = Tools::new([&self.context.tools[..], &tools].concat());
        self.notify(notices)
    }

    /// Finds the skills, mounts them and lists them in the context, with those that the user named first.
    fn load_skills(&mut self) -> Result<()> {
        let (Services { stock, paths, .. }, named) = (&*self.conversation.services, &self.job.spec.equipment.skills);
        if self.context.tools.is_empty() {
            if !named.is_empty() {
                bail!(RpcError::invalid("a skill is read with the shell, and this turn has no tools"));
            }
            return self.context.set_section(Section::Skills, String::new());
        }
        let mut found = skills::discover(self.policy.workspace.as_deref(), paths, &stock.library);
        let mut skills: Vec<Skill> =
            named.iter().map(|reference| found.resolve(reference, &stock.library)).collect::<Result<_>>()?;
        skills.iter().for_each(|skill| drop(found.skills.remove(&skill.manifest.name)));
        skills.extend(found.skills.into_values().filter(|skill| !skill.manifest.is_manual));
        skills.iter().for_each(|skill| skill.mount(self.policy));

        let (mut catalog, unlisted) = skills::catalog(&skills, self.policy, self.window());
        for skill in &skills[..named.len()] {
            catalog += &format!("\nThe user asks you to use {}.", skill.manifest.name);
        }
        if unlisted > 0 {
            found.problems.push(format!("{unlisted} skills do not fit in this model's list: name one with --skill"));
        }
        // Once for each catalog, rather than at every turn.
        if self.job.turn == 1 || catalog != self.context.section(Section::Skills) {
            self.notify(found.problems)?;
        }
        self.context.set_section(Section::Skills, catalog)
    }

    fn window(&self) -> u64 {
        self.conversation.services.windows.get(self.model)
    }

    fn notify(&mut self, notices: impl IntoIterator<Item = String>) -> Result<()> {
        notices.into_iter().try_for_each(|text| self.context.append(Body::Notice { text }).map(drop))
    }
}
