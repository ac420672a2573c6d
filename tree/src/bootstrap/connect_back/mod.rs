//! Links for proxies that were started without streams, and so must connect to their parent over
//! TCP.
//!
//! The parent opens a [`Listener`] and hands each proxy a [`Ticket`]: an address, and a key
//! made for this launch. The proxy calls [`dial`] with the name of its host.
//!
//! Invariants:
//! - Nothing of the job is sent until both sides have proved that they hold the key.
//! - Each host joins at most once, and the port closes when no host is awaited any more.
//! - A ticket is a secret. It travels in the environment or on a link, never in an argument or a log.

mod dial;
mod handshake;
mod inner;
mod listen;
mod stream;
#[cfg(test)]
mod tests;
mod ticket;

pub(crate) use dial::{DEADLINE, DialError, dial};
pub(crate) use inner::InnerListener;
pub use inner::dial_parent;
pub(crate) use listen::Listener;
pub(crate) use stream::{Reader, Writer, raw_writer};
pub(crate) use ticket::Ticket;
