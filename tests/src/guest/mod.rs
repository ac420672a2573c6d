//! A virtual machine with Debian's kernel, for what this machine's kernel may lack or forbid.
//!
//! QEMU emulates it in software, so it needs neither root nor KVM, and it has no network device.
//! Its files are an initramfs of unpacked Debian packages and a copy of a [`Testbed`]. Scripts go in
//! and results come out over its serial console; `init`, beside this file, has the format.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use crate::workspace::{install, output};
use crate::{Finished, Testbed, cache, repository, require};

/// How long the guest may stay silent. It ends a script by itself before that.
const SILENCE: Duration = Duration::from_secs(300);

/// A running virtual machine with two sockets, each a NUMA node of two cores with two threads.
///
/// | Node | Cores, by their CPUs |
/// |---|---|
/// | 0 | 0-1, 2-3 |
/// | 1 | 4-5, 6-7 |
#[derive(Debug)]
pub struct Guest {
    qemu: Child,
    /// An error is what the console showed before it closed.
    replies: Receiver<Result<Reply, String>>,
}

#[derive(Debug)]
struct Reply {
    finished: Finished,
    left_processes: bool,
}

impl Guest {
    /// Boots a machine of `architecture`, `x86_64` or `aarch64`, that has a copy of `bed` at the same
    /// path. It is `None` if the test must be skipped.
    pub fn boot(bed: &Testbed, architecture: &str) -> Option<Self> {
        let [qemu, kernel, root] =
            ["qemu", "kernel", "guest"].map(|part| cache().join(format!("{part}-{architecture}")));
        let has_all = [&qemu, &kernel, &root].map(|folder| folder.join(".installed").exists());
        require(has_all == [true; 3], "QEMU and a kernel for it")?;

        let init = bed.root().join("init");
        install(&repository().join("tests/src/guest/init"), &init);
        let initramfs = tempfile::NamedTempFile::new().expect("a scratch file");
        pack(&root, bed.root(), initramfs.path());

        let (machine, cpu, console) = match architecture {
            "aarch64" => ("virt", "neoverse-n1", "ttyAMA0"),
            // QEMU's default model has no hardware threads.
            _ => ("pc", "Nehalem", "ttyS0"),
        };
        let mut command = emulator(&qemu, architecture);
        command.args(["-machine", machine, "-cpu", cpu, "-m", "2G"]);
        // On a busy machine, a thread for each CPU would spin while it waits for the others.
        command.args(["-accel", "tcg,thread=single"]);
        command.args(["-smp", "8,sockets=2,cores=2,threads=2"]);
        for (node, cpus) in [(0, "0-3"), (1, "4-7")] {
            let memory = format!("memory-backend-ram,id=m{node},size=1G");
            let node = format!("node,nodeid={node},cpus={cpus},memdev=m{node}");
            command.args(["-object", &memory, "-numa", &node]);
        }
        command.args(["-nodefaults", "-no-user-config", "-no-reboot"]);
        command.args(["-nic", "none", "-display", "none", "-serial", "stdio"]);
        command.arg("-kernel").arg(kernel_image(&kernel));
        command.arg("-initrd").arg(initramfs.path());
        // The timer check fails if this machine is slow to run the guest.
        let options = "quiet panic=-1 no_timer_check mitigations=off cryptomgr.notests";
        let options = format!("{options} console={console} rdinit={}", init.display());
        command.args(["-append", &options]);

        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut qemu = command.process_group(0).spawn().expect("bash runs");
        let mut console = BufReader::new(qemu.stdout.take().expect("a pipe"));
        let (sender, replies) = mpsc::channel();
        thread::spawn(move || {
            loop {
                let reply = read_reply(&mut console);
                let is_last = reply.is_err();
                if sender.send(reply).is_err() || is_last {
                    break;
                }
            }
        });
        let guest = Self { qemu, replies };
        guest.reply();
        Some(guest)
    }

