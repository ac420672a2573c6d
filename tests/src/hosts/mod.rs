//! Test hosts: Docker containers or sets of namespaces, behind one interface.
//!
//! Each has its own name, address, processes, `/run` and `/dev/shm`, and runs `testhost`, which
//! serves logins until its stdin closes. That stdin is a pipe from the test, so the hosts go even
//! if the test is killed. Their network reaches nothing but each other, and the files that they
//! see in `/etc` are mounts that this machine does not see.

mod etc;
mod network;

use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, LazyLock};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::workspace::output;
use crate::{Process, Testbed, cache, repository, require};
use network::Switch;

/// The user and group id of `tester`. On this machine it is `nobody`'s.
pub(crate) const TESTER: u32 = 65534;

/// Which hosts a [`Testbed`] is to have.
#[derive(Clone, Debug)]
#[must_use = "call `start`"]
pub struct Hosts {
    names: Vec<String>,
    docker: bool,
    stand_in: bool,
    only_first_logs_in: bool,
}

impl Hosts {
    /// The hosts `a`, `b`, `c` and so on; or, if there are more than 26, `n001`, `n002` and so on.
    pub fn new(count: usize) -> Self {
        match count {
            ..=26 => Self::named(('a'..='z').take(count)),
            _ => Self::named((1..=count).map(|number| format!("n{number:03}"))),
        }
    }

    /// Hosts with these names, of the kind that `RANKRUN_TESTS_HOSTS` names.
    pub fn named(names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let docker = match std::env::var("RANKRUN_TESTS_HOSTS").as_deref() {
            Ok("docker") => true,
            Ok("namespaces") | Err(_) => false,
            Ok(other) => panic!("RANKRUN_TESTS_HOSTS is {other}, not docker or namespaces"),
        };
        Self {
            names: names.into_iter().map(Into::into).collect(),
            docker,
            stand_in: false,
            only_first_logs_in: false,
        }
    }

    /// Makes them containers, whatever the variable says.
    pub fn docker(mut self) -> Self {
        self.docker = true;
        self
    }

    /// Makes them namespaces whose `ssh` is a stand-in without a handshake, for large host counts.
    /// As under sshd, the command gets a new session, a login's environment, its home and bash.
    pub fn stand_in(mut self) -> Self {
        self.docker = false;
        self.stand_in = true;
        self
    }

    /// Refuses logins from every host but the first.
    pub fn only_first_logs_in(mut self) -> Self {
        self.only_first_logs_in = true;
        self
    }

    /// Starts them. It is `None` if the test must be skipped.
    pub fn start(self) -> Option<Testbed> {
        require(nix::unistd::geteuid().is_root(), "root")?;
        require(std::path::Path::new("/usr/sbin/sshd").exists(), "sshd")?;
        let image = if self.docker {
            Some(docker_image()?)
        } else {
            None
        };

        let mut bed = Testbed::local();
        let mounts = etc::write(&self, &bed);
        let switch = Arc::new(Switch::start());
        for (index, name) in self.names.iter().enumerate() {
            let scratch = bed.root().file_name()?.display();
            let container = image.map(|_| format!("{scratch}-{name}"));
            let mut command = match image.zip(container.as_deref()) {
                Some((image, container)) => docker_run(&bed, name, container, image, &mounts),
                None => unshare(&bed, name, &mounts),
            };
            bed.hosts.push(TestHost {
                name: name.clone(),
                address: network::address(index),
                container,
                server: None,
                holder: Holder::start(&mut command),
                _switch: Arc::clone(&switch),
            });
        }
        let logins = bed.etc_ssh().join("logins");
        for host in &mut bed.hosts {
            host.wait_until_up(logins.join(&host.name));
        }
        switch.connect(&bed.hosts);
        Some(bed)
    }
}

