//! Where one instance keeps its files.

use std::{
    env,
    fs::File,
    io::{self, Read},
    os::fd::AsRawFd,
    path::{self, Path, PathBuf},
};

use directories::{BaseDirs, ProjectDirs};

/// The variables that decide the paths, which a client hands to the daemon that it starts.
pub const VARIABLES: [&str; 4] = ["AGENTD_HOME", "HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME"];

/// `sun_path` holds 104 bytes on macOS and 108 on Linux, with its terminator.
const MAX_SOCKET_PATH: usize = 103;

#[derive(Clone, Debug)]
pub struct Paths {
    pub config_dir: PathBuf,
    /// Holds the socket too: `XDG_RUNTIME_DIR` differs between cron, SSH and the desktop.
    pub state_dir: PathBuf,
    pub user_home: Option<PathBuf>,
}

impl Paths {
    pub fn from_env() -> io::Result<Self> {
        match env::var_os("AGENTD_HOME").filter(|home| !home.is_empty()) {
            Some(home) => {
                let config_dir = path::absolute(home)?;
                Ok(Self { state_dir: config_dir.join("state"), config_dir, user_home: user_home() })
            }
            None => Self::per_user().ok_or_else(|| io::Error::other("no home folder: set HOME or AGENTD_HOME")),
        }
    }

    /// The folders in use where `AGENTD_HOME` is not set.
    pub fn per_user() -> Option<Self> {
        let folders = ProjectDirs::from("", "", "agentd")?;
        Some(Self {
            config_dir: folders.config_dir().to_owned(),
            state_dir: folders.state_dir().map_or_else(|| folders.data_local_dir().join("state"), Path::to_owned),
            user_home: user_home(),
        })
    }

    pub fn config_file(&self) -> PathBuf {
        self.config_dir.join("config.toml")
    }

    /// Locked for as long as a daemon runs. It holds that daemon's pid and host name.
    pub fn lock_file(&self) -> PathBuf {
        self.state_dir.join("agentd.lock")
    }

    pub fn log_file(&self) -> PathBuf {
        self.state_dir.join("logs/agentd.log")
    }

    pub fn previous_log_file(&self) -> PathBuf {
        self.state_dir.join("logs/agentd.previous.log")
    }

    pub fn socket_dir(&self) -> PathBuf {
        self.state_dir.join("run")
    }

    pub fn socket(&self) -> PathBuf {
        self.socket_dir().join("agentd.sock")
    }

    /// Calls `bind` or `connect` with a name for the socket that fits in a socket address.
    pub fn with_socket_address<T>(&self, open: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let socket = self.socket();
        if socket.as_os_str().len() <= MAX_SOCKET_PATH {
            open(&socket)
        } else if cfg!(target_os = "linux") {
            let folder = File::open(self.socket_dir())?;
            open(format!("/proc/self/fd/{}/agentd.sock", folder.as_raw_fd()).as_ref())
        } else {
            Err(io::Error::other(format!(
                "a socket's path holds at most {MAX_SOCKET_PATH} bytes: set AGENTD_HOME to a shorter folder"
            )))
        }
    }
}

fn user_home() -> Option<PathBuf> {
    BaseDirs::new().map(|folders| folders.home_dir().to_owned())
}

/// Reads a schema, a key or certificates, whose path may be that of something far larger by mistake.
pub fn read_small_file(path: &Path) -> io::Result<Vec<u8>> {
    const MAX_BYTES: usize = 16 << 20;
    let mut bytes = Vec::new();
    match File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? {
        0..=MAX_BYTES => Ok(bytes),
        _ => Err(io::Error::other(format!("it is larger than {} MiB", MAX_BYTES >> 20))),
    }
}
