//! Job scripts that were written for Intel's launcher, run unchanged over ssh.

mod multi_host {
    use rankrun_tests::{Mpi, Run, Testbed, require};

    /// `script` as a PBS job with `slots` on each of `hosts`, and rankrun under the usual names.
    fn pbs_job<'bed>(bed: &'bed Testbed, hosts: &[&str], slots: usize, script: &str) -> Run<'bed> {
        for name in ["mpirun", "mpiexec.hydra"] {
            let _ = std::os::unix::fs::symlink("rankrun", bed.bin().join(name));
        }
        let lines = hosts.iter().map(|host| format!("{host}\n").repeat(slots));
        bed.sh(script)
            .env(
                "PBS_NODEFILE",
                bed.write("nodes", lines.collect::<String>()),
            )
            .env("PBS_O_WORKDIR", bed.dir())
    }

    #[test]
    fn a_host_file_made_with_sort_and_uniq_gets_even_blocks() {
        let Some(bed) = Testbed::hosts(3) else { return };
        for (hosts, size) in [(["a", "b"].as_slice(), 48), (&["a", "b", "c"], 36)] {
            let script = format!(
                "cd $PBS_O_WORKDIR
                 cat $PBS_NODEFILE | sort | uniq > hostfile
                 mpirun -n {size} -hostfile hostfile rank init exchange=64 where finalize"
            );
            let place = |rank| format!("{rank} {size} {}", hosts[rank * hosts.len() / size]);
            // Without `mpiprocs`, PBS Pro lists each host once.
            for slots in [1, 24] {
                let job = pbs_job(&bed, hosts, slots, &script);
                let done = job.env("NCPUS", "24").env("OMP_NUM_THREADS", "24").run();
                done.status(0).lines((0..size).map(place));
            }
        }
    }

    #[test]
    fn a_filtered_environment_still_runs_intels_benchmark() {
        let Some(bed) = Testbed::hosts(2) else { return };
        let Some(()) = require(Mpi::Intel.is_installed(), "Intel MPI") else {
            return;
        };
        // 4 ranks stand for the script's 24, which would spin for minutes on a small machine.
        let script = "PATH=$PATH:$I_MPI_ROOT/bin
            export I_MPI_PIN_PROCESSOR_LIST=all:map=scatter I_MPI_FABRICS=shm:ofi
            mpiexec.hydra -print-rank-map -l -rr -np 4 \
                -genvlist I_MPI_PIN_PROCESSOR_LIST,I_MPI_FABRICS \
                IMB-MPI1 -npmin 4 -iter 2 -msglog 2:3 Allreduce";
        let done = pbs_job(&bed, &["a", "b"], 12, script).mpi(Mpi::Intel).run();
        done.status(0);
        for text in [
            "(a:0,2)\n(b:1,3)\n",
            "[0] # #processes = 4",
            "[0] # All processes entering",
        ] {
            done.check(done.stdout.contains(text), text);
        }
    }
}
