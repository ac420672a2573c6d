//! Every MPI library runs unmodified, on one host and on three, with no hint of which it is.

use std::path::PathBuf;

use rankrun_tests::{Mpi, Run, Signal, Testbed, cache, repository, require};

/// Makes one test for each library from a function that takes one and may skip.
macro_rules! for_libraries {
    ($test:ident) => {
        for_libraries!($test: mpich4 Mpich4, mpich5 Mpich5, mvapich Mvapich, intel Intel,
            openmpi4 OpenMpi4, openmpi5 OpenMpi5);
    };
    ($test:ident: $($name:ident $library:ident),*) => {
        mod $test {$(
            #[test]
            fn $name() {
                super::$test(rankrun_tests::Mpi::$library);
            }
        )*}
    };
}
pub(crate) use for_libraries;

pub(crate) fn library(mpi: Mpi) -> PathBuf {
    let debians = PathBuf::from(format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    match mpi {
        Mpi::Mpich4 => debians.join("libmpich.so.12"),
        Mpi::OpenMpi4 => debians.join("libmpi.so.40"),
        _ => mpi.prefix().join("lib/libmpi.so"),
    }
}

/// A testbed with a program that is compiled for one library.
pub(crate) struct Built {
    pub(crate) bed: Testbed,
    pub(crate) program: String,
    mpi: Mpi,
}

impl Built {
    pub(crate) fn new(bed: Testbed, mpi: Mpi, source: &str) -> Option<Self> {
        let program = bed.compile(mpi, source)?;
        Some(Self { bed, program, mpi })
    }

    /// `with_mpi4py.py`, using this library.
    pub(crate) fn python(bed: Testbed, mpi: Mpi) -> Option<Self> {
        let python = cache().join("python/bin/python");
        require(python.exists() && mpi.is_installed(), "mpi4py")?;
        let script = repository().join("tests/programs/with_mpi4py.py");
        bed.write("script.py", std::fs::read(script).unwrap());
        // mpi4py is linked to this name, which not every member of the MPICH family has.
        std::os::unix::fs::symlink(library(mpi), bed.bin().join("libmpi.so.12")).unwrap();
        let program = format!("{} script.py", python.display());
        Some(Self { bed, program, mpi })
    }

    /// Runs rankrun with `args`, in which `@` stands for the program.
    pub(crate) fn rankrun(&self, args: &str) -> Run<'_> {
        let run = self.bed.rankrun(&args.replace('@', &self.program));
        let run = run
            .env("MPI4PY_LIBMPI", library(self.mpi))
            .env("LD_LIBRARY_PATH", self.bed.bin());
        // MPICH 5 leaves requests behind when it disconnects, and UCX would say so on stdout.
        let run = run.env("UCX_LOG_LEVEL", "error");
        // Intel MPI cannot spawn without this, under its own launcher either.
        run.mpi(self.mpi).env("I_MPI_SPAWN", "on")
    }
}

for_libraries!(ranks_form_one_world);
fn ranks_form_one_world(mpi: Mpi) -> Option<()> {
    let built = Built::new(Testbed::hosts(1)?, mpi, "library.c")?;
    built
        .rankrun("-usize 9 -n 1 @ : -n 2 @")
        .run()
        .success()
        .lines([
            "0 of 3 on a with 3, program 0, universe 9",
            "1 of 3 on a with 3, program 1, universe 9",
            "2 of 3 on a with 3, program 1, universe 9",
        ]);
    Some(())
}

for_libraries!(an_abort_ends_the_job_with_its_code);
fn an_abort_ends_the_job_with_its_code(mpi: Mpi) -> Option<()> {
    let built = Built::new(Testbed::hosts(1)?, mpi, "library.c")?;
    let done = built.rankrun("-n 2 @ abort 7").run();
    done.status(7)
        .says_once(["rank 1"])
        .check(!done.stderr.contains("N/A"), "no placeholder for a reason");
    Some(())
}

