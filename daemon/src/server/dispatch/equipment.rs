//! The methods for files, skills, secrets and MCP servers.

use std::path::PathBuf;

use agentd_protocol::{method::*, rpc::RpcError};
use anyhow::Result;
use futures_util::future::try_join_all;

use super::{Api, Call, route};
use crate::{
    config::{self, Draft},
    equipment::{
        blocking, mcp,
        skills::{self, Bundle, Found, Library, Skill},
    },
};

impl Api {
    pub(super) async fn handle_equipment(&self, call: &mut Call<'_>) {
        let stock = &self.services.stock;
        route! { call:
            ListFiles => request => self.registry.get(&request.conversation)?.list_files().await?,
            PutFiles => request => self.registry.get(&request.conversation)?.put_files(request.files).await.map(|()| Done {})?,
            GetFiles => request => {
                self.registry.get(&request.conversation)?.get_files(request.files, &request.output, request.umask).await?
            },
            SetSecret => SetSecret { name, hosts, value } => {
                let vault = stock.vault.clone();
                blocking(move || vault.set(&name, hosts, value)).await.map(|()| Done {})?
            },
            ListSecrets => _ => stock.vault.list()?,
            RemoveSecret => request => stock.vault.remove(&request.name).map(|()| Done {})?,
            AddSkill => request => self.with_library(move |library| {
                describe(library.add(&Bundle::from_path(&request.path)?, !request.keep_default)?, library)
            }).await?,
            ListSkills => request => self.with_skills(request.workspace, |Found { skills, problems }, library| {
                let skills = skills.into_values().map(|skill| describe(skill, library)).collect::<Result<_>>()?;
                Ok(SkillList { skills, problems })
            }).await?,
            ShowSkill => request => self.with_skills(request.workspace, move |found, library| {
                let skill = found.resolve(&request.skill, library)?;
                let bundle = Bundle::from_path(&skill.folder)?;
                Ok(SkillContent { text: bundle.text(), files: bundle.paths().cloned().collect(), info: describe(skill, library)? })
            }).await?,
            SetDefaultSkill => request => self.with_library(move |library| {
                let (name, version) = Library::parse_reference(&request.skill)?;
                let version = version.ok_or_else(|| RpcError::invalid(format!("name the version, as in {name}@2")))?;
                library.set_default(name, version).map(|()| Done {})
            }).await?,
            RemoveSkill => request => self.with_library(move |library| {
                let (name, version) = Library::parse_reference(&request.skill)?;
                library.remove(name, version).map(|()| Done {})
            }).await?,
            AddMcpServer => request => Box::pin(self.add_server(request)).await?,
            ListMcpServers => request => {
                let servers = self.services.config()?.mcp.clone().into_iter();
                try_join_all(servers.map(|(name, settings)| self.examine_server(name, settings, &request))).await?
            },
            RemoveMcpServer => request => self.remove_server(&request.name).map(|()| Done {})?,
        }
    }

    async fn add_server(&self, AddMcpServer { name, server, trust, env }: AddMcpServer) -> Result<McpServerInfo> {
        let settings = config::mcp::Server { trust, ..server.into() };
        let mut draft = Draft::new(&self.services.paths);
        settings.write(&name, &mut draft);
        draft.save()?;
        self.examine_server(name, settings, &ListMcpServers { refresh: true, env }).await
    }

    fn remove_server(&self, name: &str) -> Result<()> {
        let unknown = || RpcError::invalid(format!("there is no MCP server `{name}`: `agentctl mcp list` shows them"));
        self.services.stock.mcp_tools.forget(name, self.services.config()?.mcp.get(name).ok_or_else(unknown)?)?;
        let mut draft = Draft::new(&self.services.paths);
        draft.remove_server(name);
        draft.save()
    }

    async fn examine_server(
        &self,
        name: String,
        settings: config::mcp::Server,
        request: &ListMcpServers,
    ) -> Result<McpServerInfo> {
        let cache = self.services.stock.mcp_tools.clone();
        if request.refresh {
            cache.forget(&name, &settings)?;
        }
        // The client's folder may be a workspace.
        let writable = request
            .env
            .get("PWD")
            .map(PathBuf::from)
            .filter(|folder| self.services.paths.user_home.as_ref().is_none_or(|home| !home.starts_with(folder)));
        let surroundings =
            mcp::Surroundings::new(request.env.clone(), &self.services.paths, writable.into_iter().collect(), 0o077);
        let server = mcp::Server::new(name, settings, surroundings.into(), cache);
        let (tools, problem) =
            server.tools().await.map_or_else(|error| (Vec::new(), Some(format!("{error:#}"))), |tools| (tools, None));
        Ok(McpServerInfo { name: server.name, is_trusted: server.settings.trust, tools, problem })
    }

    async fn with_library<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Library) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let library = self.services.stock.library.clone();
        blocking(move || work(&library)).await
    }

    async fn with_skills<T: Send + 'static>(
        &self,
        workspace: Option<PathBuf>,
        work: impl FnOnce(Found, &Library) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (paths, workspace) = (self.services.paths.clone(), workspace.and_then(|path| path.canonicalize().ok()));
        self.with_library(move |library| work(skills::discover(workspace.as_deref(), &paths, library), library)).await
    }
}

fn describe(Skill { manifest, folder, source, version }: Skill, library: &Library) -> Result<SkillInfo> {
    let versions = version.map(|_| library.versions(&manifest.name)).transpose()?.unwrap_or_default();
    Ok(SkillInfo { name: manifest.name, description: manifest.description, source, folder, version, versions })
}