/// The image that Docker hosts run, built on first use. It is `None` if the test must be skipped.
pub fn docker_image() -> Option<&'static str> {
    static IMAGE: LazyLock<Option<String>> = LazyLock::new(|| {
        let info = Command::new("docker").arg("info").output();
        info.is_ok_and(|info| info.status.success())
            .then(|| output(&mut Command::new(repository().join("scripts/host-image"))))
    });
    require(IMAGE.is_some(), "a running Docker")?;
    IMAGE.as_deref()
}

/// A shell is process 1 of a host, because it reaps orphans while it waits.
const INIT: [&str; 4] = ["sh", "-c", "\"$@\"; exit", "init"];

fn unshare(bed: &Testbed, name: &str, mounts: &[[PathBuf; 2]]) -> Command {
    let mut command = Command::new("env");
    command.args(["--default-signal", "unshare", "--net", "--uts", "--ipc"]);
    command
        .args(["--pid", "--kill-child", "--mount-proc"])
        .args(INIT);
    command.arg(bed.bin().join("testhost"));
    command.args(["--become", name]).args(mounts.as_flattened());
    command
}

fn docker_run(
    bed: &Testbed,
    name: &str,
    container: &str,
    image: &str,
    mounts: &[[PathBuf; 2]],
) -> Command {
    let mut command = Command::new("docker");
    command.args([
        "run",
        "--rm",
        "--interactive",
        "--network=none",
        "--tmpfs=/run",
    ]);
    // MPI libraries share memory within a host, through files and by reading each other's.
    command.args(["--shm-size=4g", "--cap-add=SYS_PTRACE"]);
    command.args(["--name", container, "--hostname", name]);
    for [from, to] in mounts {
        command.arg(format!("--volume={}:{}", from.display(), to.display()));
    }
    command.arg(format!("--volume={0}:{0}", bed.root().display()));
    for folder in [&cache(), repository()] {
        command.arg(format!("--volume={0}:{0}:ro", folder.display()));
    }
    command.arg(image).args(INIT);
    command.arg(bed.bin().join("testhost")).arg("--serve");
    command
}

#[derive(Debug)]
pub(crate) struct TestHost {
    pub(crate) name: String,
    pub(crate) address: Ipv4Addr,
    pub(crate) container: Option<String>,
    /// Its `testhost`, once it is up.
    server: Option<Process>,
    holder: Holder,
    _switch: Arc<Switch>,
}

impl TestHost {
    fn wait_until_up(&mut self, socket: PathBuf) {
        self.holder.wait_until_ready();
        // The kernel gives the server's id as this machine knows it.
        let socket = UnixStream::connect(socket).expect("the host serves logins");
        let server = getsockopt(&socket, PeerCredentials).expect("a connected socket");
        self.server = Process::find(server.pid().cast_unsigned());
    }

    /// Tells the host to stop, without waiting.
    pub(crate) fn shut_down(&mut self) {
        self.holder.0.stdin = None;
    }

    fn server(&self) -> &Process {
        self.server.as_ref().expect("the host is up")
    }

    /// A process whose namespaces are the host's.
    pub(crate) fn pid(&self) -> u32 {
        self.server().pid
    }

    /// Whether `process` is on this host, and is not part of the host itself.
    pub(crate) fn runs(&self, process: &Process) -> bool {
        let server = self.server();
        process.namespace == server.namespace && ![server.pid, server.parent].contains(&process.pid)
    }

    /// Runs `ip` commands, one a line, on its network.
    pub(crate) fn ip(&self, commands: &str) {
        network::ip(self.pid(), commands);
    }
}

/// A child that prints a line when it is ready, and ends when its stdin closes.
#[derive(Debug)]
struct Holder(Child);

impl Holder {
    fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = command.current_dir("/").process_group(0).spawn();
        Self(child.unwrap_or_else(|error| panic!("{command:?}: {error}")))
    }

    fn wait_until_ready(&mut self) {
        let stdout = self.0.stdout.as_mut().expect("a pipe");
        let line = BufReader::new(stdout).lines().next();
        assert!(
            line.is_some(),
            "a test host did not start; its reason is on stderr"
        );
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        let _ = self.0.wait(); // This closes its stdin first.
    }
}
