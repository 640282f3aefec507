use std::process::{Command, ExitCode};

use agentd_protocol::{
    method::{DaemonStatus, Doctor, Finding, Stop},
    paths::Paths,
    rpc::RpcError,
};
use anyhow::Result;
use clap::Args;

use super::{apparmor, daemon, service::Service};
use crate::{
    connection::{self, Connection},
    launch, terminal,
};

#[derive(Args)]
pub struct Arguments {
    /// Try only the sandbox
    #[arg(long)]
    sandbox: bool,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    /// Stop the daemon, and replace a damaged store with what can be read of it. Its old files are kept
    #[arg(long, exclusive = true)]
    repair: bool,
    /// Print the AppArmor profile that lets the sandbox start on Ubuntu
    #[arg(long, exclusive = true)]
    apparmor_profile: bool,
}

pub fn run(paths: &Paths, arguments: &Arguments) -> Result<ExitCode> {
    if arguments.apparmor_profile {
        terminal::print(apparmor::PROFILE)?;
        return Ok(ExitCode::SUCCESS);
    }
    if arguments.repair {
        daemon::stop(paths, &Stop { restart: false })?;
        let repaired = Command::new(launch::find_daemon()?).arg("repair").status()?;
        return Ok(if repaired.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let mut findings = examine(paths, arguments.sandbox);
    if let Some(sandbox) = findings.iter_mut().find(|finding| finding.check == "sandbox" && !finding.ok)
        && sandbox.detail.contains("namespaces")
        && apparmor::restricts_namespaces()
    {
        if !arguments.json && apparmor::offer()? {
            findings = examine(paths, arguments.sandbox);
        } else {
            sandbox.detail = format!("{}. To fix it: {}", apparmor::CAUSE, apparmor::command_line());
        }
    }

    if arguments.json {
        terminal::print_json(&findings)?;
    } else {
        let row = |finding: &Finding| {
            [finding.check.clone(), if finding.ok { "ok" } else { "FAILED" }.into(), finding.detail.clone()]
        };
        terminal::print_table(["CHECK", "RESULT", "DETAIL"], findings.iter().map(row))?;
    }
    Ok(if findings.iter().all(|finding| finding.ok) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(paths: &Paths, only_sandbox: bool) -> Vec<Finding> {
    let ask = || -> Result<_> {
        let mut connection = Connection::open(paths)?;
        let daemon = connection.call(&DaemonStatus {})?;
        let socket = Finding {
            check: "socket".into(),
            ok: !daemon.outdated,
            detail: match daemon.outdated {
                true => "agentd has been replaced on disk: run `agentctl daemon restart`".into(),
                false => {
                    format!("agentd {} with pid {} answers at {}", daemon.version, daemon.pid, daemon.socket.display())
                }
            },
        };
        let others = connection.call(&Doctor { only_sandbox, env: connection::environment() })?;
        let service = Service::of(paths).ok().filter(|service| !only_sandbox && service.is_installed());
        let service = service.map(|service| service.check_lingering());
        Ok((!only_sandbox).then_some(socket).into_iter().chain(service).chain(others).collect())
    };
    ask().unwrap_or_else(|error| {
        let is_config = error.downcast_ref::<RpcError>().is_some_and(|error| error.code == RpcError::INVALID);
        vec![Finding {
            check: if is_config { "config" } else { "socket" }.into(),
            ok: false,
            detail: format!("{error:#}"),
        }]
    })
}
