//! What a proxy needs to connect to its parent, as one line of text for an environment variable.

use std::net::IpAddr;
use std::path::Path;

use super::handshake::Key;

/// Admits proxies to one launch. It has neither `Display` nor `Debug`, so that the key cannot be logged.
#[derive(Clone)]
pub(crate) struct Ticket {
    pub(super) key: Key,
    pub(super) port: u16,
    pub(super) addresses: Vec<IpAddr>,
}

impl Ticket {
    /// The environment variable that carries a ticket.
    pub(crate) const VARIABLE: &str = "RANKRUN_TICKET";

    /// The text that [`Ticket::parse`] reads, key included.
    pub(crate) fn reveal(&self) -> String {
        let key = self.key.iter().map(|byte| format!("{byte:02x}")).collect();
        let mut fields = vec![key, self.port.to_string()];
        fields.extend(self.addresses.iter().map(IpAddr::to_string));
        fields.join("/")
    }

    /// The ticket that this process was started with.
    pub(crate) fn from_env() -> Option<Self> {
        Self::parse(&std::env::var(Self::VARIABLE).ok()?)
    }

    /// The ticket in a file.
    pub(crate) fn from_file(path: &Path) -> Option<Self> {
        Self::parse(&std::fs::read_to_string(path).ok()?)
    }

    /// The port and the addresses, for messages.
    pub(crate) fn describe_endpoint(&self) -> String {
        let addresses = Vec::from_iter(self.addresses.iter().map(IpAddr::to_string));
        format!("port {} of {}", self.port, addresses.join(", "))
    }

    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut fields = text.split('/');
        let hex = fields.next()?;
        let key: Option<Vec<u8>> = (0..hex.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok())
            .collect();
        Some(Self {
            key: key?.try_into().ok()?,
            port: fields.next()?.parse().ok()?,
            addresses: fields
                .map(|field| field.parse().ok())
                .collect::<Option<_>>()?,
        })
    }
}
