//! Test hosts: rankrun's own virtual hosts, as namespaces or Docker containers, with logins added.
//!
//! Each has its own `/run`, and runs `testhost`, which serves logins. The users and the ssh set-up
//! that they see in `/etc` are mounts that this machine does not see.

mod etc;

use std::io::{BufRead, BufReader};
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;

use rankrun_virtual_hosts::{Image, NAMESPACE_HOST_VARIABLE, RunningHosts, VirtualHosts};

use crate::workspace::output;
use crate::{Process, Testbed, cache, repository, require};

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
        require(Path::new("/usr/sbin/sshd").exists(), "sshd")?;
        let mut bed = Testbed::local();
        let mut hosts = VirtualHosts::named(&self.names);
        hosts.domain("test").tmpfs("/run");
        if self.docker {
            hosts.image(Image::new(docker_image()?).runtime("docker"));
            for folder in [bed.root(), &cache(), repository()] {
                hosts.bind(folder, folder);
            }
        }
        etc::mount(&self, &bed, &mut hosts);
        let running = hosts.start(&bed.bin().join("rankrun"));
        let running = running.unwrap_or_else(|error| panic!("{error}"));

        let start = |name: &String| TestHost::start(&bed, &running, name);
        bed.hosts = self.names.iter().map(start).collect();
        bed.running = Some(running);
        etc::write_logins(&self, &bed);
        bed.hosts.iter_mut().for_each(TestHost::wait_until_up);
        let processes = Vec::from_iter(Process::all());
        for host in &mut bed.hosts {
            let own = processes.iter().filter(|process| host.runs(process));
            host.own_processes = own.map(|process| process.pid).collect();
        }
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

#[derive(Debug)]
pub(crate) struct TestHost {
    pub(crate) name: String,
    pub(crate) address: Ipv4Addr,
    /// Its process 1, whose namespaces are the host's.
    pub(crate) pid: u32,
    namespace: Option<PathBuf>,
    /// The processes that it has before any test uses it.
    own_processes: Vec<u32>,
    /// The command that runs its `testhost`, which prints a line when it is ready.
    server: Child,
}

impl TestHost {
    fn start(bed: &Testbed, hosts: &RunningHosts, name: &str) -> Self {
        let pid = hosts.pid(name).expect("the host has a process 1");
        let enter = hosts.command(name).expect("the host has no fault");
        let mut command = Command::new(&enter[0]);
        command.args(&enter[1..]).current_dir("/").process_group(0);
        // rankrun is to take these for real hosts.
        command.args(["env", "--default-signal", "-u", NAMESPACE_HOST_VARIABLE]);
        command.arg(bed.bin().join("testhost")).arg("--serve");
        let server = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        Self {
            name: name.into(),
            address: hosts.address(name).expect("the host has an address"),
            pid,
            namespace: Process::find(pid).expect("the host is up").namespace,
            own_processes: Vec::new(),
            server: server.unwrap_or_else(|error| panic!("{command:?}: {error}")),
        }
    }

    fn wait_until_up(&mut self) {
        let stdout = self.server.stdout.take().expect("a pipe");
        assert!(
            BufReader::new(stdout).lines().next().is_some(),
            "a test host did not start; its reason is on stderr"
        );
    }

    /// Whether `process` is on this host, and is not part of the host itself.
    pub(crate) fn runs(&self, process: &Process) -> bool {
        process.namespace == self.namespace && !self.own_processes.contains(&process.pid)
    }
}

impl Drop for TestHost {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}
