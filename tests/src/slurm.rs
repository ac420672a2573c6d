//! A real Slurm on test hosts. Its daemons run inside the hosts, on a configuration and a key made
//! for the one testbed.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::{Running, Testbed, require};

/// The daemons of a cluster that has all the hosts of a testbed. Dropping it ends them.
#[derive(Debug)]
pub struct SlurmCluster<'bed> {
    /// The file for `SLURM_CONF`.
    pub configuration: PathBuf,
    _daemons: Vec<Running<'bed>>,
}

impl<'bed> SlurmCluster<'bed> {
    /// `None` if Slurm is not installed, and the test must be skipped.
    #[must_use]
    pub fn require() -> Option<()> {
        let is_installed = |name: &&str| Path::new("/usr/sbin").join(name).exists();
        let daemons = ["slurmctld", "slurmd", "munged"];
        require(daemons.iter().all(is_installed), "Slurm")
    }

    /// Starts it, and waits until its hosts are idle. `settings` are further lines of `slurm.conf`,
    /// which must describe the hosts.
    pub fn start(bed: &'bed Testbed, settings: &str) -> Self {
        let (home, hosts) = (bed.home().display().to_string(), bed.names());
        let text = format!(
            "ClusterName=test
            SlurmctldHost={}
            SlurmUser=root
            AuthInfo=socket={home}/munge
            StateSaveLocation=/run/state
            SlurmdSpoolDir=/run/spool
            ProctrackType=proctrack/linuxproc
            SelectType=select/cons_tres
            SelectTypeParameters=CR_Core
            SchedulerParameters=batch_sched_delay=0,bf_interval=1
            MailProg=/bin/true
            PartitionName=all Nodes=ALL Default=YES
            {settings}",
            hosts[0]
        );
        let configuration = bed.write(bed.home().join("slurm.conf"), text);
        let key = bed.write(bed.home().join("key"), home.repeat(2));
        fs::set_permissions(key, Permissions::from_mode(0o600)).expect("a scratch file");

        let sh = |script: &str| bed.sh(script).env("SLURM_CONF", &configuration);
        let munge = "exec munged --foreground --force --socket ~/munge --key-file ~/key \
            --pid-file /run/munge.pid --seed-file /run/munge.seed";
        let mut daemons = vec![sh(munge).start()];
        daemons[0].wait_until("munge listens", || bed.home().join("munge").exists());
        daemons.push(sh("exec slurmctld -D").start());
        daemons[1].wait_until("slurmctld listens", || {
            sh("ss -Htln | grep -q :6817").run().code == 0
        });
        let slurmd = |host: &&str| sh("exec slurmd -D").on(host).start();
        daemons.extend(hosts.iter().map(slurmd));
        daemons[1].wait_until("the hosts are idle", || {
            sh("sinfo -ho '%t %D'").run().stdout == format!("idle {}\n", hosts.len())
        });
        Self {
            configuration,
            _daemons: daemons,
        }
    }
}
