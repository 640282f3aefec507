//! What a turn's commands may do: the config, widened by that turn's flags.

use agentd_protocol::{
    entry::{GitAccess, Permits, TurnSpec},
    method::Env,
    rpc::RpcError,
};

use super::Conversation;
use crate::{
    config::{Config, sandbox::HostRule},
    sandbox::{Limits, Policy, Rules, Upstream},
};

pub fn of_turn(
    conversation: &Conversation,
    spec: &TurnSpec,
    config: &Config,
    client: &Env,
) -> Result<Policy, RpcError> {
    let settings = config.sandbox(spec.workspace.as_deref());
    let mut env = spec.env.clone();
    env.extend(settings.env.into_iter().filter_map(|name| client.get(&name).map(|value| (name, value.clone()))));
    Ok(Policy {
        mode: spec.sandbox,
        workspace: spec.workspace.clone(),
        read: settings.read,
        write: settings.write,
        may_write_git: spec.permits.git.or(settings.git) == Some(GitAccess::Write),
        has_user_tools: true,
        hosts: Rules { allow: settings.allow_hosts, deny: settings.deny_hosts },
        turn_hosts: turn_hosts(&spec.permits)?,
        secrets: Vec::new(),
        skills: Default::default(),
        upstream: Upstream::from_env(client),
        env,
        umask: spec.umask,
        limits: Limits {
            processes: settings.max_processes.map(Into::into),
            memory_mib: settings.max_memory_mib.map(Into::into),
        },
        bubblewrap: settings.bubblewrap,
        folders: conversation.folders(),
        paths: conversation.services.paths.clone(),
    })
}

pub fn turn_hosts(permits: &Permits) -> Result<Vec<HostRule>, RpcError> {
    permits.allow_hosts.iter().map(|rule| rule.clone().try_into().map_err(RpcError::invalid)).collect()
}
