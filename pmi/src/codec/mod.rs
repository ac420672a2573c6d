//! The two wire formats, and the commands and replies that they carry.
//!
//! Both are lists of `key=value` fields, the first of which names the command. `message` knows how
//! each version frames and separates them; the other files know what the fields mean.

mod command;
mod group;
mod message;
mod reply;
mod spawn;
#[cfg(test)]
mod tests;

pub(crate) use command::Command;
pub(crate) use group::{Group, GroupRanks};
pub(crate) use message::{Dialect, Message};
pub(crate) use reply::{Identity, Reply, RequestKind};
pub(crate) use spawn::SpawnBlock;

/// What was wrong with a rank's bytes, or with a fence's. The connection cannot be used further.
///
/// The text never holds a stored value: MPI libraries put stray process memory in those.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProtocolError {
    /// The bytes are not PMI. Holds their beginning, escaped.
    #[error("\"{0}\" is not a PMI message")]
    Junk(String),
    /// A command that PMI-1 does not have.
    #[error("\"{0}\" is not a PMI command")]
    UnknownCommand(String),
    /// A field is missing, or is not the number that it should be.
    #[error("the PMI command \"{command}\" has no valid \"{field}\"")]
    Field {
        /// The command's name, escaped.
        command: String,
        /// The field's name.
        field: &'static str,
    },
    /// One of the [`limits`](crate::limits) was passed.
    #[error("the limit of {limit} for PMI {what} was exceeded")]
    Limit {
        /// What was too large.
        what: &'static str,
        /// The most that is allowed.
        limit: usize,
    },
    /// [`limits::STORE`](crate::limits::STORE) was passed.
    #[error("the PMI store is full: its limit is {} GiB", crate::limits::STORE >> 30)]
    StoreFull,
    /// A client in port mode named a rank that is not on this host.
    #[error("a PMI client says that it is rank {0}, which does not run here")]
    ForeignRank(u32),
    /// A client in port mode did not begin by naming its rank.
    #[error("a PMI client did not say which rank it is")]
    NoRank,
    /// A rank entered a fence that it was already in.
    #[error("two PMI barriers were entered at once; do two MPI programs share this rank?")]
    FenceEnteredTwice,
    /// A rank entered a group barrier whose list lacks it, or has a rank that does not exist.
    #[error(
        "a PMI group barrier lacks the rank that entered it, or lists a rank that does not exist"
    )]
    BadGroup,
    /// The launcher could not complete a group barrier, for this reason.
    #[error("a PMI group barrier failed: {0}")]
    BarrierFailed(String),
    /// The blocks of a PMI-1 spawn are not numbered 1, 2, 3 and so on.
    #[error("the parts of a PMI spawn request are out of order")]
    SpawnOrder,
    /// A fence's data ends in the middle of a record.
    #[error("the data of a PMI fence is damaged")]
    DamagedFence,
}

impl ProtocolError {
    pub(crate) fn limit(what: &'static str, size: usize, limit: usize) -> Result<(), Self> {
        if size > limit {
            return Err(Self::Limit { what, limit });
        }
        Ok(())
    }
}

/// The beginning of some bytes, safe to print, and cut off before any value.
fn excerpt(bytes: &[u8]) -> String {
    let bytes = bytes.trim_ascii_end();
    let value = memchr::memmem::find(bytes, b"value=").unwrap_or(bytes.len());
    let shown = &bytes[..value.min(40)];
    let more = if shown.len() < bytes.len() { "..." } else { "" };
    format!("{}{more}", shown.escape_ascii())
}
