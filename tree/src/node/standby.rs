//! Keeps the root's heartbeats going while a debugger has its process stopped.
//!
//! A debugger gives no warning, and to another host the silence would look like a broken network.
//! So a standby process watches the root, and writes to the links in its place.

use std::collections::HashMap;
use std::time::Duration;

use bytes::BytesMut;
use rankrun_process::children::Child;
use rankrun_process::debugger;
use tokio::time::Instant;

use crate::link::standby::StandbyWriter;
use crate::protocol::{Down, codec};
use crate::relay::LinkId;

/// How long after a host joins the process is forked. A short job so needs none, and one fork serves
/// hosts that join together.
const FORK_DELAY: Duration = Duration::from_millis(100);
/// More than a heartbeat takes when it is encrypted.
const BUFFER_SIZE: usize = 256;

#[derive(Default)]
pub(super) struct Standby {
    links: HashMap<LinkId, StandbyWriter>,
    /// When [`fork`](Self::fork) must be called, because the process lacks some links.
    pub(super) due: Option<Instant>,
    process: Option<Child>,
}

impl Standby {
    pub(super) fn add(&mut self, link: LinkId, writer: StandbyWriter, period: Duration) {
        self.links.insert(link, writer);
        if self.due.is_none() {
            self.due = Some(Instant::now() + FORK_DELAY);
            if debugger::is_traced() {
                self.fork(period);
            }
        }
    }

    pub(super) fn remove(&mut self, link: LinkId) {
        self.links.remove(&link);
    }

    /// Replaces the process by one that has all the links, and sends a heartbeat in each `period`.
    pub(super) fn fork(&mut self, period: Duration) {
        let ping = codec::encode(Down::Ping).head;
        let mut buffer = BytesMut::with_capacity(BUFFER_SIZE);
        let forked = debugger::fork_standby(c"heartbeat", period, |descriptors| {
            for link in self.links.values_mut() {
                link.send(descriptors, &ping, &mut buffer);
            }
        });
        self.due = None;
        match forked {
            Ok(process) => self.process = Some(process),
            // The job needs it only under a debugger.
            Err(error) => tracing::info!(%error, "cannot fork the heartbeat process"),
        }
    }
}
