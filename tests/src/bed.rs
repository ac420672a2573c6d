//! What one test runs in: a scratch directory, the programs under test and, perhaps, hosts.
//!
//! The directory has the same path on every host, as on a cluster's shared file system. Dropping
//! the testbed, in a panic too, removes the hosts and the directory.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicUsize;

use rankrun_virtual_hosts::{Fault, RunningHosts};
use tempfile::TempDir;

use crate::Running;
use crate::hosts::TestHost;
use crate::workspace::{binaries, install, output};
use crate::{Hosts, Mpi, Process, Run};

/// A scratch directory to run commands in, on this machine or on test hosts.
#[derive(Debug)]
pub struct Testbed {
    /// Declared before `root`, so that the hosts are dropped before their files are removed.
    pub(crate) running: Option<RunningHosts>,
    pub(crate) hosts: Vec<TestHost>,
    /// How many runs have started and not finished.
    pub(crate) runs: AtomicUsize,
    root: TempDir,
}

impl Testbed {
    /// A testbed whose commands run on this machine.
    pub fn local() -> Self {
        let root = tempfile::Builder::new()
            .prefix("rankrun-test-")
            .permissions(Permissions::from_mode(0o755))
            .tempdir_in("/tmp")
            .expect("a scratch directory");
        for folder in ["bin", "home", "work"] {
            fs::create_dir(root.path().join(folder)).expect("a scratch directory");
        }
        for name in ["rankrun", "rank", "testhost"] {
            install(&binaries().join(name), &root.path().join("bin").join(name));
        }
        Self {
            running: None,
            hosts: Vec::new(),
            runs: AtomicUsize::new(0),
            root,
        }
    }

    /// A testbed with the hosts `a`, `b`, `c` and so on, each with a real sshd. Commands run on
    /// `a`. It is `None` if the test must be skipped. [`Hosts`] has more choices.
    pub fn hosts(count: usize) -> Option<Self> {
        Hosts::new(count).start()
    }

    /// `rankrun` with `args`, which are split into words as a shell would, but not expanded.
    pub fn rankrun(&self, args: &str) -> Run<'_> {
        let words = shlex::split(args).unwrap_or_else(|| panic!("unbalanced quotes: {args}"));
        self.command("rankrun").args(words)
    }

    /// A bash script, with `pipefail`.
    pub fn sh(&self, script: &str) -> Run<'_> {
        self.command("bash")
            .args(["--norc", "-o", "pipefail", "-c", script])
    }

    /// Any program.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Run<'_> {
        Run::new(self).arg(program)
    }

    /// The directory in which commands run.
    pub fn dir(&self) -> PathBuf {
        self.root().join("work")
    }

    /// The folder that comes first on a command's `PATH`. It is not on a login's `PATH`.
    pub fn bin(&self) -> PathBuf {
        self.root().join("bin")
    }

    /// Every user's home, on every host. A login reads `.bashrc` there.
    pub fn home(&self) -> PathBuf {
        self.root().join("home")
    }

    /// What the hosts have as `/etc/ssh`: `ssh_config`, `sshd_config`, `ssh_known_hosts` and
    /// `authorized_keys`, all read anew for each login. A host drops the next connection to its sshd
    /// if it finds a file `drop-HOST` there, and removes the file.
    pub fn etc_ssh(&self) -> PathBuf {
        self.root().join("etc/ssh")
    }

    pub(crate) fn root(&self) -> &Path {
        self.root.path()
    }

    /// Writes a file, relative to [`dir`](Self::dir), and returns its full path.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.dir().join(name);
        fs::create_dir_all(path.parent().expect("a folder")).expect("a folder");
        fs::write(&path, contents).expect("a writable file");
        path
    }

    /// Reads a file, relative to [`dir`](Self::dir).
    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        let path = self.dir().join(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
    }

    /// Puts a bash script on `PATH`, and returns its full path.
    pub fn script(&self, name: &str, body: &str) -> PathBuf {
        let draft = self.write(self.root().join("draft"), format!("#!/bin/bash\n{body}\n"));
        let path = self.bin().join(name);
        // Another process writes the file that is run, for the reason given at `install`.
        output(Command::new("install").args([&draft, &path]));
        path
    }

    /// Makes every attempt to run the script `name` block, as on a hung file system, until a file
    /// `go` appears. It takes a write lease, which the kernel breaks after 45 s.
    pub fn block_loading(&self, name: &str) -> Running<'_> {
        let hold = r#"$SIG{IO} = "IGNORE"; open F, shift and fcntl F, 1024, 1 or die $!; $| = 1;
            print "held"; select undef, undef, undef, .01 until -e "go""#;
        let holder = self
            .command("perl")
            .args(["-e", hold, &format!("../bin/{name}")])
            .start();
        holder.wait_for("held", 1);
        holder
    }

    /// Compiles `source`, a file of `tests/programs` or `examples`, and returns its path from
    /// [`dir`](Self::dir), such as `./hello-mpich4`. It is `None` if the test must be skipped.
    pub fn compile(&self, mpi: Mpi, source: &str) -> Option<String> {
        self.install_program(mpi.compile(source, &[])?)
    }

    /// As [`compile`](Self::compile), for a program that calls `MPI_Finalize` on several hosts. MPICH
    /// 4.0 can hang there under any launcher, so its program is linked with `mpich4_finalize.c`.
    pub fn compile_with_mpich4_finalize_stub(&self, mpi: Mpi, source: &str) -> Option<String> {
        let stub = (mpi == Mpi::Mpich4).then_some("mpich4_finalize.c");
        self.install_program(mpi.compile(source, stub.as_slice())?)
    }

    fn install_program(&self, program: PathBuf) -> Option<String> {
        let name = Path::new(".").join(program.file_name()?);
        install(&program, &self.dir().join(&name));
        Some(name.display().to_string())
    }

    /// The hosts' names, in order. Each also answers to `NAME.test`.
    pub fn names(&self) -> Vec<&str> {
        self.hosts.iter().map(|host| &*host.name).collect()
    }

    /// A host's address.
    pub fn address(&self, host: &str) -> std::net::Ipv4Addr {
        self.host(host).address
    }

    /// What runs on a host, besides the host itself.
    pub fn processes_on(&self, host: &str) -> Vec<Process> {
        let host = self.host(host);
        Process::all()
            .filter(|process| host.runs(process))
            .collect()
    }

    /// Takes a host off the network, so that its peers hear nothing more. The ssh stand-in does not use
    /// the network.
    pub fn cut_off(&self, host: &str) {
        self.inject(Fault::Cut, host);
    }

    /// Kills, pauses or cuts off a host.
    #[track_caller]
    pub fn inject(&self, fault: Fault, host: &str) {
        self.running().inject(fault, host).expect("a test host");
    }

    /// Undoes a pause and a cut.
    #[track_caller]
    pub fn restore(&self, host: &str) {
        self.running().restore(host).expect("a live test host");
    }

    /// Gives two hosts a second network, for which each gets an `interface` with no address.
    pub fn connect(&self, hosts: [&str; 2], interface: &str) {
        let [one, other] = hosts.map(|host| format!("{interface} netns {}", self.host(host).pid));
        let add = format!("ip link add {one} type veth peer name {other}");
        self.sh(&add).outside().run().success();
    }

    #[track_caller]
    fn running(&self) -> &RunningHosts {
        self.running.as_ref().expect("a testbed with hosts")
    }

    #[track_caller]
    pub(crate) fn host(&self, name: &str) -> &TestHost {
        let host = self.hosts.iter().find(|host| host.name == name);
        host.unwrap_or_else(|| panic!("there is no test host {name}"))
    }
}
