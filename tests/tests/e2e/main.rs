//! The real binaries against a scripted provider. They are one test program, so that it links once.

mod compaction;
mod config;
mod conversations;
mod daemon;
mod durability;
mod instructions;
mod login;
mod real;
mod sandbox;
mod scripting;
mod shell;
mod store;
mod streams;