for_libraries!(output_reaches_a_file_at_once_and_survives_a_crash);
fn output_reaches_a_file_at_once_and_survives_a_crash(mpi: Mpi) -> Option<()> {
    let Built { bed, program, .. } = Built::new(Testbed::hosts(1)?, mpi, "library.c")?;
    let to_log = |mode| {
        bed.sh(&format!("exec rankrun -n 1 {program} {mode} >>log"))
            .mpi(mpi)
    };
    to_log("crash").run().status(139).says(["last words"]);
    assert_eq!(bed.read("log"), "last line\n");

    let run = to_log("hold").start();
    run.wait_until("the line is in the log", || {
        bed.read("log") == "last line\nready\n"
    });
    run.signal(Signal::SIGTERM);
    run.wait().status(143);
    Some(())
}

for_libraries!(a_users_own_buffering_wins: openmpi4 OpenMpi4, openmpi5 OpenMpi5);
fn a_users_own_buffering_wins(mpi: Mpi) -> Option<()> {
    let built = Built::new(Testbed::hosts(1)?, mpi, "library.c")?;
    let name = match mpi {
        Mpi::OpenMpi4 => "ess_base_stream_buffering",
        _ => "ompi_stream_buffering",
    };
    let by_flag = built.rankrun(&format!("--mca {name} 2 -n 1 @ crash"));
    let by_variable = built
        .rankrun("-n 1 @ crash")
        .env(format!("OMPI_MCA_{name}"), "2");
    for run in [by_flag, by_variable] {
        run.run().status(139).prints("");
    }
    Some(())
}

for_libraries!(mpi4py_runs);
fn mpi4py_runs(mpi: Mpi) -> Option<()> {
    let built = Built::python(Testbed::hosts(1)?, mpi)?;
    built
        .rankrun("-n 2 @ sum")
        .run()
        .success()
        .prints("1 a a\n");
    Some(())
}

mod multi_host {
    use super::*;

    for_libraries!(ranks_find_their_neighbours);
    fn ranks_find_their_neighbours(mpi: Mpi) -> Option<()> {
        let bed = Testbed::hosts(3)?;
        let program = bed.compile_with_mpich4_finalize_stub(mpi, "library.c")?;
        let built = Built { bed, program, mpi };
        built
            .rankrun("-hosts a,b,c -rr -usize 4 -n 4 @")
            .run()
            .success()
            .lines([
                "0 of 4 on a with 2, program 0, universe 4",
                "1 of 4 on b with 1, program 0, universe 4",
                "2 of 4 on c with 1, program 0, universe 4",
                "3 of 4 on a with 2, program 0, universe 4",
            ]);
        Some(())
    }

    for_libraries!(an_abort_ends_all_hosts);
    fn an_abort_ends_all_hosts(mpi: Mpi) -> Option<()> {
        let built = Built::new(Testbed::hosts(3)?, mpi, "library.c")?;
        built
            .rankrun("-hosts a,b,c @ abort 7")
            .run()
            .status(7)
            .says_once(["rank 2", "c"]);
        Some(())
    }

    for_libraries!(a_session_spans_hosts: mpich5 Mpich5, mvapich Mvapich, openmpi5 OpenMpi5);
    fn a_session_spans_hosts(mpi: Mpi) -> Option<()> {
        let built = Built::new(Testbed::hosts(3)?, mpi, "library.c")?;
        let run = built.rankrun("-hosts a:2,b:1,c:1 @ session").run();
        run.success()
            .lines((0..4).map(|rank| format!("{rank} has the sum 6")));
        Some(())
    }

    for_libraries!(mpi4py_runs_and_aborts);
    fn mpi4py_runs_and_aborts(mpi: Mpi) -> Option<()> {
        let built = Built::python(Testbed::hosts(3)?, mpi)?;
        built
            .rankrun("-hosts a,b,c @ abort")
            .run()
            .status(7)
            .prints("3 a b c\n");
        Some(())
    }
}
