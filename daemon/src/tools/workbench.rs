//! A conversation's containers, the commands that go on running in them, and its MCP servers.

use std::sync::Arc;

use agentd_protocol::entry::SandboxMode;
use anyhow::Result;
use tokio::sync::OnceCell;

use super::running::Background;
use crate::{
    approval::Approvals,
    equipment::mcp,
    sandbox::{Container, Glance, Policy},
};

pub struct Workbench {
    pub(super) approvals: Arc<Approvals>,
    pub(super) background: Background,
    pub mcp_servers: mcp::Servers,
    container: Option<Container>,
    may_write_git: bool,
    /// For the commands that the user lets out of the sandbox.
    outside: OnceCell<Container>,
}

impl Workbench {
    pub fn new(approvals: Arc<Approvals>) -> Self {
        Self {
            approvals,
            background: Background::default(),
            mcp_servers: mcp::Servers::default(),
            container: None,
            may_write_git: false,
            outside: OnceCell::new(),
        }
    }

    /// Brings a container that is still running under a new turn's policy, or stops it. Returns a notice.
    pub async fn adopt(&mut self, policy: &Policy) -> Option<String> {
        let container = self.container.as_ref()?;
        if container.suits(policy).await {
            container.network.iter().for_each(|network| network.set_policy(policy));
            return None;
        }
        let processes = self.processes().await.join(", ");
        self.stop().await;
        (!processes.is_empty()).then(|| format!("another container is needed, so these were stopped: {processes}"))
    }

    /// Makes sure of a container that fits the policy, before a step's commands. Returns notices.
    pub async fn prepare(&mut self, policy: &Policy) -> Result<Vec<String>> {
        let mut notices = Vec::new();
        if std::mem::replace(&mut self.may_write_git, policy.may_write_git) != policy.may_write_git {
            notices.extend(self.adopt(policy).await);
        }
        if let Some(dead) = self.container.take_if(|container| !container.is_alive()) {
            dead.stop().await;
        }
        let container = match &mut self.container {
            Some(container) => container,
            empty => empty.insert(Container::start(policy, Some(&self.approvals)).await?),
        };
        let taken = container.bridge_ports().await;
        notices.extend(
            taken
                .iter()
                .map(|port| format!("port {port} cannot be bridged: it is below 1024, or in use in the container")),
        );
        Ok(notices)
    }

    /// Runs a script of our own in the prepared container, and returns its exit code.
    pub async fn run(&self, policy: &Policy, script: &str, mut on_line: impl FnMut(&str)) -> Result<i32> {
        let mut process = self.container().map_err(anyhow::Error::msg)?.spawn(policy, script, false).await?;
        let mut unread = Vec::new();
        let on_output = |bytes: &[u8]| {
            unread.extend_from_slice(bytes);
            let end = unread.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            String::from_utf8_lossy(unread.drain(..end).as_slice()).lines().for_each(&mut on_line);
        };
        Ok(process.wait(on_output).await?.code)
    }

    /// Needs the prepared container.
    pub async fn glance(&self, policy: &Policy, message: &str) -> Result<Glance> {
        self.container().map_err(anyhow::Error::msg)?.glance(policy, message).await
    }

    /// After a step's commands. Returns notices.
    pub fn inspect(&self) -> Vec<String> {
        let found = self.container.iter().flat_map(Container::guard_repository);
        found
            .map(|path| {
                format!(
                    "{} appeared while a command ran, and was renamed: it would make git run code on your machine",
                    path.display()
                )
            })
            .collect()
    }

    pub(super) fn container(&self) -> Result<&Container, String> {
        self.container.as_ref().ok_or_else(|| "there is no container".into())
    }

    pub(super) async fn outside(&self, policy: &Policy) -> Result<(&Container, Policy)> {
        let policy = Policy { mode: SandboxMode::Off, ..policy.clone() };
        Ok((self.outside.get_or_try_init(|| Container::start(&policy, None)).await?, policy))
    }

    pub fn is_running(&self) -> bool {
        self.container.is_some()
    }

    /// Stops the containers, unless something is still running in them, or has ended with its output unread.
    pub async fn stop_if_idle(&mut self) {
        if self.background.is_empty() && self.processes().await.is_empty() {
            self.stop().await;
        }
    }

    pub async fn stop(&mut self) {
        for container in [self.container.take(), self.outside.take()].into_iter().flatten() {
            container.stop().await;
        }
        self.background.clear();
    }

    async fn processes(&self) -> Vec<String> {
        let mut names = Vec::new();
        for container in self.container.iter().chain(self.outside.get()) {
            names.extend(container.processes().await);
        }
        names
    }
}
