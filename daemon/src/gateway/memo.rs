//! A provider's own state on a reply, such as signatures, kept for a caller whose dialect has no place for it.
//!
//! A memo is named and encrypted by the reply's content, so only a request that holds the reply can read it.

use agentd_protocol::entry::{Content, Reply};
use anyhow::{Result, anyhow};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use serde_json::Value;

use super::{
    Caller,
    catalog::{Row, Survives},
    new_id, now,
};

const KIND: &str = "memo";
const TICKET_PREFIX: &str = "agentd-memo";

/// Stands in a reasoning item where the provider's signature would. It tells apart replies without calls.
pub fn new_ticket() -> String {
    new_id(TICKET_PREFIX)
}

pub fn is_ticket(signature: &Value) -> bool {
    signature.as_str().is_some_and(|signature| signature.starts_with(TICKET_PREFIX))
}

pub fn keep(caller: &Caller, reply: &Reply, ticket: Option<&str>) -> Result<()> {
    let matters =
        reply.parts.iter().any(|part| !part.state.is_empty() || matches!(part.content, Content::Reasoning { .. }));
    let Some((id, key)) = locate(reply, ticket).filter(|_| matters) else { return Ok(()) };
    let mut sealed = serde_json::to_vec(reply)?;
    let nonce = key.seal_in_place_append_tag(Aad::empty(), &mut sealed).map_err(|_| anyhow!("cannot encrypt"))?;
    sealed.extend_from_slice(nonce.as_ref());
    let expires = Some(now() + caller.config.gateway.keep_secs());
    caller.shelf(KIND).put([&Row { id, expires, hidden: sealed, ..Row::default() }], Survives::Crash)
}

/// The reply as the provider gave it, if it is known.
pub fn recall(caller: &Caller, reply: &Reply, ticket: Option<&str>) -> Result<Option<Reply>> {
    let Some((id, key)) = locate(reply, ticket) else { return Ok(None) };
    Ok(caller.shelf(KIND).find(&id)?.and_then(|mut row| {
        let (sealed, nonce) = row.hidden.split_last_chunk_mut::<NONCE_LEN>()?;
        serde_json::from_slice(key.open_in_place(Nonce::from(&*nonce), Aad::empty(), sealed).ok()?).ok()
    }))
}

/// Clients trim text and write arguments anew, so neither counts to the letter.
fn locate(reply: &Reply, ticket: Option<&str>) -> Option<(String, RandomizedNonceKey)> {
    let calls = reply.calls().map(|call| {
        let arguments = serde_json::from_str::<Value>(&call.arguments).unwrap_or_default();
        format!("{} {} {arguments}\n", call.id, call.name)
    });
    let mark = Some(calls.collect::<String>()).filter(|calls| !calls.is_empty()).or(ticket.map(String::from))?;
    let content = mark + &reply.text().split_whitespace().collect::<String>();
    let [id, key] =
        ["agentd memo id", "agentd memo key"].map(|purpose| blake3::derive_key(purpose, content.as_bytes()));
    Some((hex::encode(id), RandomizedNonceKey::new(&AES_256_GCM, &key).ok()?))
}
