//! One module for each verb: its arguments, and what it does with them.

pub mod attach;
pub mod cancel;
pub mod daemon;
pub mod fork;
pub mod list;
pub mod login;
pub mod resume;
pub mod rm;
pub mod send;
pub mod show;
pub mod status;
