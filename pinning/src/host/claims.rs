//! Publishes the CPUs to which a launch is bound, and reads those of the user's other launches.
//!
//! A claim is a memfd that holds the launch's name and its CPUs, and an abstract Unix socket whose
//! name gives the process and descriptor of that memfd. Both vanish with their process, so nothing
//! is left to clean up, and nobody ever waits for a claim's holder.
//!
//! Any user can take any abstract name, and can forge whole lines of `/proc/net/unix` with a
//! newline in one. So a name is only a hint: the memfd counts, and only if a process of our own user
//! holds it. Names have a random part, so that nobody can take ours first. The socket does not
//! listen, so nobody can connect or send to it.
//!
//! Claims only improve a binding. A failure to publish or read one is ignored.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::Path,
    process,
};

use nix::{
    fcntl::{OFlag, open},
    sys::{
        socket::{AddressFamily, SockFlag, SockType, UnixAddr, bind, socket},
        stat::Mode,
    },
    unistd::geteuid,
};
use procfs_core::{FromRead, process::Stat};

use super::limits::read;
use super::worlds::WorldEntry;
use crate::model::CpuSet;

/// The memfd's name, and the start of the socket's.
const NAME: &str = "rankrun-cpus";
/// About 50,000 sockets. The limit bounds the delay that another user's sockets can cause.
const MAX_LISTING_BYTES: u64 = 4 << 20;

/// Keeps other launches of this user off some CPUs, until it is dropped or the process ends.
#[derive(Debug, Default)]
pub struct CpuClaim {
    _socket_and_memfd: Option<(OwnedFd, File)>,
    /// Keeps the ranks that the launch itself spawns off those CPUs, and off its GPUs.
    pub(super) world: Option<WorldEntry>,
}

impl CpuClaim {
    pub(super) fn publish(launch: &str, cpus: &CpuSet) -> Self {
        let publish = || -> io::Result<_> {
            let mut memfd = super::ffi::memfd(NAME)?;
            memfd.write_all(format!("{cpus} {launch}\n").as_bytes())?;
            let (family, flags) = (AddressFamily::Unix, SockFlag::SOCK_CLOEXEC);
            let socket = socket(family, SockType::Stream, flags, None)?;
            let (pid, fd) = (process::id(), memfd.as_raw_fd());
            let name = format!("{NAME}/{pid}/{fd}/{:x}", random());
            bind(
                socket.as_raw_fd(),
                &UnixAddr::new_abstract(name.as_bytes())?,
            )?;
            Ok((socket, memfd))
        };
        Self {
            _socket_and_memfd: publish().ok(),
            world: None,
        }
    }
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The CPUs of each claim of this user, except those of `launch` itself and of the launches in
/// whose ranks this process runs: a nested launch is meant to use its rank's CPUs.
pub(super) fn others(launch: &str) -> Vec<CpuSet> {
    // procfs-core rejects the whole table if any user's socket has a newline or a byte that is not
    // UTF-8 in its name.
    let mut listing = Vec::with_capacity(64 << 10);
    let listed = File::open("/proc/net/unix")
        .and_then(|file| file.take(MAX_LISTING_BYTES).read_to_end(&mut listing));
    if listed.is_err() {
        return Vec::new();
    }
    let hint = |text: &str| {
        let mut fields = text.split('/').map(str::parse::<u32>);
        Some((fields.next()?.ok()?, fields.next()?.ok()?))
    };
    let (listing, start) = (String::from_utf8_lossy(&listing), format!("@{NAME}/"));
    let hints: BTreeSet<_> = listing.split(&start).skip(1).filter_map(hint).collect();
    let mut claims = Vec::from_iter(hints.into_iter().filter_map(|(pid, fd)| {
        let text = read_memfd(pid, fd)?;
        let (cpus, holder) = text.strip_suffix('\n')?.split_once(' ')?;
        (holder != launch).then_some((pid, cpus.parse().ok()?))
    }));
    if !claims.is_empty() {
        let parent_id = std::os::unix::process::parent_id();
        let ancestors = Vec::from_iter(std::iter::successors(Some(parent_id), parent));
        claims.retain(|(pid, _)| !ancestors.contains(pid));
    }
    claims.into_iter().map(|(_, cpus)| cpus).collect()
}

/// `None` unless the descriptor is a claim's memfd in a process of our own user.
fn read_memfd(pid: u32, fd: u32) -> Option<String> {
    let link = format!("/proc/{pid}/fd/{fd}");
    let is_ours = |file: fs::Metadata| file.uid() == geteuid().as_raw();
    if !is_ours(fs::symlink_metadata(&link).ok()?) {
        return None;
    }
    // The number may be reused for a pipe at any moment, so pin the file before looking at it.
    let pinned = open(
        link.as_str(),
        OFlag::O_PATH | OFlag::O_CLOEXEC,
        Mode::empty(),
    )
    .ok()?;
    let link = format!("/proc/self/fd/{}", pinned.as_raw_fd());
    let target = fs::read_link(&link).ok()?;
    let is_claim = target.to_str()?.trim_end_matches(" (deleted)") == format!("/memfd:{NAME}");
    // A set-user-ID program's descriptors belong to root, whoever made the file.
    (is_claim && is_ours(fs::metadata(&link).ok()?)).then(|| read(Path::new(&link)))?
}

fn parent(pid: &u32) -> Option<u32> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    stat.ppid.try_into().ok()
}
