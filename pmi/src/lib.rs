//! PMI-1 and PMI-2 for MPI launchers: a server that owns no socket, and a small client.
//!
//! A [`Server`] serves the ranks of one [`WorldInfo`] on one host. Bytes go in, and replies and
//! [`Event`]s come out; its owner moves them, and carries fences and [`LauncherRequest`]s between hosts.
//! [`LauncherRequest`] and [`Answer`] also cover what a PMIx server asks of a launcher.
//! A [`Client`] is the other end, for ranks written in Rust.
//!
//! ```
//! use rankrun_pmi::{Event, LocalRank, Server, WorldInfo};
//!
//! let ranks = vec![LocalRank { rank: 0, appnum: 0 }];
//! let mut server = Server::new(WorldInfo::new("job", 1), ranks);
//! let socket = server.connect(Some(0));
//! server.handle_bytes(socket, b"cmd=init pmi_version=1 pmi_subversion=1\n")?;
//!
//! assert_eq!(server.poll_event(), Some(Event::Init { rank: 0 }));
//! let (_, reply) = server.poll_transmit().unwrap();
//! assert!(reply.starts_with(b"cmd=response_to_init "));
//! # Ok::<(), rankrun_pmi::ProtocolError>(())
//! ```
#![forbid(unsafe_code)]

mod client;
mod codec;
pub mod limits;
mod mapping;
mod namespace;
mod request;
mod server;
mod store;
mod world;

pub use client::{Client, ClientError, Version};
pub use codec::ProtocolError;
pub use mapping::process_mapping;
pub use namespace::{Namespace, Secret};
pub use request::{
    Answer, Collective, Contribution, Info, LauncherRequest, Member, Notification, Operation,
    Published, RunningWorld, Spawn, SpawnProgram, Value,
};
pub use server::{Connection, Event, RequestId, Server, printable};
pub use world::{LocalRank, WorldInfo};
