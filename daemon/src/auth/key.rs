//! Keys as people paste them.

use agentd_protocol::rpc::RpcError;

const MAX_KEY_BYTES: usize = 16 << 10;

/// Without the spaces, quotes, line end or header's scheme that came along.
pub fn clean(pasted: &str) -> Result<&str, RpcError> {
    let key = trim(pasted);
    let key = ["Bearer ", "Basic ", "Api-Key "].iter().find_map(|scheme| key.strip_prefix(scheme)).unwrap_or(key);
    let problem = if key.is_empty() {
        "the key is empty"
    } else if key.len() > MAX_KEY_BYTES {
        "the key is longer than 16 KiB"
    } else if !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        "the key holds a space, a line break or a character outside ASCII"
    } else {
        return Ok(key);
    };
    Err(RpcError::invalid(format!("{problem}: give the key alone, as the provider shows it")))
}

pub fn trim(pasted: &str) -> &str {
    pasted.trim_matches(|c: char| c.is_whitespace() || "\"'`“”‘’«»\u{feff}".contains(c))
}
