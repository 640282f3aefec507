//! llama.cpp's converter, for safetensors that Ollama can run but not import.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Stdio,
};

use agentd_protocol::method::Env;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use super::hub::Unavailable;
use crate::{files, text};

/// The name under which llama.cpp's Python package installs `convert_hf_to_gguf.py`.
const PROGRAM: &str = "llama-convert-hf-to-gguf";

/// Ends the converter and all that it has started, when the login is interrupted.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(leader) = self.0 {
            let _ = kill_process_group(leader, Signal::TERM);
        }
    }
}

pub fn find(env: &Env) -> Result<PathBuf, Unavailable> {
    files::find_program(PROGRAM, env)
        .ok_or_else(|| Unavailable(format!("its safetensors need `{PROGRAM}` on PATH, as contrib/quickstart has it")))
}

/// Makes a GGUF file in `folder` of these files, which are given by name and path.
pub async fn convert(named: impl Iterator<Item = (&str, &Path)>, folder: &Path, env: &Env) -> Result<PathBuf> {
    let (work, program) = (folder.join("conversion"), find(env)?);
    files::remove_tree(&work)?;
    let (source, gguf) = (work.join("model"), work.join("model.gguf"));
    fs::create_dir_all(&source)?;
    for (name, path) in named {
        symlink(path, source.join(name))?;
    }
    let mut command = Command::new(&program);
    command.arg(&source).args(["--outtype", "f16", "--outfile"]).arg(&gguf);
    command.env_clear().envs(env).env("TMPDIR", &work).env("HF_HUB_OFFLINE", "1");
    command.current_dir(&work).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
    let child = command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
    let mut group = Group(child.id().and_then(|id| Pid::from_raw(id.cast_signed())));
    let output = child.wait_with_output().await?;
    group.0 = None;
    let report = String::from_utf8_lossy(&output.stderr);
    let said = text::one_line(report.trim().lines().last().unwrap_or("it said nothing"), 300);
    ensure!(
        output.status.success(),
        "{} failed ({said}): mend that, or name a GGUF file with --model",
        program.display()
    );
    Ok(gguf)
}
