//! The subjects of a benchmark (rankrun, a peer or the floor), and each one's command line for a row.
//!
//! A peer gets the flags that it needs to run the job at all, and otherwise its defaults.

use std::path::{Path, PathBuf};

use rankrun_tests::{Mpi, Testbed};

use crate::rows::{INPUT, Place, Row, Work};
use crate::{embedder, floor, scheduler};

/// The MPI libraries whose launchers are timed.
pub(crate) const PEERS: [Mpi; 6] = [
    Mpi::Mpich4,
    Mpi::Mpich5,
    Mpi::Intel,
    Mpi::Mvapich,
    Mpi::OpenMpi4,
    Mpi::OpenMpi5,
];

/// Those, and `srun`.
pub(crate) const LAUNCHERS: [Mpi; 7] = {
    let [a, b, c, d, e, f] = PEERS;
    [a, b, c, d, e, f, Mpi::SlurmPmi2]
};

/// One column of the table.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    Rankrun,
    /// Another build of rankrun, to see what a change does.
    Baseline(&'static Path),
    Peer(Mpi),
    /// `sbcast` under Slurm, and otherwise one `scp` for each host at once.
    Copier,
    Torchrun,
    Floor,
}

impl Subject {
    pub(crate) fn title(self) -> &'static str {
        match self {
            Self::Rankrun => "rankrun",
            Self::Baseline(_) => "Baseline",
            Self::Peer(Mpi::Mpich4) => "Hydra 4",
            Self::Peer(Mpi::Mpich5) => "Hydra 5",
            Self::Peer(Mpi::Intel) => "Intel",
            Self::Peer(Mpi::Mvapich) => "MVAPICH",
            Self::Peer(Mpi::OpenMpi4) => "Open MPI 4",
            Self::Peer(Mpi::OpenMpi5) => "Open MPI 5",
            Self::Peer(Mpi::SlurmPmi2) => "srun",
            Self::Torchrun => "torchrun",
            Self::Copier => "sbcast, or scp",
            Self::Floor => "Floor",
        }
    }

    /// The library whose environment it needs.
    pub(crate) fn library(self) -> Option<Mpi> {
        match self {
            Self::Peer(mpi) => Some(mpi),
            _ => None,
        }
    }

    pub(crate) fn launcher(self, bed: &Testbed) -> PathBuf {
        match self {
            Self::Peer(mpi) => mpi.launcher(),
            Self::Baseline(path) => path.into(),
            _ => bed.bin().join("rankrun"),
        }
    }

    /// A command that runs its further arguments, once it has arranged their input, or has brought up
    /// what this subject keeps between launches and launched once.
    pub(crate) fn wrapper(self, row: &Row, bed: &Testbed) -> Vec<String> {
        if let Some(inside_job) = scheduler::wrapper(row) {
            return inside_job;
        }
        let hosts = bed
            .names()
            .get(1..)
            .map_or("localhost".into(), |hosts| hosts.join(","));
        let first = self.launch(row, bed).join(" ") + " /bin/true";
        let script = match self {
            _ if row.work == Work::Input => format!(r#"head -c {INPUT} /dev/zero | "$@""#),
            _ if row.work != Work::Again => return Vec::new(),
            Self::Rankrun | Self::Baseline(_) => format!(
                r#"exec {} --pool -hosts {hosts} sh -c '{first} && exec "$@"' sh "$@""#,
                self.launcher(bed).display()
            ),
            Self::Peer(mpi @ Mpi::OpenMpi5) => format!(
                r#"export TMPDIR=$(mktemp -d -p "$PWD"); rm -f uri said
                {}/bin/prte --allow-run-as-root --report-uri uri > said &
                until grep -qs "DVM ready" said; do sleep .05; done
                timeout 10 {first}; exec "$@""#,
                mpi.prefix().display()
            ),
            _ => return Vec::new(),
        };
        ["sh", "-c", &script, "sh"].map(String::from).into()
    }

    /// The launcher and its flags inside a scheduler's job, from which it takes the hosts.
    fn in_job(self, hosts: usize, row: &Row) -> (PathBuf, String) {
        let size = hosts * row.ranks;
        match self {
            // The least that Slurm takes to start anything on every host.
            Self::Floor | Self::Copier => (
                Mpi::SlurmPmi2.launcher(),
                format!("--ntasks-per-node=1 -n {hosts}"),
            ),
            Self::Peer(mpi @ Mpi::SlurmPmi2) if row.work == Work::Exchange => {
                (mpi.launcher(), format!("--mpi=pmi2 -n {size}"))
            }
            Self::Peer(mpi @ (Mpi::OpenMpi4 | Mpi::OpenMpi5)) => (
                mpi.launcher(),
                format!("--allow-run-as-root --bind-to none -n {size}"),
            ),
            Self::Peer(mpi) => (mpi.launcher(), format!("-n {size}")),
            Self::Baseline(path) => (path.into(), format!("-n {size}")),
            Self::Torchrun => unreachable!("torchrun has no row inside a job"),
            Self::Rankrun => (
                rankrun_tests::binaries().join("rankrun"),
                format!("-n {size}"),
            ),
        }
    }

    /// The command line, up to the program.
    pub(crate) fn launch(self, row: &Row, bed: &Testbed) -> Vec<String> {
        if let Work::FromPython(jobs, _) = row.work {
            return crate::python::launch(self, jobs, row, bed);
        }
        if let Work::Restart(_) = row.work {
            return crate::restart::launch(self, row, bed);
        }
        let names = bed.names();
        let hosts = names.get(1..).unwrap_or_default();
        let (each, list) = (row.ranks, hosts.join(","));
        let size = each * hosts.len().max(1);

        let (program, flags) = match (self, row.place) {
            (_, Place::Slurm(hosts) | Place::CallersJob(hosts)) => self.in_job(hosts, row),
            (_, Place::Virtual(hosts)) => (
                self.launcher(bed),
                format!("--virtual-hosts {hosts} -ppn {each}"),
            ),
            (Self::Floor, _) => return floor::command(row, hosts),
            (Self::Torchrun, _) => {
                let flags = format!("-m torch.distributed.run --nproc-per-node {each} --no-python");
                (crate::restart::torch_python(), flags)
            }
            (Self::Rankrun, _) if row.work == Work::Jobs => {
                let this = std::env::current_exe().expect("this program's path");
                (this, format!("{} {each}", embedder::FLAG))
            }
            _ if matches!(row.work, Work::DryRun(_)) => {
                let ours = self.launcher(bed).display().to_string();
                let machine = "package:2 numa:4 core:16 pu:2";
                let words = [
                    &ours,
                    "--dry-run",
                    "--json",
                    "-f",
                    "hosts",
                    "--topology",
                    machine,
                ];
                return words.map(String::from).into();
            }
            (Self::Peer(mpi @ Mpi::OpenMpi5), _) if row.work == Work::Again => {
                let flags =
                    format!("--allow-run-as-root --dvm-uri file:uri --bind-to none -n {size}");
                (mpi.prefix().join("bin/prun"), flags)
            }
            (Self::Peer(mpi @ (Mpi::OpenMpi4 | Mpi::OpenMpi5)), _) => {
                let mut flags = format!("--allow-run-as-root --oversubscribe -n {size}");
                flags += match row.work {
                    Work::Bound => " --bind-to core",
                    Work::LabelledFlood => " --bind-to none --tag-output",
                    _ => " --bind-to none",
                };
                if row.place != Place::Here {
                    flags += &format!(" --host {}:{each}", hosts.join(&format!(":{each},")));
                }
                (mpi.launcher(), flags)
            }
            _ => {
                let mut flags = format!("-n {size}");
                match row.work {
                    Work::Bound => flags.insert_str(0, "-bind-to core "),
                    Work::LabelledFlood => flags.insert_str(0, "-l "),
                    Work::FloodToFiles => flags.insert_str(0, "-outfile-pattern out.%r "),
                    Work::Torch => flags.insert_str(0, "--torch "),
                    Work::Check => flags.insert_str(0, "--check "),
                    _ => {}
                }
                if row.place != Place::Here {
                    flags.insert_str(0, &format!("-hosts {list} -ppn {each} "));
                }
                (self.launcher(bed), flags)
            }
        };
        let flags = flags.split(' ').map(String::from);
        [program.display().to_string()]
            .into_iter()
            .chain(flags)
            .collect()
    }
}
