//! The test hosts' users and ssh set-up: files in the scratch directory that are mounted
//! over the hosts' `/etc`.
//!
//! One throwaway key is every host's and every user's. Host keys are checked strictly.

use std::fs;
use std::os::unix::fs::{chown, symlink};
use std::path::Path;
use std::process::Command;

use rankrun_virtual_hosts::VirtualHosts;

use super::{Hosts, TESTER};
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

/// Writes the files that need no host's address, and has `virtual_hosts` mount them.
pub(super) fn mount(hosts: &Hosts, bed: &Testbed, virtual_hosts: &mut VirtualHosts) {
    let (etc, ssh) = (bed.root().join("etc"), bed.etc_ssh());
    fs::create_dir_all(ssh.join("logins")).expect("a scratch directory");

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
    bed.write(ssh.join("ssh_known_hosts"), format!("* {key}"));
    bed.write(ssh.join("ssh_config"), SSH_CONFIG);
    bed.write(ssh.join("sshd_config"), SSHD_CONFIG);

    for file in ["passwd", "shadow", "ssh"] {
        virtual_hosts.bind(etc.join(file), Path::new("/etc").join(file));
    }
    if hosts.stand_in {
        virtual_hosts.bind(bed.bin().join("testhost"), "/usr/bin/ssh");
    }
}

/// Writes which hosts may log in, and the other names by which the stand-in finds a host.
pub(super) fn write_logins(hosts: &Hosts, bed: &Testbed) {
    let ssh = bed.etc_ssh();
    for host in &bed.hosts {
        for alias in [host.address.to_string(), format!("{}.test", host.name)] {
            symlink(&host.name, ssh.join("logins").join(alias)).expect("distinct host names");
        }
    }
    let mut from = String::from("*");
    if hosts.only_first_logs_in {
        from = bed.hosts[0].address.to_string();
        bed.write(ssh.join("only-from"), &hosts.names[0]); // For the stand-in.
    }
    let key = bed.read(ssh.join("key-root.pub"));
    bed.write(
        ssh.join("authorized_keys"),
        format!("from=\"{from}\" {key}"),
    );
}
