//! The real binaries against a scripted provider. They are one test program, so that it links once.

mod approvals;
mod compaction;
mod config;
mod conversations;
mod daemon;
mod doctor;
mod durability;
mod edit;
mod instructions;
mod local;
mod login;
mod network;
mod processes;
mod real;
mod recall;
mod sandbox;
mod scripting;
mod shell;
mod store;
mod streams;
mod toolchains;
mod undo;
