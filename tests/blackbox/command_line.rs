//! The grammar of the command line, and the four dialects' flags and variables.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rankrun_tests::{Finished, Mpi, Testbed, require};

/// A command that prints the rank and the variables `A` and `B`, with `-` for an unset one.
const SHOW: &str = "sh -c 'echo $PMI_RANK ${A--} ${B--}'";

/// A command that writes a line to each stream.
const BOTH: &str = "sh -c 'echo out; echo err >&2'";

#[test]
fn words_after_the_program_are_its_own_byte_for_byte() {
    let bed = Testbed::local();
    let words = [
        &b"-n"[..],
        b"--help",
        b"",
        b"--",
        b"a b",
        b"$HOME",
        b"\xff\n",
        b"a:b",
    ];
    for flags in ["-n 1", "-n 1 --"] {
        let run = bed
            .rankrun(&format!("{flags} printf %s,"))
            .args(words.map(OsStr::from_bytes))
            .run();
        assert_eq!(
            run.success().stdout_bytes,
            [words.join(&b","[..]), b",".to_vec()].concat()
        );
    }
}

#[test]
fn a_flags_value_is_never_taken_for_a_colon_or_a_flag() {
    let bed = Testbed::local();
    bed.rankrun(&format!("-genv A : -genv B -n -n 1 {SHOW}"))
        .run()
        .success()
        .prints("0 : -n\n");
}

#[test]
fn variables_are_set_in_every_dialect() {
    let bed = Testbed::local();
    for (flags, first, second) in [
        ("-genv A 1 -genv B=x=y", "0 1 x=y", "1 1 x=y"),
        ("-env A 1 -env B=", "0 1", "1 - caller"),
        ("--env A=1 --env=B=2", "0 1 2", "1 1 2"),
        ("-x A=1 -x B -genvnone", "0 1 caller", "1 1 caller"),
        ("-x B* -genvnone", "0 - caller", "1 - caller"),
        (
            "--mca mca_base_env_list A=1;B -genvnone",
            "0 1 caller",
            "1 1 caller",
        ),
        (
            "-env A part -genv A old -genv A job",
            "0 part caller",
            "1 job caller",
        ),
    ] {
        let run = bed.rankrun(&format!("{flags} -n 1 {SHOW} : -n 1 {SHOW}"));
        run.env("B", "caller")
            .run()
            .success()
            .lines([first, second]);
    }
}

#[test]
fn filters_add_up_and_a_programs_own_replaces_the_jobs() {
    let bed = Testbed::local();
    for (flags, first, second) in [
        ("-genvall", "0 a b", "1 a b"),
        ("-genvnone", "0 - -", "1 - -"),
        ("-genvlist A", "0 a -", "1 a -"),
        ("-genvlist X,A -genvlist B", "0 a b", "1 a b"),
        ("-genvlist A -envlist B", "0 - b", "1 a -"),
        ("-envnone", "0 - -", "1 a b"),
        ("-genvnone -envall", "0 a b", "1 - -"),
    ] {
        let run = bed.rankrun(&format!("{flags} -n 1 {SHOW} : -n 1 {SHOW}"));
        run.env("A", "a")
            .env("B", "b")
            .run()
            .success()
            .lines([first, second]);
    }
}

#[test]
fn mca_parameters_reach_the_ranks() {
    let flags = "--mca btl ^openib -mca pml ob1 --pmixmca gds hash";
    Testbed::local()
        .rankrun(&format!(
            "{flags} -n 1 printenv OMPI_MCA_btl OMPI_MCA_pml PMIX_MCA_gds"
        ))
        .run()
        .success()
        .prints("^openib\nob1\nhash\n");
}

#[test]
fn directories_hold_for_one_program_or_for_all() {
    let bed = Testbed::local();
    bed.write("one/name", "one\n");
    bed.write("all/name", "all\n");
    std::fs::rename(bed.script("tool", "cat name"), bed.dir().join("one/tool")).unwrap();
    for flags in ["-wdir one -path one", "--wd=one -path none:one"] {
        let run = bed
            .rankrun(&format!("-gwdir all {flags} -n 1 tool : -n 1 cat name"))
            .run();
        run.success().lines(["one", "all"]);
    }
    bed.rankrun("-gwdir all -gpath one -n 1 tool : -n 1 tool")
        .run()
        .success()
        .lines(["all"; 2]);
}

