//! Executes decoded commands, in the same way for PMI-1 and PMI-2.

use super::replies::ReplyTo;
use super::{Event, FenceKind, Server, Topology};
use crate::codec::{Command, Dialect, Identity, Reply, RequestKind, SpawnBlock};
use crate::store::Store;
use crate::{LauncherRequest, ProtocolError, Value, limits};

const TOPOLOGY_KEY: &[u8] = b"PMI_hwloc_xmlfile";

impl Server {
    pub(super) fn handle_command(
        &mut self,
        reply_to: ReplyTo,
        command: Command<'_>,
    ) -> Result<(), ProtocolError> {
        self.handle_handshake(&reply_to, &command)?;
        let peer = &self.connections[reply_to.connection.0];
        let Some(index) = peer.rank else {
            // In port mode a PMI-2 client names its rank only in its second command.
            let Command::Init { version: 2, .. } = command else {
                return Err(ProtocolError::NoRank);
            };
            self.replies
                .send(&reply_to, Reply::Init(Some(peer.dialect)));
            return Ok(());
        };
        let dialect = peer.dialect;
        self.track_init_state(index, &command);
        let rank = self.ranks[index].id;

        let reply = match command {
            Command::Init {
                version,
                subversion,
            } => {
                self.connections[reply_to.connection.0].value_size = match subversion {
                    0 => limits::ANNOUNCED_VALUE_1_0,
                    _ => limits::ANNOUNCED_VALUE,
                };
                Reply::Init(matches!(version, 1 | 2).then_some(dialect))
            }
            Command::InitAck { .. } => Reply::InitAck(Identity {
                world: &self.world,
                rank,
            }),
            Command::FullInit { .. } => Reply::FullInit(Identity {
                world: &self.world,
                rank,
            }),
            Command::Maxes => Reply::Maxes(self.connections[reply_to.connection.0].value_size),
            Command::Appnum => Reply::Appnum(rank.appnum),
            Command::UniverseSize => Reply::UniverseSize(self.world.universe_size),
            Command::WorldName => Reply::WorldName(&self.world.name),
            Command::Put { world, .. } if !self.is_world(&world) => Reply::Put(false),
            Command::Put { key, value, .. } => {
                self.store.put(rank.rank, &key, &value)?;
                self.has_puts = true;
                Reply::Put(true)
            }
            Command::Get { world, .. } if !self.is_world(&world) => Reply::Value("kvs-get", None),
            Command::Get { key, .. } => return self.get(reply_to, "kvs-get", &key),
            Command::JobAttribute { key } if *key == *b"universeSize" => {
                let size = self.world.universe_size.map(|size| size.to_string());
                let reply = Reply::Value("info-getjobattr", size.as_deref().map(str::as_bytes));
                self.replies.send(&reply_to, reply);
                return Ok(());
            }
            Command::JobAttribute { key } => return self.get(reply_to, "info-getjobattr", &key),
            Command::PutNodeAttribute { key, value } => {
                self.node_attributes.set(&key, &value)?;
                for waiter in self.node_waiters.remove(&*key).unwrap_or_default() {
                    let reply = Reply::Value("info-getnodeattr", Some(&value));
                    self.replies.release(&waiter, reply);
                }
                Reply::PutNodeAttribute
            }
            Command::NodeAttribute { key, wait } => match self.node_attributes.get(&key) {
                None if wait => {
                    let reply_to = self.replies.hold(reply_to)?;
                    self.node_waiters
                        .entry(key.into())
                        .or_default()
                        .push(reply_to);
                    return Ok(());
                }
                value => Reply::Value("info-getnodeattr", value),
            },
            Command::Fence => return self.enter_fence(reply_to, index, FenceKind::Plain),
            Command::GroupBarrier(group) => {
                return self.enter_group_barrier(reply_to, index, group);
            }
            Command::Ring { left, right } => {
                self.store
                    .put(rank.rank, &ring_key("left", rank.rank), &left)?;
                self.store
                    .put(rank.rank, &ring_key("right", rank.rank), &right)?;
                self.has_puts = true;
                return self.enter_fence(reply_to, index, FenceKind::Ring);
            }
            Command::Publish { service, port } => {
                let entries = vec![(service.into(), Value::Text(port.into()))];
                let request = LauncherRequest::Publish {
                    entries,
                    once: false,
                };
                return self.request(reply_to, rank.rank, RequestKind::Publish, request);
            }
            Command::Lookup { service } => {
                let request = LauncherRequest::Lookup {
                    keys: vec![service.into()],
                    wait: false,
                };
                return self.request(reply_to, rank.rank, RequestKind::Lookup, request);
            }
            Command::Unpublish { service } => {
                let request = LauncherRequest::Unpublish {
                    keys: vec![service.into()],
                };
                return self.request(reply_to, rank.rank, RequestKind::Unpublish, request);
            }
            Command::Spawn(spawn) => {
                return self.request(
                    reply_to,
                    rank.rank,
                    RequestKind::Spawn,
                    LauncherRequest::Spawn(spawn),
                );
            }
            Command::SpawnBlock(block) => return self.add_spawn_block(reply_to, rank.rank, block),
            Command::Abort { code, message } => {
                self.events.push_back(Event::Abort {
                    rank: rank.rank,
                    code,
                    message: message.and_then(|text| printable(&text)),
                });
                return Ok(());
            }
            Command::Finalize => Reply::Finalize,
            Command::Unsupported { name } => Reply::Unsupported(name),
        };
        self.replies.send(&reply_to, reply);
        Ok(())
    }

