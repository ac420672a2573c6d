//! Before the job: `--check`, a site's health command, `--exclude` and `--skip-bad-hosts`.

use rankrun_tests::{Signal, Testbed, binaries, has_line};

/// Stands in for a site's test of a device, which fails on one host.
const SICK_C: &str = r#"[ "$(hostname)" != c ] || { echo "card 1 is missing"; exit 3; }"#;

#[test]
fn a_check_needs_no_program_and_starts_none() {
    let bed = Testbed::local();
    let shown = bed.rankrun("--check").unprivileged().run();
    has_line(
        &shown.success().stdout,
        &[
            "HOST",
            "REACHABLE",
            "CLOCK",
            "DIRECTORY",
            "CPUS",
            "MEMLOCK",
            "GPUS",
        ],
    );
    let shown = bed.rankrun("--check -n 2 touch ran").run();
    has_line(&shown.success().stdout, &["PROGRAM", "LIBRARIES"]);
    assert!(!bed.dir().join("ran").exists());
}

#[test]
fn a_check_names_what_would_keep_the_job_from_running() {
    let bed = Testbed::local();
    bed.write("text", "");
    for (line, words) in [
        ("./absent", "not found"),
        ("./text", "Permission denied"),
        ("-wdir /absent true", "working directory"),
        (
            "--health-command 'kill -SEGV $$'",
            "health command died of SIGSEGV",
        ),
        (
            "-launcher ssh -launcher-exec false -hosts far",
            "far: false exited with status 1",
        ),
    ] {
        has_line(
            &bed.rankrun(&format!("--check {line}"))
                .run()
                .status(1)
                .stdout,
            &[words],
        );
    }
    bed.rankrun("--check -wdir ../bin -genv A 1 --health-command '[ -e rank -a $A = 1 ]'")
        .run()
        .success();
    bed.rankrun("--health-command true hostname")
        .run()
        .status(2)
        .says(["--check"]);
}

#[test]
fn a_missing_library_is_named_by_a_check_and_by_a_failure() {
    let bed = Testbed::local();
    bed.write("main.c", "void f(void); int main(void) { f(); return 0; }");
    bed.write("f.c", "void f(void) {}");
    bed.sh("mkdir lib && gcc -shared -o lib/libf.so f.c && gcc main.c -Llib -lf")
        .run()
        .success();
    has_line(
        &bed.rankrun("--check ./a.out").run().status(1).stdout,
        &["needs libf.so"],
    );
    bed.rankrun("-n 2 ./a.out")
        .run()
        .status(127)
        .says_once(["loader", "libf.so"]);
    bed.rankrun("--check -genv LD_LIBRARY_PATH lib ./a.out")
        .run()
        .success();
}

#[test]
fn a_health_command_leaves_nothing_running_when_it_ends_or_is_interrupted() {
    let bed = Testbed::local();
    bed.rankrun("--check --health-command 'rank hang & true'")
        .run()
        .success();
    for mode in ["--check", "--skip-bad-hosts"] {
        let job = bed
            .rankrun(&format!("{mode} --health-command 'rank hang; true' true"))
            .start();
        job.wait_until("it runs", || job.processes().iter().any(|p| p.is("rank")));
        job.signal(Signal::SIGINT);
        job.wait().status(130);
    }
}

#[test]
fn a_host_with_another_limit_is_pointed_out_and_passes() {
    let Some(bed) = Testbed::hosts(3) else { return };
    let login = r#"ulimit -l 64; [ "$(hostname)" != c ] || ulimit -l 32"#;
    bed.write(bed.home().join(".bashrc"), login);
    let shown = bed
        .sh("ulimit -l 64; rankrun --check -hosts a,b,c true")
        .run();
    has_line(&shown.success().stdout, &["a,b ", "yes", "64 KiB"]);
    has_line(
        &shown.stdout,
        &["c: memlock limit 32 KiB, against 64 KiB on a,b"],
    );
}

