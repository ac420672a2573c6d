//! The messages between a proxy and its PMIx server process.

use std::ffi::OsString;

use bytes::Bytes;
use rankrun_pmi::{Answer, Collective, Member};
use serde::{Deserialize, Serialize};

use rankrun_tree::protocol::codec::Message;
use rankrun_tree::protocol::dynamic::{DynamicReport, Entry, RankNotice};
use rankrun_tree::protocol::pmix::{Layout, PmixSettings};

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ToServer {
    /// The first message.
    Start(PmixSettings),
    /// Register a world that has ranks on this host.
    Open(Layout, LocalLayout, Vec<Application>),
    /// Deregister this world: its local ranks are gone.
    Close(u32),
    /// Completes the call with this id, once the worlds of these layouts are registered.
    Answer(u64, Answer, Vec<Layout>),
    /// Another host wants a local rank's data. The result quotes this ticket.
    Fetch(u64, Member),
    /// Tell the local ranks, unless the event with this serial number has come before.
    Notify(u64, RankNotice),
}

/// This host's part of a world.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct LocalLayout {
    /// An index into the layout's hosts.
    pub(super) host: u32,
    /// For each of its ranks, the CPUs that it is bound to: none if it is unbound.
    pub(super) cpus: Vec<Vec<u32>>,
    /// Whether the launch has more ranks here than there are CPUs.
    pub(super) oversubscribed: bool,
}

/// One program of a world.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Application {
    /// Its name and arguments, joined by spaces.
    pub(super) command: OsString,
    /// Its working directory, if that is not the proxy's.
    pub(super) directory: Option<OsString>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum FromServer {
    /// The last message: why the server cannot go on.
    Failed(String),
    /// An event for the world of this number.
    World(u32, ServerEvent),
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum ServerEvent {
    /// The server is gone, for this reason. The proxy generates this; the server never sends it.
    Failed(String),
    /// The world's ranks can connect.
    Opened,
    /// The world's last event: its files are removed.
    Closed,
    /// Text from `PMIx_Log`. The rank may wait for the answer to `id`.
    Message {
        id: u64,
        rank: u32,
        text: Vec<u8>,
    },
    Init {
        rank: u32,
    },
    /// The rank waits for the answer to `id`, so the proxy sees the finalize before the exit.
    Finalize {
        id: u64,
        rank: u32,
    },
    Abort {
        rank: u32,
        code: i32,
        message: Option<String>,
    },
    /// All local ranks are in a fence of the whole world. It takes an [`Answer::Data`].
    Fence {
        id: u64,
        data: Bytes,
    },
    /// All local members are in a collective of another kind.
    Entered(Collective, Entry),
    Launcher(DynamicReport),
}

impl Message for ToServer {
    fn payload(&mut self) -> Option<&mut Bytes> {
        None
    }
}

impl Message for FromServer {
    fn payload(&mut self) -> Option<&mut Bytes> {
        None
    }
}
