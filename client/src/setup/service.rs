//! The daemon as a systemd user service, which starts at the first connection and again after a crash.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use agentd_protocol::{method::Finding, paths::Paths, rpc::RpcError};
use anyhow::{Context, Result, bail};

use crate::launch;

/// `sun_path`, less its terminator.
const MAX_SOCKET_PATH: usize = 107;

pub struct Service<'a> {
    paths: &'a Paths,
    /// Each `AGENTD_HOME` has its own.
    name: String,
    folder: PathBuf,
}

impl<'a> Service<'a> {
    pub fn of(paths: &'a Paths) -> Result<Self> {
        let usual = Paths::per_user().context("no home folder: set HOME")?;
        let instance = paths.config_dir.to_string_lossy().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
        let name = if paths.state_dir == usual.state_dir { "agentd".into() } else { format!("agentd{instance}") };
        Ok(Self { paths, name, folder: usual.config_dir.with_file_name("systemd/user") })
    }

    pub fn is_installed(&self) -> bool {
        self.file("socket").exists()
    }

    /// Writes the units and enables them, while whatever daemon runs goes on running.
    pub fn install(&self, gateway_port: Option<u16>) -> Result<()> {
        let units = [("socket", self.socket_unit(gateway_port)?), ("service", self.service_unit()?)];
        systemctl(&["daemon-reload"])
            .context("systemd runs no services for this user; agentd starts by itself without it")?;
        fs::create_dir_all(&self.folder)?;
        for (kind, unit) in units {
            fs::write(self.file(kind), unit).with_context(|| format!("cannot write {}", self.file(kind).display()))?;
        }
        systemctl(&["daemon-reload"])?;
        systemctl(&["enable", &self.unit("socket")])
    }

    /// No daemon may be running, since systemd takes over its socket and port.
    pub fn listen(&self) -> Result<()> {
        systemctl(&["restart", &self.unit("socket")])
    }

    pub fn uninstall(&self) -> Result<()> {
        systemctl(&["disable", &self.unit("socket")])?;
        systemctl(&["stop", &self.unit("socket")])?;
        ["socket", "service"].iter().try_for_each(|kind| fs::remove_file(self.file(kind)))?;
        systemctl(&["daemon-reload"])
    }

    /// Without lingering, systemd stops a user's services at their last logout.
    pub fn check_lingering(&self) -> Finding {
        let user = rustix::process::getuid().as_raw().to_string();
        let asked = Command::new("loginctl").args(["show-user", &user, "--property=Linger", "--value"]).output();
        let ok = asked.is_ok_and(|output| output.stdout.trim_ascii() == b"yes");
        let detail = match ok {
            true => format!("{} outlasts a logout", self.unit("service")),
            false => "your last logout would end running turns: run `loginctl enable-linger`".into(),
        };
        Finding { check: "service".into(), ok, detail }
    }

    fn socket_unit(&self, gateway_port: Option<u16>) -> Result<String> {
        let socket = self.paths.socket();
        if socket.as_os_str().len() > MAX_SOCKET_PATH {
            bail!(RpcError::invalid(format!(
                "{} is too long for systemd: set AGENTD_HOME to a shorter path",
                socket.display()
            )));
        }
        let gateway = gateway_port.map(|port| format!("ListenStream=127.0.0.1:{port}\n")).unwrap_or_default();
        Ok(format!(
            "[Unit]\nDescription=Sockets of agentd\n\n\
             [Socket]\nListenStream={}\n{gateway}SocketMode=0600\nDirectoryMode=0700\n\n\
             [Install]\nWantedBy=sockets.target\n",
            literal(&socket)?
        ))
    }

    fn service_unit(&self) -> Result<String> {
        let quoted = |text: &Path| anyhow::Ok(literal(text)?.replace('\\', "\\\\").replace('"', "\\\""));
        let mut variables = String::new();
        // The user's manager may have a value of its own, which an empty one overrides.
        for (name, value) in launch::daemon_variables(self.paths) {
            variables += &format!("Environment=\"{name}={}\"\n", quoted(value.as_ref())?);
        }
        // Only the daemon gets the signal, so that it can end its turns before their commands die.
        Ok(format!(
            "[Unit]\nDescription=agentd, the agent runtime\nRequires={}\n\n\
             [Service]\nExecStart=\"{}\"\nWorkingDirectory=/\n{variables}Restart=on-failure\nKillMode=mixed\n",
            self.unit("socket"),
            quoted(&launch::find_daemon()?)?,
        ))
    }

    fn unit(&self, kind: &str) -> String {
        format!("{}.{kind}", self.name)
    }

    fn file(&self, kind: &str) -> PathBuf {
        self.folder.join(self.unit(kind))
    }
}

/// A path in which systemd finds no specifier and no further line.
fn literal(path: &Path) -> Result<String> {
    let text = path.to_str().filter(|text| !text.contains(char::is_control));
    Ok(text.with_context(|| format!("a unit cannot name {path:?}: move it to a plainer path"))?.replace('%', "%%"))
}

fn systemctl(arguments: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").arg("--user").args(arguments).output().context("cannot run systemctl")?;
    if !output.status.success() {
        bail!("`systemctl --user {}` failed: {}", arguments.join(" "), String::from_utf8_lossy(&output.stderr).trim());
    }
    Ok(())
}