#[test]
fn a_missing_or_prohibited_gpu_is_named_and_fails_only_a_job_that_needs_it() {
    let bed = Testbed::local();
    let library = binaries().join("libnvml_stand_in.so");
    std::os::unix::fs::symlink(library, bed.dir().join("libnvidia-ml.so.1")).unwrap();
    bed.script(
        "ssh",
        r#"case ${*: -2:1} in n3) gpus=ok ;; n4) gpus=ok,prohibited ;; *) gpus=ok,ok ;; esac
           NVML_STAND_IN=$gpus LD_LIBRARY_PATH=$PWD exec sh -c "${*: -1}""#,
    );
    let run = |line| bed.rankrun(&format!("-hosts n[1-4]:2 {line}")).run();
    let shown = run("--check");
    has_line(&shown.success().stdout, &["n4: GPU 1", "prohibited"]);
    has_line(
        &shown.stdout,
        &["n[3-4]: GPUs 1", "missing the NVIDIA GPU at 0000:02:00.0"],
    );
    has_line(
        &run("--check --gpus-per-rank 1").status(1).stdout,
        &["--exclude 'n[3-4]'"],
    );
    let done = run("--skip-bad-hosts --gpus-per-rank 1 printenv CUDA_VISIBLE_DEVICES");
    done.status(0)
        .lines(["0", "1", "0", "1"])
        .says_once(["without n[3-4]", "prohibited"]);
    run("--check --topology pu:2").status(2).says(["--check"]);
}

#[test]
fn at_its_time_limit_a_check_shows_what_it_has_found() {
    let bed = Testbed::local();
    bed.script(
        "ssh",
        r#"[ ${*: -2:1} != dead ] || exec rank hang; HOST=${*: -2:1} exec sh -c "${*: -1}""#,
    );
    let health = "[ $HOST = well ] || rank hang";
    let line = format!("--check --timeout 10 -hosts well,slow,dead --health-command '{health}'");
    let shown = bed.rankrun(&line).run();
    has_line(&shown.status(1).stdout, &["well ", "yes"]);
    has_line(
        &shown.stdout,
        &["slow: ", "not done at the time limit of 10 s"],
    );
    has_line(&shown.stdout, &["dead: ", "no answer for 5 s"]);
}

mod multi_host {
    use super::*;

    #[test]
    fn a_faulty_host_is_named_and_the_job_runs_without_it() {
        let Some(bed) = Testbed::hosts(4) else { return };
        let rankrun = |line: &str| {
            bed.rankrun(line)
                .env("RANKRUN_HEALTH_COMMAND", SICK_C)
                .run()
        };
        let hosts = "-hosts a:2,b:2,c:2,d:2 --fan-out 1";
        let shown = rankrun(&format!("--check {hosts} hostname"));
        has_line(
            &shown.status(1).stdout,
            &["c: the health command", "card 1 is missing"],
        );
        has_line(&shown.stdout, &["--exclude c "]);

        let on_the_others = ["a", "a", "b", "b", "d", "d"];
        rankrun(&format!("--exclude c {hosts} -n 6 hostname"))
            .success()
            .lines(on_the_others);
        for count in ["-n 6", ""] {
            let done = rankrun(&format!("--skip-bad-hosts {hosts} {count} hostname"));
            done.status(0)
                .lines(on_the_others)
                .says_once(["without c", "card 1 is missing"]);
        }
        let done = rankrun(&format!("--skip-bad-hosts {hosts} -n 7 hostname"));
        done.status(125)
            .prints("")
            .says_once(["without c", "3 ranks", "room for 2"]);
        rankrun("--skip-bad-hosts -hosts c hostname")
            .status(125)
            .says_once(["no host is left"]);
        rankrun("--skip-bad-hosts -hosts a,b hostname")
            .success()
            .lines(["a", "b"]);
    }

    #[test]
    fn a_dead_inner_host_does_not_hide_those_behind_it() {
        let Some(bed) = Testbed::hosts(4) else { return };
        bed.write(
            bed.home().join(".bashrc"),
            r#"[ "$(hostname)" != b ] || { echo "disk gone" >&2; exit 9; }"#,
        );
        let shown = bed.rankrun("--check -hosts b,c,d --fan-out 1").run();
        has_line(&shown.status(1).stdout, &["b: ", "disk gone"]);
        has_line(&shown.stdout, &["c,d ", "yes"]);
        let done = bed
            .rankrun("--skip-bad-hosts -hosts b,c,d --fan-out 1 -n 2 hostname")
            .run();
        done.status(0).lines(["c", "d"]).says_once(["without b"]);
    }
}