#[test]
fn a_config_file_gives_one_program_a_line() {
    let bed = Testbed::local();
    let text = format!(
        "\u{feff}# it's a job\r\n-env A all\r\n\r\n-n 2 \\\r\n  {SHOW} # two\r\n-n 1 -env B 'x y' {SHOW} :\r\n-n 1 {SHOW}"
    );
    bed.write("job", text);
    for flag in ["-configfile", "--app"] {
        let run = bed.rankrun(&format!("-genv B b {flag} job")).run();
        run.success()
            .lines(["0 all b", "1 all b", "2 all x y", "3 all b"]);
    }
}

#[test]
fn a_backslash_that_is_escaped_or_in_a_comment_does_not_continue_a_config_files_line() {
    let bed = Testbed::local();
    let text = r"-n 1 echo one # from C:\src\
-n 1 echo two\\
-n 1 echo 'three \
and #4' \
five";
    bed.write("job", text);
    let run = bed.rankrun("-configfile job").run();
    run.success().lines(["one", r"two\", "three and #4 five"]);
}

#[test]
fn a_bad_config_file_is_named_with_its_line() {
    let bed = Testbed::local();
    for (text, phrases) in [
        ("-n 1 true\n-n x true", &["job", "line 2", "x"][..]),
        ("-n 1 echo 'open", &["line 1", "quotation mark"]),
        ("-configfile job", &["line 1", "another"]),
        ("# nothing", &["no program"]),
        ("-n 2\ntrue", &["-n"]),
        ("\0\0", &["not a text file"]),
    ] {
        bed.write("job", text);
        bed.rankrun("-configfile job")
            .run()
            .status(2)
            .says_once(phrases);
    }
    bed.rankrun("-configfile /dev/zero")
        .run()
        .status(2)
        .says_once(["limit"]);
}

#[test]
fn lines_are_labelled_in_every_dialect() {
    let bed = Testbed::local();
    for (flags, stdout, stderr) in [
        ("-l", "[0] out\n", "[0] err\n"),
        ("--label", "[0] out\n", "[0] err\n"),
        ("-prepend-rank", "[0] out\n", "[0] err\n"),
        (
            "-prepend-pattern %h/%r: -hosts localhost",
            "localhost/0:out\n",
            "localhost/0:err\n",
        ),
        (
            "--tag-output",
            "[1,0]<stdout>: out\n",
            "[1,0]<stderr>: err\n",
        ),
        (
            "--output TAG",
            "[1,0]<stdout>: out\n",
            "[1,0]<stderr>: err\n",
        ),
    ] {
        let run = bed.rankrun(&format!("{flags} -n 1 {BOTH}")).run();
        assert_eq!(run.status(0).prints(stdout).stderr, stderr, "{flags}");
    }
    bed.rankrun("-n 1 echo x")
        .env("PALS_LABEL", "1")
        .run()
        .success()
        .prints("[0] x\n");
    for flag in [
        "--timestamp-output",
        "-prepend-timestamp",
        "--output timestamp",
    ] {
        let run = bed.rankrun(&format!("{flag} -l -n 1 echo x")).run();
        let is_stamped =
            run.stdout.starts_with(char::is_numeric) && run.stdout.ends_with(" [0] x\n");
        run.success().check(is_stamped, "a time, then the label");
    }
    let merged = bed
        .rankrun(&format!("--merge-stderr-to-stdout -n 1 {BOTH}"))
        .run();
    merged.success().lines(["out", "err"]);
}

#[test]
fn output_goes_to_files_in_every_dialect() {
    let bed = Testbed::local();
    for (flags, stdout, stderr) in [
        ("-outfile-pattern o.%r -errfile-pattern e.%r", "o.1", "e.1"),
        (
            "--output-filename old",
            "old/1/rank.1/stdout",
            "old/1/rank.1/stderr",
        ),
        (
            "--output dir=5%r:nocopy",
            "5%r/1/rank.1/stdout",
            "5%r/1/rank.1/stderr",
        ),
        ("--output file=log", "log.1.out", "log.1.err"),
    ] {
        bed.rankrun(&format!("{flags} -n 2 {BOTH}"))
            .run()
            .success()
            .prints("");
        assert_eq!(
            [bed.read(stdout), bed.read(stderr)],
            ["out\n", "err\n"],
            "{flags}"
        );
    }
    bed.rankrun(&format!(
        "--output file=m,merge-stderr-to-stdout -n 1 {BOTH}"
    ))
    .run()
    .success();
    assert!(["out\nerr\n", "err\nout\n"].contains(&&*bed.read("m.0.out")));
}

#[test]
fn stdin_goes_to_the_named_ranks() {
    let bed = Testbed::local();
    for (flags, readers) in [
        ("", &[0][..]),
        ("--stdin 1", &[1]),
        ("-s 0,2-3", &[0, 2, 3]),
        ("-s all", &[0, 1, 2, 3]),
    ] {
        let run = bed
            .rankrun(&format!("{flags} -l -n 4 cat"))
            .stdin("x\n")
            .run();
        run.success()
            .lines(readers.iter().map(|rank| format!("[{rank}] x")));
    }
    bed.sh("echo x | { rankrun --stdin none -n 2 cat; echo then; cat; }")
        .run()
        .success()
        .prints("then\nx\n");
}

#[test]
fn a_time_limit_comes_from_the_flag_or_a_variable() {
    let bed = Testbed::local();
    bed.rankrun("--timeout 0.1 -n 1 rank hang")
        .run()
        .status(124);
    for name in ["MPIEXEC_TIMEOUT", "I_MPI_JOB_TIMEOUT"] {
        bed.rankrun("-n 1 rank hang")
            .env(name, "0.1")
            .run()
            .status(124);
        bed.rankrun("-n 1 true").env(name, "-1").run().success();
        bed.rankrun("--timeout 0 -n 1 sleep 0.1")
            .env(name, "0.001")
            .run()
            .success();
        bed.rankrun("-n 1 true")
            .env(name, "soon")
            .run()
            .status(2)
            .says_once([name, "soon"]);
    }
}

#[test]
fn the_remote_shell_and_its_arguments_are_chosen_in_every_dialect() {
    let bed = Testbed::local();
    bed.script(
        "remote",
        r#"printf '<%s>' "$@" > "$HOME/words"; exec sh -c "${@: -1}""#,
    );
    std::os::unix::fs::symlink(bed.bin().join("remote"), bed.dir().join("shell")).unwrap();
    let launched = |run: Finished| {
        run.success().prints("ran\n");
        let words = bed.read(bed.home().join("words"));
        std::fs::remove_file(bed.home().join("words")).unwrap();
        assert!(
            words.contains("<-p><2 2>") && words.contains("<far>"),
            "{words}"
        );
        assert!(!words.contains("external"), "{words}");
    };
    let job = |flags: &str| bed.rankrun(&format!("{flags} -hosts far -n 1 echo ran"));
    for flags in [
        r#"-launcher ssh -launcher-exec remote --launcher-args "-p '2 2'""#,
        r#"-bootstrap ssh -bootstrap-exec remote -bootstrap-exec-args "-p '2 2'""#,
        r#"-r ./shell --launcher-args "-p '2 2'""#,
        r#"--mca plm rsh --mca plm_rsh_agent "remote -p : rsh" --mca plm_rsh_args "'2 2'""#,
    ] {
        launched(job(flags).env("HYDRA_LAUNCHER", "fork").run());
    }
    for name in ["HYDRA_LAUNCHER", "I_MPI_HYDRA_BOOTSTRAP"] {
        let arguments = if name == "HYDRA_LAUNCHER" {
            "EXTRA_ARGS"
        } else {
            "EXEC_EXTRA_ARGS"
        };
        // What Slurm sets in every job, and the user's choice on top.
        let run = job("")
            .env("HYDRA_BOOTSTRAP", "slurm")
            .env("HYDRA_LAUNCHER_EXTRA_ARGS", "--external-launcher");
        let run = run.env(name, "ssh").env(format!("{name}_EXEC"), "remote");
        launched(run.env(format!("{name}_{arguments}"), "-p '2 2'").run());
    }
}

#[test]
fn a_sites_launcher_that_rankrun_lacks_stops_no_job() {
    let bed = Testbed::local();
    let run = bed
        .rankrun("-n 1 echo ran")
        .env("I_MPI_HYDRA_BOOTSTRAP", "pdsh");
    run.run()
        .status(0)
        .prints("ran\n")
        .says_once(["pdsh has no effect"]);
}

#[test]
fn flags_without_effect_are_reported_only_if_one_would_be_missed() {
    let bed = Testbed::local();
    let run = |flags: &str| bed.rankrun(&format!("{flags} -n 1 echo ran")).run();
    let unneeded = "--allow-run-as-root --allow-run-as-root -q --line-buffer --pmi=pmix -demux poll --no-transfer -gpus-per-proc auto -n 1";
    run(unneeded).success().prints("ran\n");
    for flags in [
        "-IB",
        "-psm2",
        "--mca plm isolated",
        "--mca rmaps_base_no_oversubscribe 1",
        "-print-all-exitcodes",
        "-x UNSET",
    ] {
        let name = flags.split(' ').next().unwrap_or(flags);
        run(flags)
            .status(0)
            .prints("ran\n")
            .says_once([name, "no effect"]);
    }
}

#[test]
fn a_bad_command_line_gets_one_line_and_status_2() {
    let bed = Testbed::local();
    for (line, phrases) in [
        ("", &["no program"][..]),
        ("-n 2", &["no program"]),
        ("-n", &["-n needs a value"]),
        ("-genv A", &["-genv needs a value"]),
        ("-genv =1 true", &["no name"]),
        ("-n 0 true", &["0", "whole number"]),
        ("-n x true", &["x", "whole number"]),
        ("-n -1 true", &["-1", "whole number"]),
        ("-n 99999999999 true", &["whole number"]),
        ("-n 1 -n 2 true", &["multiple times"]),
        ("-n 4 -c 4 true", &["-c", "--np"]),
        (
            "--rank-by slot true : --rank-by node true",
            &["--rank-by holds for the whole job", "as slot and as node"],
        ),
        ("-d 2 -d 4 true", &["--depth holds for one program"]),
        ("-ppn 2 --map-by ppr:1:node true", &["-ppn contradicts"]),
        ("-stdout x true", &["-stdout", "--help"]),
        ("--dvm x true", &["--dvm", "--help"]),
        ("-chek true", &["did you mean --check"]),
        ("-n 1 true :", &["program on each side"]),
        ("-hostfle h true", &["-hostfle", "did you mean -hostfile"]),
        ("--tag_output true", &["did you mean --tag-output"]),
        ("-NP 2 true", &["did you mean -np"]),
        ("-ppm 2 true", &["did you mean -ppn"]),
        ("-zzz true", &["-zzz", "--help"]),
        ("\u{2013}n 2 true", &["typographic dash"]),
        ("-l=1 true", &["--label"]),
        ("-s ./a.out", &["all, none"]),
        ("--stdin 2 -n 2 true", &["rank 2"]),
        ("--output colour true", &["colour"]),
        ("--json true", &["--dry-run"]),
        ("-launcher pigeon true", &["pigeon", "ssh"]),
        ("-configfile job true", &["not both"]),
    ] {
        let run = bed.rankrun(line).run();
        run.status(2)
            .prints("")
            .says_once(phrases)
            .check(run.stderr.lines().count() == 1, "one line");
    }
}

#[test]
fn cmakes_find_mpi_and_ctest_use_rankrun() {
    let bed = Testbed::local();
    let has_cmake = bed.sh("command -v ctest").run().code == 0;
    let Some(()) = require(has_cmake && Mpi::Mpich4.is_installed(), "CMake and MPICH") else {
        return;
    };
    let project = r#"
        cmake_minimum_required(VERSION 3.16)
        project(hello C)
        find_package(MPI REQUIRED)
        add_executable(hello ${SOURCE})
        target_link_libraries(hello MPI::MPI_C)
        enable_testing()
        add_test(NAME three COMMAND ${MPIEXEC_EXECUTABLE} ${MPIEXEC_NUMPROC_FLAG} 3
                 ${MPIEXEC_PREFLAGS} $<TARGET_FILE:hello> ${MPIEXEC_POSTFLAGS})
        set_tests_properties(three PROPERTIES PASS_REGULAR_EXPRESSION "rank 2 of 3")
    "#;
    bed.write("CMakeLists.txt", project);
    let script = r#"cmake -B build -DSOURCE="$SOURCE" -DMPIEXEC_EXECUTABLE="$(command -v rankrun)" \
        -DMPI_C_COMPILER=mpicc.mpich && cmake --build build && ctest -V --test-dir build"#;
    let run = bed
        .sh(script)
        .env(
            "SOURCE",
            rankrun_tests::repository().join("examples/hello.c"),
        )
        .run();
    run.status(0).check(
        run.stdout.contains(r#"rankrun "-n" "3""#),
        "ctest to call rankrun",
    );
}

#[test]
fn verbose_flags_log_the_steps_of_a_healthy_job() {
    let bed = Testbed::local();
    let run = |flag| {
        bed.rankrun(&format!("{flag} -launcher fork -hosts x -n 2 true"))
            .run()
    };
    let steps = run("-v");
    steps
        .status(0)
        .says(["the proxy has joined", "ranks=2", "status=0"]);
    steps.check(!steps.stderr.contains("DEBUG"), "no details");
    run("-vv").status(0).says(["ranks=2", "starting a proxy"]);
}
