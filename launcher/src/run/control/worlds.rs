//! The table of a launch's worlds: world 0, and those that its ranks spawn.
//!
//! A world's number is its index, and no world is ever removed. [`Control`](super::Control) owns
//! the table and alone changes it. The rest of the launch reads it.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::{Index, IndexMut};
use std::path::Path;
use std::sync::Arc;

use rankrun_tree::protocol::{HostId, WorldSpec};

use super::bindings::Bindings;
use super::watch::WorldWatch;
use super::wireup::Wireup;
use crate::Event;
use crate::session::run_index::RunIndex;

/// Every world that a launch has started, by number.
#[derive(Default)]
pub(crate) struct Worlds(Vec<WorldState>);

/// What the launcher knows of one `MPI_COMM_WORLD`.
pub(crate) struct WorldState {
    pub(crate) spec: Arc<WorldSpec>,
    pub(super) host_names: HashMap<HostId, Arc<str>>,
    runs: RunIndex,
    pub(super) has_ranks: bool,
    /// Whether every host has ended the world's processes and sent all their output.
    pub(crate) is_done: bool,
    /// Whether some host has yet to confirm an order to stop.
    pub(super) is_stopping: bool,
    pub(super) bindings: Bindings,
    pub(super) wireup: Wireup,
    pub(super) watch: WorldWatch,
}

impl Worlds {
    /// Adds a world, and returns its number.
    pub(crate) fn add(&mut self, spec: Arc<WorldSpec>) -> u32 {
        let names = spec.hosts.iter();
        self.0.push(WorldState {
            host_names: names.map(|(id, name)| (*id, name[..].into())).collect(),
            runs: RunIndex::default(),
            has_ranks: true,
            is_done: false,
            is_stopping: false,
            bindings: Bindings::default(),
            wireup: Wireup::new(spec.world.parent.is_some()),
            watch: WorldWatch::default(),
            spec,
        });
        self.next_number() - 1
    }

    /// The number that the next world will get.
    pub(crate) fn next_number(&self) -> u32 {
        self.0.len() as u32
    }

    /// A world, whether or not it has ended.
    pub(crate) fn get(&self, number: u32) -> Option<&WorldState> {
        self.0.get(number as usize)
    }

    /// A world, unless all its ranks have ended.
    pub(crate) fn get_running(&self, number: u32) -> Option<&WorldState> {
        self.get(number).filter(|world| world.has_ranks)
    }

    /// The worlds that still have ranks, with their numbers.
    pub(crate) fn running(&self) -> impl Iterator<Item = (u32, &WorldState)> {
        self.iter().filter(|(_, world)| world.has_ranks)
    }

    /// The numbers of the worlds that are not [done](WorldState::is_done), and so still take orders.
    pub(crate) fn open(&self) -> impl Iterator<Item = u32> {
        let open = self.iter().filter(|(_, world)| !world.is_done);
        open.map(|(number, _)| number)
    }

    /// The name of `host`, if an open world has ranks there.
    pub(crate) fn name_if_in_use(&self, host: HostId) -> Option<&str> {
        let name = self
            .open()
            .find_map(|world| self[world].host_names.get(&host));
        name.map(|name| &**name)
    }

    /// Notes that the last rank of a world has ended.
    pub(crate) fn note_ranks_ended(&mut self, number: u32) {
        self[number].has_ranks = false;
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &WorldState)> {
        (0..).zip(&self.0)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut WorldState)> {
        (0..).zip(&mut self.0)
    }

    pub(super) fn get_mut(&mut self, number: u32) -> Option<&mut WorldState> {
        self.0.get_mut(number as usize)
    }
}

impl Index<u32> for Worlds {
    type Output = WorldState;

    fn index(&self, number: u32) -> &WorldState {
        &self.0[number as usize]
    }
}

impl IndexMut<u32> for Worlds {
    fn index_mut(&mut self, number: u32) -> &mut WorldState {
        &mut self.0[number as usize]
    }
}

impl WorldState {
    /// An event for each rank in a host's `Report::Started`. `world` is this world's number.
    pub(super) fn start_events(
        &self,
        world: u32,
        host: HostId,
        ranks: Vec<(u32, i32)>,
        files: Vec<OsString>,
    ) -> impl Iterator<Item = Event> {
        let host = self.host_name(host);
        let files: Vec<Arc<Path>> = files.iter().map(|file| Path::new(file).into()).collect();
        ranks.into_iter().map(move |(rank, pid)| {
            let file = (self.runs.run_of(&self.spec, rank))
                .and_then(|run| files.get(run.program as usize));
            Event::Started {
                world,
                rank,
                host: host.clone(),
                pid: pid as u32,
                executable: file.map_or_else(|| Path::new("").into(), Arc::clone),
            }
        })
    }

    pub(super) fn host_name(&self, host: HostId) -> Arc<str> {
        self.host_names.get(&host).cloned().unwrap_or_default()
    }
}
