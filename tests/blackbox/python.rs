//! The Python package: its own tests in `python/tests`, and what needs hosts or an MPI library.

use std::time::Duration;

use rankrun_tests::{Mpi, Run, Testbed, binaries, repository};

use crate::libraries::{for_libraries, library};

fn python(bed: &Testbed) -> Option<Run<'_>> {
    Some(
        bed.command(bed.install_python_package()?)
            .with_python_package(),
    )
}

fn pytest(file: &str) -> Option<()> {
    let bed = Testbed::local();
    python(&bed)?
        .args([
            "-B",
            "-m",
            "pytest",
            "-q",
            "-p",
            "no:cacheprovider",
            "--basetemp=tmp",
        ])
        .arg(repository().join("python/tests").join(file))
        .timeout(Duration::from_secs(180))
        .run()
        .success();
    Some(())
}

#[test]
fn run_behaves_as_subprocess_run() {
    pytest("test_run.py");
}

#[test]
fn a_pools_jobs_are_futures() {
    pytest("test_pool.py");
}

#[test]
fn the_package_is_a_good_guest() {
    pytest("test_guest.py");
}

#[test]
fn virtual_hosts_take_faults() {
    pytest("test_virtual_hosts.py");
}

#[test]
fn jobs_and_pools_span_hosts() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let Some(run) = python(&bed) else { return };
    let script = r#"
import rankrun
def where(done): print(*sorted(done.stdout.split()))
options = dict(capture_output=True, text=True)
where(rankrun.run(["hostname"], ranks=4, hosts="b,c", **options))
where(rankrun.run(["cat"], hosts=["c"], input="input", **options))
with rankrun.Pool(["b", "c"], slots_per_host=2) as pool:
    print(pool.hosts)
    where(pool.submit(["hostname"], ranks_per_host=1, **options).result())
    failure = pool.submit(["sh", "-c", "test $(hostname) = b"], **options).result().failure
    print(failure.kind, failure.hosts, failure.ranks[0] >= 2)
"#;
    let printed = "b b c c\ninput\n{'b': 2, 'c': 2}\nb c\nranks ['c'] True\n";
    run.args(["-c", script]).run().success().prints(printed);
}

#[test]
fn a_pool_is_the_allocation_also_for_a_job_with_an_env_of_its_own() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let Some(run) = python(&bed) else { return };
    let script = r#"
import rankrun
ssh = ["-launcher", "ssh"]
with rankrun.Pool(flags=ssh) as pool:
    print(pool.hosts)
print(*sorted(rankrun.run(["/bin/hostname"], env={}, flags=ssh, capture_output=True, text=True).stdout.split()))
"#;
    let run = run.env("PBS_NODEFILE", bed.write("nodes", "b\nb\nc\n"));
    let run = run.env("PBS_JOBID", "1.a").args(["-c", script]).run();
    run.success().prints("{'b': 2, 'c': 1}\nb b c\n");
}

for_libraries!(mpi_in_the_caller_does_not_reach_the_ranks: mpich5 Mpich5, openmpi4 OpenMpi4,
    openmpi5 OpenMpi5);
fn mpi_in_the_caller_does_not_reach_the_ranks(mpi: Mpi) -> Option<()> {
    let bed = Testbed::local();
    let hello = bed.compile(mpi, "hello.c")?;
    let script = r#"
import sys, rankrun
def names(run): return set(line.split(b"=")[0] for line in run(["env"], ranks=1, capture_output=True).stdout.splitlines())
before = names(rankrun.run)
import mpi4py.MPI
with rankrun.Pool() as pool:
    for run in rankrun.run, lambda *args, **options: pool.submit(*args, **options).result():
        print([name for name in names(run) - before if not name.startswith(b"RANKRUN_POOL")])
    print(pool.submit(sys.argv[1], ranks=2, capture_output=True).result().stdout.count(b" of 2 "))
"#;
    let run = python(&bed)?.mpi(mpi).env("MPI4PY_LIBMPI", library(mpi));
    let run = run.env("LD_LIBRARY_PATH", library(mpi).parent()?);
    let done = run.args(["-c", script, &hello]).run();
    done.success().prints("[]\n[]\n2\n");
    Some(())
}

#[test]
fn psij_runs_mpi_jobs_on_the_pool() {
    let bed = Testbed::local();
    let (Some(run), Some(hello)) = (python(&bed), bed.compile(Mpi::Mpich4, "hello.c")) else {
        return;
    };
    run.arg(repository().join("examples/psij_executor.py"))
        .args(["3", "2", "sh", "-c", &format!("{hello} && test $CASE != 1")])
        .run()
        .status(1)
        .prints("case 0: COMPLETED\ncase 1: FAILED\ncase 2: COMPLETED\n");
    assert_eq!(bed.read("case-2.out").matches(" of 2 on ").count(), 2);
}

#[test]
#[ignore = "makes two release builds"]
fn pip_installs_the_command_and_the_package_from_git_and_from_the_checkout() {
    let checkout = repository().display();
    let venv = tempfile::tempdir().unwrap();
    let bin = venv.path().join("bin");
    // Outside the testbed, whose environment has neither Rust nor pip's settings.
    let succeeds = |program: &std::path::Path, args: &[&str]| {
        let mut command = std::process::Command::new(program);
        command.env("CARGO_TARGET_DIR", binaries().parent().unwrap());
        assert!(command.args(args).status().unwrap().success());
    };
    let folder = venv.path().display().to_string();
    succeeds("/usr/bin/python3".as_ref(), &["-m", "venv", &folder]);
    for source in [format!("git+file://{checkout}"), checkout.to_string()] {
        succeeds(&bin.join("pip"), &["install", "--force-reinstall", &source]);
        assert!(
            std::fs::read(bin.join("rankrun"))
                .unwrap()
                .starts_with(b"\x7fELF")
        );
        let bed = Testbed::local();
        let run = bed.command(bin.join("python")).env("PATH", "/usr/bin");
        let script = "import rankrun; rankrun.run(['echo', 'hi'], ranks=2)";
        run.args(["-c", script]).run().success().prints("hi\nhi\n");
    }
}
