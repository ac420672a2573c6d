//! One entry of a host list.
//!
//! An entry cannot be built without its names being checked. They end up as arguments of `ssh`
//! and, through a user's `ProxyCommand`, perhaps in a shell, so they hold no character that either
//! would act on.

use std::net::Ipv6Addr;

use super::Fault;
use super::error::excerpt;

/// The longest name that DNS allows.
pub(super) const MAX_NAME: usize = 253;

/// A host, with the user to log in as, its ssh port and its slots where those were given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    name: String,
    user: Option<String>,
    port: Option<u16>,
    slots: Option<u32>,
    /// Boxed, because a list may have millions of entries and few have these.
    hydra: Option<Box<HydraSettings>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct HydraSettings {
    binding: Option<String>,
    interface: Option<String>,
}

impl Entry {
    /// The same entry for another host. `name` must be one that [`new`](Self::new) accepts.
    pub(crate) fn with_name(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// An entry for one host name or address, without a count.
    pub fn new(name: impl Into<String>) -> Result<Self, Fault> {
        let name = name.into();
        if !is_plain(&name, b"") && !is_ipv6(&name) {
            return Err(Fault::Name(excerpt(&name)));
        }
        Ok(Self {
            name,
            user: None,
            port: None,
            slots: None,
            hydra: None,
        })
    }

    /// Sets the user to log in as.
    pub fn with_user(mut self, user: &str) -> Result<Self, Fault> {
        // Directory services hand out logins such as `ann@example.org`.
        if !is_plain(user, b"@") {
            return Err(Fault::User(excerpt(user)));
        }
        self.user = Some(user.to_owned());
        Ok(self)
    }

    /// Sets the port of the host's ssh server.
    #[must_use]
    pub fn with_port(mut self, port: u16) -> Self {
        self.port = Some(port);
        self
    }

    /// Sets the slots. An entry with 0 slots gets no ranks.
    #[must_use]
    pub fn with_slots(mut self, slots: u32) -> Self {
        self.slots = Some(slots);
        self
    }

    /// Sets the host's own value of `--bind-to`, as `binding=` does.
    pub fn with_binding(mut self, binding: &str) -> Result<Self, Fault> {
        if rankrun_pinning::host_binding(binding, None).is_none() {
            return Err(Fault::Binding(excerpt(binding)));
        }
        self.hydra.get_or_insert_default().binding = Some(binding.into());
        Ok(self)
    }

    /// Sets the name, address or interface on which the host's ranks listen, as `ifhn=` does.
    pub fn with_interface(mut self, name: &str) -> Result<Self, Fault> {
        self.hydra.get_or_insert_default().interface = Some(Self::new(name)?.name);
        Ok(self)
    }

    /// The host's own value of `--bind-to`.
    pub fn binding(&self) -> Option<&str> {
        self.hydra.as_ref()?.binding.as_deref()
    }

    /// The name, address or interface on which the host's ranks listen.
    pub fn interface(&self) -> Option<&str> {
        self.hydra.as_ref()?.interface.as_deref()
    }

    /// The host's name or address.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The user to log in as.
    pub fn user(&self) -> Option<&str> {
        self.user.as_deref()
    }

    /// The port of the host's ssh server.
    pub fn port(&self) -> Option<u16> {
        self.port
    }

    /// The slots, or `None` for a bare name.
    pub fn slots(&self) -> Option<u32> {
        self.slots
    }
}

fn is_plain(word: &str, also: &[u8]) -> bool {
    let allowed = |byte: u8| {
        byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'-' | b'_') || also.contains(&byte)
    };
    (1..=MAX_NAME).contains(&word.len())
        && !word.starts_with(['-', '.'])
        && word.bytes().all(allowed)
}

/// Whether `text` is an IPv6 address, with or without a zone such as `%eth0`.
pub(super) fn is_ipv6(text: &str) -> bool {
    let (address, zone) = text.split_once('%').unwrap_or((text, "0"));
    address.contains(':') && address.parse::<Ipv6Addr>().is_ok() && is_plain(zone, b"")
}
