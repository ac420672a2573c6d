//! The test hosts' names, users and ssh set-up: files in the scratch directory that are mounted
//! over the hosts' `/etc`.
//!
//! One throwaway key is every host's and every user's. Host keys are checked strictly.

use std::fmt::Write;
use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::PathBuf;
use std::process::Command;

use super::{Hosts, TESTER, network};
use crate::Testbed;
use crate::workspace::output;

/// The default key exchange costs several times the CPU, which all hosts share here.
const SSH_CONFIG: &str = "\
IdentityFile /etc/ssh/key-%u
UserKnownHostsFile /dev/null
KexAlgorithms curve25519-sha256
";

/// `StrictModes` would refuse a home under `/tmp`.
const SSHD_CONFIG: &str = "\
HostKey /etc/ssh/key-root
AuthorizedKeysFile /etc/ssh/authorized_keys
StrictModes no
";

/// Writes the files, and returns each with the place to mount it.
pub(super) fn write(hosts: &Hosts, bed: &Testbed) -> Vec<[PathBuf; 2]> {
    let (etc, ssh) = (bed.root().join("etc"), bed.etc_ssh());
    fs::create_dir_all(ssh.join("logins")).expect("a scratch directory");

    let mut names = String::from("127.0.0.1 localhost\n::1 localhost\n");
    for (index, name) in hosts.names.iter().enumerate() {
        let address = network::address(index).to_string();
        let _ = writeln!(names, "{address} {name} {name}.test");
        for alias in [address, format!("{name}.test")] {
            symlink(name, ssh.join("logins").join(alias)).expect("distinct host names");
        }
    }
    bed.write(etc.join("hosts"), names);

    let home = bed.home();
    let users = format!(
        "root:*:0:0::{0}:/bin/bash\ntester:*:{TESTER}:{TESTER}::{0}:/bin/bash\n\
         sshd:*:100:{TESTER}::/run/sshd:/usr/sbin/nologin\n",
        home.display()
    );
    bed.write(etc.join("passwd"), users);
    bed.write(etc.join("shadow"), "root:*:::::::\ntester:*:::::::\n");

    let mut keygen = Command::new("ssh-keygen");
    output(
        keygen
            .args(["-t", "ed25519", "-N", "", "-f"])
            .arg(ssh.join("key-root")),
    );
    fs::copy(ssh.join("key-root"), ssh.join("key-tester")).expect("a new key");
    chown(ssh.join("key-tester"), Some(TESTER), None).expect("root may chown");
    let key = bed.read(ssh.join("key-root.pub"));
    let mut from = String::from("*");
    if hosts.only_first_logs_in {
        from = network::address(0).to_string();
        bed.write(ssh.join("only-from"), &hosts.names[0]); // For the stand-in.
    }
    bed.write(
        ssh.join("authorized_keys"),
        format!("from=\"{from}\" {key}"),
    );
    bed.write(ssh.join("ssh_known_hosts"), format!("* {key}"));
    bed.write(ssh.join("ssh_config"), SSH_CONFIG);
    bed.write(ssh.join("sshd_config"), SSHD_CONFIG);

    let files = ["hosts", "passwd", "shadow", "ssh"].into_iter();
    let mounts = files.map(|file| [etc.join(file), PathBuf::from("/etc").join(file)]);
    let stand_in = [bed.bin().join("testhost"), "/usr/bin/ssh".into()];
    mounts.chain(hosts.stand_in.then_some(stand_in)).collect()
}
