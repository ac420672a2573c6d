//! The same connections between two proxies: an inner node listens, and its children dial it.
//!
//! A child gives its host's id in place of a name.

use std::time::Duration;

use super::{DialError, Listener, Ticket, dial};
use crate::link::Link;
use crate::link::connector::ChildListener;
use crate::protocol::{HostId, LinkFailure, Network, ParentTicket};

/// How long a child waits for a TCP connection to its parent. It is short because a firewall
/// between the hosts makes every launch wait this long, and a child that gives up only joins the
/// root. The parent's kernel completes the connection, however busy the parent is.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(500);

/// The port of an inner node.
pub struct InnerListener(Listener);

fn no_connection(cause: impl ToString) -> LinkFailure {
    LinkFailure::NoConnection(cause.to_string())
}

impl InnerListener {
    pub(crate) fn open(network: &Network, hosts: &[HostId]) -> Result<Self, LinkFailure> {
        let listener = Listener::open(network, hosts.iter().map(HostId::to_string));
        listener.map(Self).map_err(no_connection)
    }
}

impl ChildListener for InnerListener {
    fn ticket(&self) -> ParentTicket {
        ParentTicket(self.0.ticket().reveal())
    }

    async fn accept(&mut self) -> Result<(HostId, Link), LinkFailure> {
        let (host, reader, writer) = self.0.next().await.map_err(no_connection)?;
        let host = host.parse().map_err(no_connection)?;
        Ok((host, Link::new(reader, writer)))
    }
}

/// Connects to the inner node that issued `ticket`, as the proxy of `host`.
pub async fn dial_parent(ticket: ParentTicket, host: HostId) -> Result<Link, LinkFailure> {
    let ticket = Ticket::parse(&ticket.0).ok_or_else(|| no_connection(DialError::NoTicket))?;
    match dial(&ticket, &host.to_string(), CONNECT_TIMEOUT).await {
        Ok((reader, writer)) => Ok(Link::new(reader, writer)),
        Err(error) => Err(no_connection(format_args!(
            "{}: {error}",
            ticket.describe_endpoint()
        ))),
    }
}
