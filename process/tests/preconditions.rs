//! The safe wrappers refuse the calls that would be unsound.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use rankrun_process::children::Child;
use rankrun_process::spawn::{Command, Signals, c_string};
use rankrun_process::{Status, descriptors, fork, threads};

fn spawn(args: &[&str]) -> Result<Child, Errno> {
    let (stdin, stdout) = (File::open("/dev/null").unwrap(), std::io::stdout());
    let command = Command {
        path: c"/bin/sh",
        args: &args.iter().map(c_string).collect::<Vec<_>>(),
        env: &[],
        stdio: [stdout.as_fd(), stdin.as_fd(), stdout.as_fd()],
        extra: None,
        directory: None,
        umask: None,
        limits: &[],
        signals: &Signals::ignoring(&[]),
        cpus: None,
        memory: None,
        traceable: false,
        starts_stopped: false,
        controls_terminal: false,
    };
    Child::new(|| command.spawn().map_err(|(_, errno)| errno))
}

async fn spawn_on_pool(args: &'static [&str]) -> Result<Child, Errno> {
    let (done, result) = tokio::sync::oneshot::channel();
    threads::run(move || drop(done.send(spawn(args)))).unwrap();
    result.await.unwrap()
}

#[tokio::test]
async fn spawning_needs_a_spawn_thread_and_a_program_name() {
    assert_eq!(spawn(&["sh", "-c", ":"]).unwrap_err(), Errno::EINVAL);
    assert_eq!(spawn_on_pool(&[]).await.unwrap_err(), Errno::EINVAL);
}

#[tokio::test]
async fn a_standard_stream_can_be_passed_under_another_number() {
    let args = &["sh", "-c", "test /proc/$$/fd/0 -ef /proc/$$/fd/2"];
    let child = spawn_on_pool(args).await.unwrap();
    assert_eq!(child.wait().await.0, Some(Status::Exited(0)));
}

#[test]
fn forking_beside_another_thread_fails() {
    assert!(std::thread::spawn(fork::fork).join().unwrap().is_err());
}

#[test]
fn a_descriptor_opened_here_does_not_count_as_inherited() {
    let file = File::open("/dev/null").unwrap();
    assert!(descriptors::claim_inherited(file.as_raw_fd()).is_err());
    assert!(descriptors::duplicate_inherited(-1).is_err());
}
