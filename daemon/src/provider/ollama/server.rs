//! The Ollama that the daemon runs for the `local` provider: started on demand, and stopped when idle.

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use agentd_protocol::paths::Paths;
use reqwest::Client;
use tokio::{
    process::{Child, ChildStdin, Command},
    sync::{Mutex, oneshot},
    time::sleep,
};

use crate::{
    provider::{Failure, Kind},
    text,
};

/// Ollama looks for graphics cards before it answers.
const START_TIMEOUT: Duration = Duration::from_secs(90);

/// Becomes Ollama, beside a watcher that kills it and its runners once stdin closes. The kernel
/// closes that when the daemon dies, however it does.
const WATCHED: &str = r#"exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$0" serve 3<&-"#;

pub struct Server {
    home: PathBuf,
    log_file: PathBuf,
    running: Mutex<Weak<Process>>,
}

struct Process {
    port: u16,
    program: PathBuf,
    /// Closed once Ollama has exited. Dropping it has Ollama killed.
    life: oneshot::Sender<()>,
}

/// Keeps the server running, also for a while after it is dropped.
pub struct Lease {
    process: Arc<Process>,
    keep_alive: Duration,
}

impl Server {
    pub fn new(paths: &Paths) -> Self {
        Self {
            home: paths.state_dir.join("local"),
            log_file: paths.state_dir.join("logs/ollama.log"),
            running: Mutex::default(),
        }
    }

    pub fn log_file(&self) -> &Path {
        &self.log_file
    }

    pub async fn lease(
        &self,
        program: Option<PathBuf>,
        keep_alive: Duration,
        client: &Client,
    ) -> Result<Lease, Failure> {
        let program = program.filter(|program| program.is_file());
        let program = program.ok_or_else(|| {
            Failure::new(Kind::Login, "Ollama is no longer where the login found it: install it again")
        })?;
        let mut running = self.running.lock().await;
        let process = match running.upgrade().filter(|process| !process.life.is_closed() && process.program == program)
        {
            Some(process) => process,
            None => Arc::new(self.start(program, client).await?),
        };
        *running = Arc::downgrade(&process);
        Ok(Lease { process, keep_alive })
    }

    /// An import leaves the weights behind as they were uploaded, and one that fails its half-written files too.
    pub fn remove_leftovers(&self) {
        let files = |folder| ignore::WalkBuilder::new(self.home.join(folder)).standard_filters(false).build().flatten();
        let manifests = files("models/manifests").filter(|file| file.path().is_file());
        let Ok(used) = manifests.map(|file| fs::read_to_string(file.path())).collect::<io::Result<String>>() else {
            return;
        };
        for blob in files("models/blobs") {
            if !blob.file_name().to_string_lossy().strip_prefix("sha256-").is_some_and(|digest| used.contains(digest)) {
                let _ = fs::remove_file(blob.path());
            }
        }
    }

    async fn start(&self, program: PathBuf, client: &Client) -> Result<Process, Failure> {
        let failed = |problem: &str| Failure::new(Kind::Rejected, format!("{} {problem}", program.display()));
        let (child, port) = self.spawn(&program).map_err(|error| failed(&format!("cannot be started: {error}")))?;
        let (life, dropped) = oneshot::channel();
        tokio::spawn(supervise(child, dropped));

        let deadline = Instant::now() + START_TIMEOUT;
        let probe = || client.get(format!("http://127.0.0.1:{port}/api/version")).timeout(START_TIMEOUT).send();
        while !probe().await.is_ok_and(|response| response.status().is_success()) {
            if life.is_closed() || Instant::now() > deadline {
                let log = fs::read_to_string(&self.log_file).unwrap_or_default();
                let said = text::one_line(log.trim().lines().last().unwrap_or("it said nothing"), 300);
                return Err(failed(&format!(
                    "did not start ({said}): see {}, or install it again",
                    self.log_file.display()
                )));
            }
            sleep(Duration::from_millis(20)).await;
        }
        tracing::info!("started Ollama on port {port}");
        Ok(Process { port, program, life })
    }

    fn spawn(&self, program: &Path) -> io::Result<(Child, u16)> {
        let temporary = self.home.join("tmp");
        fs::create_dir_all(&temporary)?;
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        // The log of the run before may say why that one died.
        let _ = fs::rename(&self.log_file, self.log_file.with_extension("previous.log"));
        let log = File::create(&self.log_file)?;
        let mut command = Command::new("/bin/sh");
        command.args(["-c", WATCHED]).arg(program).env_clear().env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command.env("HOME", &self.home).env("OLLAMA_MODELS", self.home.join("models")).env("TMPDIR", temporary);
        command
            .env("OLLAMA_HOST", format!("127.0.0.1:{port}"))
            .env("OLLAMA_NO_CLOUD", "1")
            .env("OLLAMA_KEEP_ALIVE", "-1");
        command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log).process_group(0);
        Ok((command.spawn()?, port))
    }
}

async fn supervise(mut child: Child, dropped: oneshot::Receiver<()>) {
    let stdin: Option<ChildStdin> = child.stdin.take();
    tokio::select! {
        status = child.wait() => tracing::warn!("Ollama has exited: {}", status.map_or_else(|error| error.to_string(), |status| status.to_string())),
        _ = dropped => tracing::info!("stopping Ollama"),
    }
    drop(stdin);
    let _ = child.wait().await;
}

impl Lease {
    pub fn port(&self) -> u16 {
        self.process.port
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (process, keep_alive) = (self.process.clone(), self.keep_alive);
        tokio::spawn(async move {
            sleep(keep_alive).await;
            drop(process);
        });
    }
}