    /// Takes the dialect and, in port mode, the rank from the opening commands.
    fn handle_handshake(
        &mut self,
        reply_to: &ReplyTo,
        command: &Command<'_>,
    ) -> Result<(), ProtocolError> {
        let (dialect, claimed) = match *command {
            Command::Init { version: 2, .. } => (Dialect::V2 { escapes: false }, None),
            Command::Init { .. } => (Dialect::V1, None),
            Command::InitAck { rank } => (Dialect::V1, Some(rank)),
            Command::FullInit { rank, escapes } => (Dialect::V2 { escapes }, rank),
            _ => return Ok(()),
        };
        let claimed = claimed.map(|rank| self.find(rank).ok_or(ProtocolError::ForeignRank(rank)));
        let peer = &mut self.connections[reply_to.connection.0];
        peer.dialect = dialect;
        if peer.rank.is_none() {
            peer.rank = claimed.transpose()?;
        }
        Ok(())
    }

    /// Any use of PMI counts as an init, also after a finalize: MPICH 5 finalizes in an exit
    /// handler, which a forked child of the rank runs too.
    fn track_init_state(&mut self, index: usize, command: &Command<'_>) {
        let state = &mut self.ranks[index];
        let rank = state.id.rank;
        let event = match (command, state.initialized) {
            (Command::Abort { .. }, _) | (Command::Finalize, false) => return,
            (Command::Finalize, true) => Event::Finalize { rank },
            (_, false) => Event::Init { rank },
            (_, true) => return,
        };
        state.initialized = !state.initialized;
        self.events.push_back(event);
    }

    fn is_world(&self, name: &[u8]) -> bool {
        name.is_empty() || name == self.world.name.as_bytes()
    }

    fn get(
        &mut self,
        reply_to: ReplyTo,
        command: &'static str,
        key: &[u8],
    ) -> Result<(), ProtocolError> {
        let value = match &mut self.topology {
            _ if key != TOPOLOGY_KEY => self.store.get(key),
            Topology::Known(path) => path.as_deref().map(str::as_bytes),
            Topology::Unknown(waiters) => {
                waiters.push((self.replies.hold(reply_to)?, command));
                if waiters.len() == 1 {
                    self.events.push_back(Event::TopologyWanted);
                }
                return Ok(());
            }
        };
        self.replies.send(&reply_to, Reply::Value(command, value));
        Ok(())
    }

    pub(super) fn enter_fence(
        &mut self,
        reply_to: ReplyTo,
        index: usize,
        kind: FenceKind,
    ) -> Result<(), ProtocolError> {
        if self.ranks[index].fence.is_some() {
            return Err(ProtocolError::FenceEnteredTwice);
        }
        self.ranks[index].fence = Some((self.replies.hold(reply_to)?, kind));
        self.ranks_in_fence += 1;
        if self.ranks_in_fence == 1 {
            self.events.push_back(Event::FenceEntered);
        }
        if self.ranks_in_fence == self.ranks.len() {
            let chunks = self.store.take_chunks();
            self.events.push_back(Event::Fence { chunks });
        }
        Ok(())
    }

    fn request(
        &mut self,
        reply_to: ReplyTo,
        rank: u32,
        kind: RequestKind,
        request: LauncherRequest,
    ) -> Result<(), ProtocolError> {
        let id = self.new_request_id();
        let reply_to = self.replies.hold(reply_to)?;
        self.requests.insert(id, (reply_to, kind));
        self.events.push_back(Event::Request { rank, id, request });
        Ok(())
    }

    fn add_spawn_block(
        &mut self,
        reply_to: ReplyTo,
        rank: u32,
        block: SpawnBlock,
    ) -> Result<(), ProtocolError> {
        let gathered = &mut self.connections[reply_to.connection.0].spawn;
        let (spawn, size) = gathered;
        if block.number != spawn.programs.len() + 1 || block.number > block.total {
            return Err(ProtocolError::SpawnOrder);
        }
        let program = &block.program;
        let info = program.info.iter().flat_map(|(key, value)| [key, value]);
        let texts = [&program.program]
            .into_iter()
            .chain(&program.args)
            .chain(info);
        *size += texts.map(|text| text.len() + 1).sum::<usize>();
        ProtocolError::limit("spawn request bytes", *size, limits::MESSAGE)?;

        // Intel MPI repeats these in every block; MPICH sends them only in the first.
        if block.number == 1 {
            spawn.preput = block.preput;
        }
        spawn.programs.push(block.program);
        if block.number < block.total {
            return Ok(());
        }
        let (spawn, _) = std::mem::take(gathered);
        self.request(
            reply_to,
            rank,
            RequestKind::Spawn,
            LauncherRequest::Spawn(spawn),
        )
    }
}

/// The reply to a PMI-2 `ring` command: the values that the rank's two neighbours gave.
pub(super) fn ring(store: &Store, rank: u32, size: u32) -> Reply<'_> {
    let before = rank.checked_sub(1).unwrap_or(size.saturating_sub(1));
    let after = if rank + 1 < size { rank + 1 } else { 0 };
    Reply::Ring {
        rank,
        left: store.get(&ring_key("right", before)).unwrap_or_default(),
        right: store.get(&ring_key("left", after)).unwrap_or_default(),
    }
}

/// Starts with a NUL, which no key from a C client can hold.
fn ring_key(side: &str, rank: u32) -> Vec<u8> {
    format!("\0ring-{side}-{rank}").into_bytes()
}

/// A rank's reason for an abort, cut to 1,000 characters and made safe to print. `None` if blank.
pub fn printable(text: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(text.trim_ascii());
    let replace_control = |c: char| if c.is_control() { ' ' } else { c };
    (!text.is_empty()).then(|| text.chars().take(1000).map(replace_control).collect())
}