    /// Runs two scripts of busybox's `sh`: `set_up` as root, and then `script` as an ordinary user in the
    /// cgroup `/job/step`. `$job` is the folder of `/job`. The test fails if a process is left behind.
    ///
    /// Each run starts with new cgroups, all CPUs online, and Yama's `ptrace_scope` at 0.
    #[track_caller]
    pub fn run(&mut self, set_up: &str, script: &str) -> Finished {
        let request = format!("{} {}\n{set_up}{script}", set_up.len(), script.len());
        let console = self.qemu.stdin.as_mut().expect("a pipe");
        // If the guest has gone, the reply says why.
        let _ = console.write_all(request.as_bytes());
        let mut reply = self.reply();
        reply.finished.command = format!("# {set_up}\n{script}");
        (reply.finished).check(!reply.left_processes, "no process left behind");
        reply.finished
    }

    #[track_caller]
    fn reply(&self) -> Reply {
        match self.replies.recv_timeout(SILENCE) {
            Ok(Ok(reply)) => reply,
            Ok(Err(console)) => panic!("the guest stopped, and its console showed:\n{console}"),
            Err(error) => panic!("the guest does not answer: {error}"),
        }
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.wait(); // This closes its stdin first.
    }
}

/// Writes an initramfs with the contents of `root`, and with `bed`, a folder in `/tmp`.
fn pack(root: &Path, bed: &Path, initramfs: &Path) {
    let script = r#"pack() { cpio --quiet --create --format=newc --owner=0:0; }
        { cd "$1" && find . | pack && cd / && { echo tmp; find ".$2"; } | pack; } >"$3""#;
    let mut bash = Command::new("bash");
    bash.args(["-o", "pipefail", "-c", script, "pack"]);
    output(bash.args([root, bed, initramfs]));
}

/// The QEMU that is unpacked in `folder`, with its own C library. It is ended when its stdin closes, so
/// it goes even if the test is killed.
fn emulator(folder: &Path, architecture: &str) -> Command {
    let libraries = folder.join("usr/lib/x86_64-linux-gnu");
    let mut command = Command::new("bash");
    command.args(["-c", r#"exec "$@" < <(cat; kill -KILL 0)"#, "qemu"]);
    command.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    command.arg(libraries.join("ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(libraries);
    command.arg(folder.join(format!("usr/bin/qemu-system-{architecture}")));
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        command.arg("-L").arg(folder.join(firmware));
    }
    command
}

fn kernel_image(folder: &Path) -> PathBuf {
    let mut files = fs::read_dir(folder.join("boot")).into_iter().flatten();
    let is_image = |file: &fs::DirEntry| file.file_name().to_string_lossy().starts_with("vmlinuz-");
    let image = files.find_map(|file| file.ok().filter(is_image));
    image.expect("a kernel image").path()
}

fn read_reply(console: &mut impl BufRead) -> Result<Reply, String> {
    let mut shown = String::new();
    let numbers: Vec<usize> = loop {
        let mut line = Vec::new();
        if console.read_until(b'\n', &mut line).unwrap_or(0) == 0 {
            return Err(shown);
        }
        let line = String::from_utf8_lossy(&line);
        shown += &line;
        if let Some((_, numbers)) = line.split_once("@reply ") {
            break numbers.split_whitespace().flat_map(str::parse).collect();
        }
    };
    let [code, left, stdout, stderr] = numbers[..] else {
        return Err(shown);
    };
    let mut streams = Vec::new();
    let _ = (console.take((stdout + stderr) as u64)).read_to_end(&mut streams);
    let (stdout, stderr) = streams.split_at_checked(stdout).ok_or(shown)?;
    Ok(Reply {
        left_processes: left != 0,
        finished: Finished {
            code: code as i32,
            stdout: String::from_utf8_lossy(stdout).into(),
            stdout_bytes: stdout.into(),
            stderr: String::from_utf8_lossy(stderr).into(),
            daemons: 0,
            command: String::new(),
        },
    })
}
