//! The methods that a client calls and the notifications that it gets.

mod conversation;
mod event;
mod login;

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::{conversation::*, event::*, login::*};

/// A request's parameters, which also name the method and its result.
pub trait Method: Serialize + DeserializeOwned {
    const NAME: &'static str;
    type Result: Serialize + DeserializeOwned;
}

macro_rules! methods {
    ($($name:literal: $params:ty => $result:ty,)*) => {$(
        impl $crate::method::Method for $params {
            const NAME: &'static str = $name;
            type Result = $result;
        }
    )*};
}
use methods;

methods! {
    "hello": Hello => DaemonInfo,
    "daemon/status": DaemonStatus => DaemonInfo,
    "daemon/stop": Stop => DaemonInfo,
}

/// A client's environment variables. The daemon takes what the config allows and forgets the rest.
pub type Env = BTreeMap<String, String>;

/// The first request on a connection. Only `daemon/status` and `daemon/stop` work without it, so
/// that they work across versions.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    /// Whether a person is watching.
    #[serde(default)]
    pub interactive: bool,
}

#[derive(Serialize, Deserialize)]
pub struct DaemonStatus {}

#[derive(Serialize, Deserialize)]
pub struct Stop {
    /// Leaves running turns for the next daemon rather than ending them.
    #[serde(default)]
    pub restart: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DaemonInfo {
    pub pid: u32,
    pub version: String,
    pub protocol: u32,
    pub socket: PathBuf,
    pub uptime_secs: u64,
    pub running_turns: usize,
    /// The program on disk is no longer the one that runs.
    pub outdated: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Done {}
