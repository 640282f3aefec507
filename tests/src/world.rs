//! One user's machine in a scratch folder: a home, an `AGENTD_HOME` and a workspace.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Api, Mock, PATIENCE, Run, eventually, memory_mib};

/// The path of `agentd` or `agentctl`, freshly built: for release, if the caller was.
pub fn program(name: &str) -> PathBuf {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut build = Command::new(env!("CARGO"));
        build
            .args(["build", "--workspace", "--bins", "--message-format=json"])
            .args((!cfg!(debug_assertions)).then_some("--release"));
        // What cargo sets for a test would make it rebuild the dependencies that watch those variables.
        let is_for_the_test = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        env::vars().filter(|(name, _)| is_for_the_test(name)).for_each(|(name, _)| _ = build.env_remove(name));
        let built = build.current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
        assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
        let mut messages = serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().flatten();
        messages.find_map(|message| Some(Path::new(message["executable"].as_str()?).parent()?.to_owned())).unwrap()
    });
    FOLDER.join(name)
}

pub struct World {
    root: TempDir,
    pub agentd_home: PathBuf,
}

impl World {
    /// With no config.
    pub fn empty() -> Self {
        Self::empty_in(&env::temp_dir())
    }

    pub fn empty_in(parent: &Path) -> Self {
        let root = tempfile::Builder::new().prefix("agentd-test-").tempdir_in(parent.canonicalize().unwrap()).unwrap();
        for folder in ["home", "agentd", "work"] {
            fs::create_dir(root.path().join(folder)).unwrap();
        }
        Self { agentd_home: root.path().join("agentd"), root }
    }

    /// With the mock as the provider `mock`, and `mock/m` as the default model.
    pub fn new(mock: &Mock) -> Self {
        Self::with(mock, Api::Responses, "")
    }

    /// `more` continues the provider's table, and may start others.
    pub fn with(mock: &Mock, api: Api, more: &str) -> Self {
        let world = Self::empty();
        world.use_mock(mock, api, more);
        world
    }

    pub fn use_mock(&self, mock: &Mock, api: Api, more: &str) {
        self.configure(&format!("model = \"mock/m\"\n{}{more}\n", mock.provider_table("mock", api)));
    }

    pub fn configure(&self, config: &str) {
        fs::create_dir_all(&self.agentd_home).unwrap();
        fs::write(self.agentd_home.join("config.toml"), config).unwrap();
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.root.path().join(relative).components().collect()
    }

    pub fn state(&self, relative: &str) -> PathBuf {
        self.agentd_home.join("state").join(relative)
    }

    pub fn write(&self, relative: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path
    }

    #[track_caller]
    pub fn read(&self, relative: &str) -> String {
        fs::read_to_string(self.path(relative)).unwrap()
    }

    /// Any program, in the workspace and with only this world's variables.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("HOME", self.path("home"))
            .env("AGENTD_HOME", &self.agentd_home);
        command.current_dir(self.path("work"));
        command
    }

    pub fn ctl(&self, arguments: &[&str]) -> Command {
        let mut command = self.command(program("agentctl"));
        command.args(arguments);
        command
    }

    /// A bash script in which `agentctl` and `agentd` are on `PATH`.
    pub fn script(&self, script: &str) -> Command {
        let mut command = self.command("/bin/bash");
        command.args(["-c", script]).env("PATH", format!("{}:/usr/bin:/bin", program("").display()));
        command
    }

    /// Sends a turn that must succeed, and returns its stdout.
    #[track_caller]
    pub fn send(&self, conversation: &str, prompt: &str) -> String {
        self.ctl(&["send", "-c", conversation, prompt]).run().ok()
    }

    #[track_caller]
    pub fn log(&self, conversation: &str) -> Vec<Value> {
        let shown = self.ctl(&["show", conversation, "--json"]).run();
        assert_eq!(shown.code, 0, "{}", shown.stderr);
        shown.events()
    }

    #[track_caller]
    pub fn entries(&self, conversation: &str, kind: &str) -> Vec<Value> {
        self.log(conversation).into_iter().filter(|entry| entry["type"] == kind).collect()
    }

    #[track_caller]
    pub fn list(&self) -> Vec<Value> {
        serde_json::from_value(self.ctl(&["list", "--json"]).run().json()).unwrap()
    }

    pub fn daemon_pid(&self) -> Option<i32> {
        let status = self.ctl(&["daemon", "status", "--json"]).run();
        (status.code == 0).then(|| status.json()["pid"].as_i64().unwrap() as i32)
    }

    pub fn stop_daemon(&self) {
        self.ctl(&["daemon", "stop"]).run().ok();
    }

    /// `kill -9`, and the wait until it has taken effect.
    pub fn kill_daemon(&self) {
        let pid = self.daemon_pid().unwrap();
        kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
        eventually("the daemon is dead", || {
            fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count) <= 1
                && fs::read_link(format!("/proc/{pid}/exe")).is_err()
        });
    }

    pub fn daemon_memory_mib(&self, field: &str) -> f64 {
        memory_mib(self.daemon_pid().unwrap() as u32, field)
    }

    /// The files under the daemon's state folder that hold `text`.
    pub fn state_files_holding(&self, text: &str) -> String {
        self.command("grep").args(["-rlaF", "-D", "skip", "--", text]).arg(self.state("")).run().stdout
    }

    /// A raw connection to a running daemon, before any handshake.
    pub fn connect(&self) -> Socket {
        let stream = UnixStream::connect(self.state("run/agentd.sock")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Socket(BufReader::new(stream))
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.ctl(&["daemon", "stop"]).run();
    }
}

pub struct Socket(BufReader<UnixStream>);

impl Socket {
    pub fn greeted(mut self) -> Self {
        assert!(self.call("hello", json!({"protocol": 1}))["result"].is_object());
        self
    }

    pub fn write(&mut self, bytes: &[u8]) {
        // The daemon may close the connection first.
        let _ = self.0.get_mut().write_all(bytes);
    }

    /// The next message, or `None` once the daemon has closed the connection.
    pub fn read(&mut self) -> Option<Value> {
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionReset => None,
            read => (read.unwrap() > 0).then(|| serde_json::from_str(&line).unwrap()),
        }
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.write(format!("{}\n", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).as_bytes());
        self.read().unwrap()
    }
}
