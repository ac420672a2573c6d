//! The entry points of a proxy process: it splits off a keeper, links to its parent and runs a node.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::net::unix::pipe;

use crate::host::Host;
pub use crate::pmix::PMIX_SERVER;
use crate::staging;
use rankrun_process::describe;
use rankrun_process::handoff::HandoffReceiver;
use rankrun_process::keeper::Keeper;
use rankrun_process::make_room_for_descriptors;
use rankrun_process::{descriptors, fork, orphans, threads};
use rankrun_tree::bootstrap;
use rankrun_tree::bootstrap::Starter;
use rankrun_tree::bootstrap::{ForkedProxy, HANDOFF_ARG, HANDOFF_FD, PROXY_FLAG};
use rankrun_tree::link::Link;
use rankrun_tree::node::{Joined, fail, join_parent, run_proxy};
use rankrun_tree::protocol::{LinkFailure, codec};
use rankrun_virtual_hosts::HELPER_FLAG;
use tokio::sync::mpsc::unbounded_channel;

/// Lets this executable be its own proxy: if the process was started as one, serves and exits.
///
/// Call it at the top of `main`. A proxy that finds another thread running exits with an error.
pub fn serve_if_proxy() {
    let mut args = std::env::args_os().skip(1);
    bootstrap::note_can_serve();
    let ours = [PROXY_FLAG, crate::pmix::SERVER_FLAG, HELPER_FLAG];
    let is_ours = |flag: &std::ffi::OsString| ours.iter().any(|known| flag == known);
    let Some(flag) = args.next().filter(is_ours) else {
        return;
    };
    // Every role may fork, change the environment or block signals for the whole process.
    if !fork::is_single_threaded() {
        fail("serve_if_proxy must be called before any thread is started");
    }
    if flag == HELPER_FLAG {
        rankrun_virtual_hosts::run_role(args);
    }
    if flag == crate::pmix::SERVER_FLAG {
        match crate::pmix::serve(args.next().unwrap_or_default().into()) {
            Ok(()) => fork::exit(0),
            Err(error) => fail(&describe(&error)),
        }
    }
    let role = args.next();
    let caller = role
        .as_ref()
        .and_then(|role| bootstrap::run_role(role, args));
    let handoff = role
        .filter(|arg| arg == HANDOFF_ARG)
        .and_then(|_| descriptors::claim_inherited(HANDOFF_FD).ok());
    let link = async || match caller {
        Some(caller) => caller.link().await,
        None => link_on_stdio(),
    };
    serve(link, handoff)
}

/// A proxy for this host that was forked from this process, which saves loading a program.
#[derive(Debug)]
pub struct LocalProxy(ForkedProxy);

impl LocalProxy {
    /// Forks a proxy. It gets ready while the caller goes on, and ends if it is dropped.
    ///
    /// Call it at the top of `main`: it fails if the process has more than one thread.
    pub fn fork() -> io::Result<Self> {
        ForkedProxy::fork(|link, handoff| serve(async || Link::over(link), Some(handoff))).map(Self)
    }
}

impl From<LocalProxy> for ForkedProxy {
    fn from(proxy: LocalProxy) -> Self {
        proxy.0
    }
}

fn link_on_stdio() -> io::Result<Link> {
    let own = |fd: std::os::fd::BorrowedFd<'_>| {
        fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        fd.try_clone_to_owned()
    };
    // These serve sockets as well as pipes, and an sshd may give either.
    let reader = pipe::Receiver::from_owned_fd_unchecked(own(io::stdin().as_fd())?)?;
    let writer = pipe::Sender::from_owned_fd_unchecked(own(io::stdout().as_fd())?)?;
    Ok(Link::new(reader, writer))
}

/// Turns this process into a proxy, whose parent is at the other end of `link`.
fn serve(link: impl AsyncFnOnce() -> io::Result<Link>, handoff: Option<OwnedFd>) -> ! {
    let run = || -> io::Result<()> {
        staging::share_with_keeper();
        let keeper = Keeper::split_off(PMIX_SERVER, staging::remove_copies)?;
        make_room_for_descriptors();
        // Start the first spawn thread while the parent is still preparing the launch.
        threads::warm_up()?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(async {
            if run_node(link().await?, keeper, handoff.map(HandoffReceiver::new)).await? {
                orphans::kill_descendants(PMIX_SERVER);
            }
            staging::remove_copies();
            fork::exit(0)
        })
    };
    fail(&run().err().as_ref().map(describe).unwrap_or_default())
}

/// Runs the node until its link closes. Returns whether the remaining descendants must be killed.
async fn run_node(
    link: Link,
    keeper: Keeper,
    handoff: Option<HandoffReceiver>,
) -> io::Result<bool> {
    let Joined {
        link,
        host: target,
        settings,
        scheduled,
    } = match join_parent(link, bootstrap::dial_parent).await {
        Ok(joined) => joined,
        Err(LinkFailure::Closed) => return Ok(false),
        Err(failure) => return Err(io::Error::other(failure)),
    };
    if let Some(variables) = &scheduled {
        crate::ranks::environment::note_scheduler(variables);
    }
    let (to_parent, outbox) = unbounded_channel();
    let (arrivals, from_parent) = unbounded_channel();
    tokio::spawn(async move {
        let failure = link.run(outbox, |message| _ = arrivals.send(message)).await;
        if let LinkFailure::Junk(_) = failure {
            fail(&failure.to_string());
        }
    });
    #[cfg(feature = "log")]
    if let Some(level) = settings
        .log_level
        .as_ref()
        .and_then(|level| level.parse().ok())
    {
        log_to_stderr(level);
    }
    let span = tracing::info_span!("proxy", host = target.host.name);
    let _entered = span.enter();
    let host = Host::new(target, keeper, handoff)?;
    let send = |message| _ = to_parent.send(codec::encode(message));
    Ok(run_proxy(Starter::inner(settings), host, from_parent, send).await)
}

/// Prints this process's `tracing` events on standard error, down to `level`.
#[cfg(feature = "log")]
pub fn log_to_stderr(level: tracing::Level) {
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false);
    let _ = subscriber.with_writer(io::stderr).try_init();
}
