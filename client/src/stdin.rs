//! Reading an answer or a secret.

use std::io::{self, IsTerminal, Read};

use agentd_protocol::rpc::RpcError;
use anyhow::{Context, Result, ensure};

/// Far more than any key, so that the daemon can say what is wrong with it.
const MAX_SECRET_BYTES: u64 = 1 << 20;

/// Unbuffered, since a buffer would hide the next line from `poll`. `None` at the end of the input.
pub fn read_line() -> Option<String> {
    let (mut line, mut byte) = (Vec::new(), [0]);
    while !line.ends_with(b"\n") && rustix::io::read(io::stdin(), &mut byte) == Ok(1) {
        line.extend(byte);
    }
    (!line.is_empty()).then(|| String::from_utf8_lossy(&line).into_owned())
}

/// All that is piped in, or else a line that is typed unseen.
pub fn read_secret(label: &str) -> Result<String> {
    if io::stdin().is_terminal() {
        return rpassword::prompt_password(format!("{label}: ")).context("cannot read from the terminal");
    }
    let mut bytes = Vec::new();
    io::stdin().take(MAX_SECRET_BYTES).read_to_end(&mut bytes).context("cannot read stdin")?;
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed, RpcError::invalid("stdin is not UTF-8 text, so nothing was stored"));
    Ok(text.into_owned())
}
