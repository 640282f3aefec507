//! agentd and its peers behind one interface, each in a scratch home and pointed at a mock.

use std::{
    env, fs,
    process::Command,
    time::{Duration, Instant},
};

use agentd_tests::*;
use serde_json::json;

use crate::time;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Send,
    Socket,
    CodexExec,
    CodexRemote,
    PiPrint,
    PiRpc,
}

pub struct Contender {
    pub kind: Kind,
    server: Option<Running>,
    socket: Option<Socket>,
    has_turned: bool,
    /// Codex's name for the conversation, which it needs over `--remote`.
    thread: String,
    pub world: World,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Send, Self::Socket, Self::CodexExec, Self::CodexRemote, Self::PiPrint, Self::PiRpc];

    pub fn name(self) -> &'static str {
        ["agentctl send", "agentd's socket", "codex exec", "codex exec --remote", "pi --print", "pi --mode rpc"]
            [self as usize]
    }

    pub fn is_ours(self) -> bool {
        matches!(self, Self::Send | Self::Socket)
    }

    /// `contrib/bench` names the peers' programs.
    pub fn is_installed(self) -> bool {
        self.is_ours() || env::var_os("AGENTD_TEST_PI").is_some()
    }

    /// Adds a call of this contender's own shell tool.
    pub fn and_run(self, reply: Reply, command: &str) -> Reply {
        match self {
            Self::Send | Self::Socket => reply.and_shell(command),
            Self::CodexExec | Self::CodexRemote => reply.and_call("exec_command", json!({"cmd": command})),
            Self::PiPrint | Self::PiRpc => reply.and_call("bash", json!({"command": command})),
        }
    }
}

impl Contender {
    pub fn start(kind: Kind, mock: &Mock, window: u64) -> Self {
        // Ours would otherwise compact at 200,000 tokens, however large the window.
        let world = crate::world(mock, &format!("context_window = {window}\n[compaction]\nthreshold = 0.6"));
        world.command("git").args(["init", "-q"]).run().ok();
        world.write("home/.codex/config.toml", codex_config(mock, window));
        let model = json!({"id": "mock", "contextWindow": window, "maxTokens": 8000});
        let provider = json!({"baseUrl": mock.url(), "api": "openai-completions", "apiKey": "mock", "models": [model]});
        world.write("home/.pi/agent/models.json", json!({"providers": {"mock": provider}}).to_string());
        world.write(
            "home/.pi/agent/settings.json",
            json!({"defaultProvider": "mock", "defaultModel": "mock"}).to_string(),
        );

        let mut contender =
            Self { kind, server: None, socket: None, has_turned: false, thread: "--last".into(), world };
        match kind {
            Kind::Send | Kind::Socket => {
                contender.world.ctl(&["daemon", "start"]).run().ok();
                contender.socket = (kind == Kind::Socket).then(|| contender.world.connect().greeted());
            }
            Kind::CodexRemote => {
                contender.server =
                    Some(contender.codex().args(["app-server", "--listen", &contender.codex_address()]).start());
                eventually("Codex listens", || contender.world.path("codex.sock").exists());
            }
            Kind::PiRpc => contender.server = Some(contender.pi().args(["--mode", "rpc"]).start_with_open_stdin()),
            Kind::CodexExec | Kind::PiPrint => {}
        }
        contender
    }

    /// One turn, from asking to the end of the answer. The two that hold a connection always go on.
    pub fn turn(&mut self, goes_on: bool) -> Duration {
        let (start, is_first) = (Instant::now(), !std::mem::replace(&mut self.has_turned, true));
        match (self.kind, &mut self.socket, &mut self.server) {
            (Kind::Socket, Some(socket), _) => {
                let key = fastrand::u64(..).to_string();
                let submit = json!({"key": key, "target": {"named": "c"}, "text": "hi", "follow": is_first, "cwd": self.world.path("work")});
                socket.call("turn/submit", submit);
                while socket.read().unwrap()["params"]["type"] != "turn_finished" {}
            }
            (Kind::PiRpc, _, Some(pi)) => {
                pi.write(b"{\"type\":\"prompt\",\"message\":\"hi\"}\n");
                pi.wait_for("\"agent_settled\"");
            }
            (Kind::CodexRemote, ..) if goes_on && is_first => {
                self.thread = self.command(false).arg("--json").run().events()[0]["thread_id"].as_str().unwrap().into();
            }
            _ => return time(&mut self.command(goes_on && !is_first)),
        }
        start.elapsed()
    }

    /// The process that sends one turn and streams its events.
    pub fn command(&self, goes_on: bool) -> Command {
        let mut command = match self.kind {
            Kind::Send | Kind::Socket => self.world.ctl(&["send", "--json"]),
            Kind::CodexExec | Kind::CodexRemote => self.codex(),
            Kind::PiPrint | Kind::PiRpc => self.pi(),
        };
        match self.kind {
            Kind::Send | Kind::Socket => command.args(goes_on.then_some("--continue")),
            Kind::CodexExec => command.arg("exec"),
            Kind::CodexRemote => command.args(["exec", "--remote", &self.codex_address()]),
            Kind::PiPrint | Kind::PiRpc => command.arg("--print").args(goes_on.then_some("--continue")),
        };
        let is_codex = matches!(self.kind, Kind::CodexExec | Kind::CodexRemote);
        command.args(["resume", &self.thread].iter().filter(|_| is_codex && goes_on)).arg("hi");
        command
    }

    /// The process that stays between turns.
    pub fn server_pid(&self) -> Option<u32> {
        self.server.as_ref().map(Running::id).or_else(|| self.world.daemon_pid().map(|pid| pid as u32))
    }

    /// All the CPU time that its server, and every child of ours that has ended, have used.
    pub fn cpu_time(&self, server: Option<u32>) -> Duration {
        let ticks = |process: &str, first_field: usize| -> u64 {
            let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
            stat.rsplit_once(") ")
                .unwrap()
                .1
                .split(' ')
                .skip(first_field - 3)
                .take(2)
                .map(|n| n.parse::<u64>().unwrap())
                .sum()
        };
        Duration::from_millis(10 * (ticks("self", 16) + server.map_or(0, |pid| ticks(&pid.to_string(), 14))))
    }

    fn codex(&self) -> Command {
        let mut command = self.world.command(env::var("AGENTD_TEST_CODEX").unwrap());
        command.env("MOCK_API_KEY", "mock");
        command
    }

    fn codex_address(&self) -> String {
        format!("unix://{}", self.world.path("codex.sock").display())
    }

    fn pi(&self) -> Command {
        let mut command = self.world.command(env::var("AGENTD_TEST_NODE").unwrap());
        command.arg(env::var("AGENTD_TEST_PI").unwrap());
        command.envs([("PI_OFFLINE", "1"), ("PI_TELEMETRY", "0"), ("PI_SKIP_VERSION_CHECK", "1")]);
        command
    }
}

/// Without update checks or telemetry.
fn codex_config(mock: &Mock, window: u64) -> String {
    format!(
        r#"model = "gpt-5.5"
model_provider = "mock"
model_context_window = {window}
approval_policy = "never"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features = {{ api_key_model_discovery = false, apps = false, daemon_auto_start = false, daemon_updates = false, plugins = false, remote_plugin = false }}
model_providers.mock = {{ name = "mock", base_url = "{}", env_key = "MOCK_API_KEY", wire_api = "responses" }}
"#,
        mock.url()
    )
}
