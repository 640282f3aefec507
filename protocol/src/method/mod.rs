//! The methods that a client calls and the notifications that it gets.

mod conversation;
mod equipment;
mod event;
mod gateway;
mod login;
mod model;

use std::{collections::BTreeMap, path::PathBuf};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

pub use self::{conversation::*, equipment::*, event::*, gateway::*, login::*, model::*};

/// A request's parameters, which also name the method and its result.
pub trait Method: Serialize + DeserializeOwned {
    const NAME: &'static str;
    type Result: Serialize + DeserializeOwned;
}

/// A method, for the protocol's schema.
pub struct Signature {
    pub name: &'static str,
    pub params: fn(&mut SchemaGenerator) -> Schema,
    pub result: fn(&mut SchemaGenerator) -> Schema,
}

pub fn signatures() -> impl Iterator<Item = &'static Signature> {
    let groups = [
        SIGNATURES,
        conversation::SIGNATURES,
        equipment::SIGNATURES,
        gateway::SIGNATURES,
        login::SIGNATURES,
        model::SIGNATURES,
    ];
    groups.into_iter().flatten()
}

macro_rules! methods {
    ($($name:literal: $params:ty => $result:ty,)*) => {
        $(impl $crate::method::Method for $params {
            const NAME: &'static str = $name;
            type Result = $result;
        })*

        pub(in crate::method) const SIGNATURES: &[$crate::method::Signature] = &[$($crate::method::Signature {
            name: $name,
            params: schemars::SchemaGenerator::subschema_for::<$params>,
            result: schemars::SchemaGenerator::subschema_for::<$result>,
        }),*];
    };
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
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Hello {
    pub protocol: u32,
    /// Whether a person is watching.
    #[serde(default)]
    pub interactive: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DaemonStatus {}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Stop {
    /// Leaves running turns for the next daemon rather than ending them.
    #[serde(default)]
    pub restart: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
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

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Done {}
