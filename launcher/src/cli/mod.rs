//! What the `rankrun` command shares with bindings for other languages: its grammar, and the JSON
//! form of events.
//!
//! This module uses nothing but the library's public API. Its types follow the command's flags, and
//! may change in any release.

mod args;
mod json_events;
mod pool_events;

pub use self::args::{
    Environment, Format, Invocation, LaunchOptions, PoolScript, StatusRequest, UsageError, parse,
    parse_for,
};
pub use self::json_events::JsonEvents;
pub use self::pool_events::JsonPoolEvents;

/// The name in the ELF note that identifies a copy of the command under any file name.
pub const ELF_NOTE_NAME: [u8; 8] = *b"RankRun\0";

/// Whether this process was started inside a pool, and so will need no proxy of its own.
pub fn is_inside_pool() -> bool {
    std::env::var_os(crate::POOL_VARIABLE).is_some_and(|address| !address.is_empty())
}
