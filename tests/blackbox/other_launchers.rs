//! Standing in for another launcher, and obeying its settings.

use std::os::unix::fs::symlink;
use std::path::Path;

use rankrun_tests::{Finished, Hosts, Mpi, Run, Testbed, require};

const OWN_VERSION: &str = concat!("rankrun ", env!("CARGO_PKG_VERSION"), "\n");

/// Puts links to rankrun first on `PATH`, under the other launchers' names.
fn with_links(bed: Testbed) -> Testbed {
    for name in ["mpirun", "mpiexec", "mpiexec.hydra"] {
        symlink("rankrun", bed.bin().join(name)).unwrap();
    }
    bed
}

/// A script whose `PATH` has `directory` right after rankrun's links.
fn before<'bed>(bed: &'bed Testbed, directory: &Path, script: &str) -> Run<'bed> {
    let (links, directory) = (bed.bin(), directory.display());
    let path = format!("{}:{directory}:/usr/bin:/bin", links.display());
    bed.sh(script).env("PATH", path)
}

/// Makes `ompi`, with the files by which rankrun knows an Open MPI. Its `mpirun` must not be run.
fn install_open_mpi(bed: &Testbed, major: u32) {
    let siblings = if major == 4 { "orted" } else { "prterun" };
    let script = format!(
        "mkdir -p ompi/{{bin,etc}}; cd ompi/bin; touch ompi_info {siblings}; cp /bin/false mpirun"
    );
    bed.sh(&script).run().success();
}

fn as_open_mpi<'bed>(bed: &'bed Testbed, script: &str) -> Run<'bed> {
    before(bed, &bed.dir().join("ompi/bin"), script)
}

/// The hosts of a dry run's ranks.
fn hosts(run: &Finished) -> String {
    let plan = run.success().json();
    let ranks = plan["ranks"].as_array().unwrap().iter();
    let hosts: Vec<_> = ranks.map(|rank| rank["host"].as_str().unwrap()).collect();
    hosts.join(" ")
}

const PLAN: &str = "--json --topology 'package:2 core:2 pu:1'";

#[test]
fn a_default_file_of_hydra_or_intel_mpi_gets_a_notice() {
    for (sibling, name) in [
        ("hydra_pmi_proxy", "mpiexec.hydra.conf"),
        ("hydra_bstrap_proxy", "mpiexec.conf"),
    ] {
        let bed = with_links(Testbed::local());
        let install = format!(
            "mkdir -p mpi/{{bin,etc}}; touch mpi/bin/{sibling}; cp /bin/false mpi/bin/mpirun
            echo -genv A 1 | tee .{name} > mpi/etc/{name}"
        );
        bed.sh(&install).run().success();
        let peer = bed.dir().join("mpi/bin");
        let run = |line| before(&bed, &peer, line).env("HOME", bed.dir()).run();
        run("mpirun -n 1 true").status(0).says([
            format!(".{name} has no effect"),
            format!("etc/{name} has no effect"),
        ]);
        run("mpirun -noconf -n 1 true && rankrun -n 1 true").success();
    }
}

#[test]
fn the_version_is_followed_by_that_of_the_next_launcher_on_path() {
    let bed = with_links(Testbed::local());
    for (mpi, name, phrase) in [
        (Mpi::OpenMpi5, "mpirun", "(Open MPI) 5."),
        (Mpi::Mpich5, "mpiexec", "HYDRA build details"),
        (Mpi::Mpich4, "mpiexec.hydra", "HYDRA build details"),
        // A script, which runs the first mpiexec.hydra on PATH.
        (Mpi::Intel, "mpirun", "Intel(R) MPI Library"),
    ] {
        if require(mpi.is_installed(), mpi.name()).is_none() {
            continue;
        }
        let directory = mpi.prefix().join("bin");
        let theirs = format!("PATH={0}:$PATH {0}/{name} --version", directory.display());
        let theirs = bed.sh(&theirs).run();
        theirs.check(theirs.stdout.contains(phrase), phrase);
        before(&bed, &directory, &format!("{name} --version"))
            .run()
            .success()
            .prints(&format!("{OWN_VERSION}{}", theirs.stdout));
    }
}

#[test]
fn copies_links_and_wrappers_of_rankrun_are_not_the_next_launcher() {
    let bed = with_links(Testbed::local());
    let script = r#"mkdir copy link wrapper real; R=$(command -v rankrun)
        cp $R copy/mpirun; touch copy/ompi_info; ln -s $R link/mpirun
        printf '#!/bin/bash\nexec -a mpirun %s "$@"\n' $R > wrapper/mpirun
        printf '#!/bin/sh\necho the real one\n' > real/mpirun; chmod +x */mpirun"#;
    bed.sh(script).run().success();
    bed.sh("PATH=copy:link:wrapper:real mpirun --version")
        .run()
        .success()
        .prints(&format!("{OWN_VERSION}the real one\n"));
    bed.sh("PATH=copy:link:wrapper mpirun --version")
        .run()
        .success()
        .prints(&format!("{OWN_VERSION}HYDRA command lines are accepted\n"));
    // The copy is beside an `ompi_info`, but is no Open MPI whose files would count.
    bed.write(bed.home().join(".openmpi/mca-params.conf"), "-x A=1");
    bed.sh("PATH=link:copy mpirun -n 1 /bin/sh -c 'echo ${A-unset}'")
        .run()
        .success()
        .prints("unset\n");
}

#[test]
fn the_users_parameter_file_counts_only_when_standing_in_for_open_mpi() {
    let bed = with_links(Testbed::local());
    bed.write(bed.home().join("hosts"), "far slots=1\naway slots=2\n");
    let file = "orte_default_hostfile = ~/hosts\nrmaps_base_mapping_policy = node\n";
    bed.write(bed.home().join(".openmpi/mca-params.conf"), file);
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5, Mpi::Mpich5] {
        if require(mpi.is_installed(), mpi.name()).is_none() {
            continue;
        }
        let directory = bed.dir().join(mpi.name());
        std::fs::create_dir(&directory).unwrap();
        symlink(mpi.launcher(), directory.join("mpirun")).unwrap();
        let placed =
            |name| hosts(&before(&bed, &directory, &format!("{name} {PLAN} -n 3 x")).run());
        let here = placed("rankrun");
        assert!(!here.contains("far"), "{here}");
        let expected = if mpi == Mpi::Mpich5 {
            &here
        } else {
            "far away away"
        };
        assert_eq!(placed("mpirun"), expected, "{mpi:?}");
    }
}

#[test]
fn each_source_of_a_parameter_overrides_those_before_it() {
    let bed = with_links(Testbed::local());
    install_open_mpi(&bed, 5);
    let placed = |start: &str| hosts(&as_open_mpi(&bed, &format!("{start} {PLAN} -n 1 x")).run());
    bed.write("ompi/etc/prte-default-hostfile", "# The site's.\nlisted\n");
    assert_eq!(placed("mpirun"), "listed");
    for (host, path, name, start) in [
        ("site", "ompi/etc/openmpi-mca-params.conf", "orte", "mpirun"),
        (
            "site-prte",
            "ompi/etc/prte-mca-params.conf",
            "prte",
            "mpirun",
        ),
        ("user", "../home/.openmpi/mca-params.conf", "orte", "mpirun"),
        (
            "user-prte",
            "../home/.prte/mca-params.conf",
            "prte",
            "mpirun",
        ),
        ("tuned", "tune", "orte", "mpirun --tune tune"),
        (
            "forced",
            "ompi/etc/openmpi-mca-params-override.conf",
            "orte",
            "mpirun --tune tune",
        ),
    ] {
        bed.write(host, host);
        bed.write(path, format!("{name}_default_hostfile = {host}\n"));
        assert_eq!(placed(start), host);
    }
    for host in ["variable", "flag"] {
        bed.write(host, host);
    }
    for name in [
        "OMPI_MCA_orte_default_hostfile",
        "PRTE_MCA_prte_default_hostfile",
        "PALS_HOSTFILE",
    ] {
        assert_eq!(placed(&format!("{name}=variable mpirun")), "variable");
    }
    for flag in ["--prtemca prte", "--mca prte", "--mca orte"] {
        let start = "OMPI_MCA_orte_default_hostfile=variable mpirun";
        assert_eq!(
            placed(&format!("{start} {flag}_default_hostfile flag")),
            "flag"
        );
    }
    let ignoring = placed("OMPI_MCA_mca_base_param_files=none mpirun");
    assert_eq!(ignoring, placed("rankrun"));
}

#[test]
fn a_bad_setting_in_a_parameter_file_is_named_with_the_file() {
    let bed = with_links(Testbed::local());
    install_open_mpi(&bed, 4);
    let run = |text: &str| {
        bed.write("ompi/etc/openmpi-mca-params.conf", text);
        as_open_mpi(&bed, "mpirun -n 1 echo ran").run()
    };
    run("orte_default_hostfile = absent").status(2).says_once([
        "orte_default_hostfile in",
        "ompi/etc/openmpi-mca-params.conf",
        "absent",
    ]);
    run("btl = self\nplm rsh\n")
        .status(0)
        .prints("ran\n")
        .says_once(["openmpi-mca-params.conf, line 2 has no effect"]);
}

#[test]
fn a_files_agent_starts_proxies_but_does_not_displace_the_scheduler() {
    let Some(bed) = Hosts::new(2).stand_in().start().map(with_links) else {
        return;
    };
    install_open_mpi(&bed, 4);
    for name in ["agent", "blaunch"] {
        bed.script(
            name,
            &format!("echo {name} $1 > $HOME/used; exec sh -c \"${{@: -1}}\""),
        );
    }
    let file = "plm_rsh_agent = agent\nplm_rsh_args = -a\n";
    bed.write(bed.home().join(".openmpi/mca-params.conf"), file);
    for (variables, used) in [
        ("", "agent -a"),
        ("LSB_JOBID=3 LSB_MCPU_HOSTS='b 1'", "blaunch -n"),
        (
            "LSB_JOBID=3 LSB_MCPU_HOSTS='b 1' OMPI_MCA_plm=^lsf,tm",
            "agent -a",
        ),
        ("HYDRA_LAUNCHER=lsf", "blaunch -n"),
    ] {
        as_open_mpi(&bed, &format!("{variables} mpirun -H b true && cat ~/used"))
            .run()
            .success()
            .prints(&format!("{used}\n"));
    }
}

#[test]
fn srun_gets_open_mpis_arguments_for_srun_and_not_those_for_ssh() {
    let bed = Testbed::local();
    bed.script("srun", r#"echo "$@" > $HOME/words; exit 1"#);
    let flags = "--mca plm slurm --mca plm_rsh_args '-p 2222' --mca plm_slurm_args --mem=1G";
    bed.rankrun(&format!("{flags} true"))
        .env("SLURM_JOB_ID", "1")
        .env("SLURM_JOB_NODELIST", "far")
        .env("SLURM_TASKS_PER_NODE", "1")
        .run()
        .status(125);
    let words = bed.read(bed.home().join("words"));
    assert!(
        words.contains("--mem=1G") && !words.contains("2222"),
        "{words}"
    );
}

#[test]
fn no_tree_spawn_starts_every_host_from_the_first() {
    let Some(bed) = Hosts::new(4).stand_in().start() else {
        return;
    };
    bed.script("agent", r#"hostname >> $HOME/starts; exec ssh "$@""#);
    let start = "rankrun --mca plm_rsh_agent agent --mca routed_radix 1 -H b,c,d";
    let starters = |flags| {
        bed.sh(&format!(
            "{start} {flags} true && cat ~/starts && rm ~/starts"
        ))
        .run()
    };
    starters("").success().lines(["a", "b", "c"]);
    starters("--mca plm_rsh_no_tree_spawn 1")
        .success()
        .lines(["a", "a", "a"]);
}

#[test]
fn tune_files_set_variables_and_the_librarys_parameters() {
    let bed = Testbed::local();
    bed.write("first", "-x A=1 -x B\n--mca btl 'self, tcp' -x C=file\n");
    bed.write("second", "-x A=2\npml =\u{a0}ob1\nbtl = sm\ncoll = file\n");
    for flag in ["--tune", "-am"] {
        let names = "A B C OMPI_MCA_btl OMPI_MCA_pml OMPI_MCA_coll";
        bed.rankrun(&format!(
            "{flag} first,second -x C=flag -genvlist X -n 1 printenv {names}"
        ))
        .env("B", "caller")
        .env("OMPI_MCA_coll", "caller")
        .run()
        .success()
        .prints("1\ncaller\nflag\nself, tcp\nob1\ncaller\n");
    }
    bed.write("intel.dat", [1, 0, 2]);
    for (file, phrase) in [
        ("absent", "No such file"),
        ("intel.dat", "I_MPI_TUNING_BIN"),
    ] {
        let run = bed.rankrun(&format!("-tune {file} -n 1 true")).run();
        run.status(0).says_once([file, "no effect", phrase]);
    }
}

#[test]
fn config_and_tune_files_are_read_alike_with_any_line_end() {
    let bed = Testbed::local();
    for end in ["\n", "\r\n", "\r"] {
        let config = "# Two programs.\n-n 1 echo \\\n one\n-n 1 printenv A B\n";
        bed.write("config", config.replace('\n', end));
        bed.write(
            "tune",
            "# Two variables.\n-x A=a\n-x B=b\n".replace('\n', end),
        );
        bed.rankrun("--tune tune -configfile config")
            .run()
            .success()
            .lines(["one", "a", "b"]);
    }
}

#[test]
fn the_environment_list_is_taken_from_a_variable_with_its_delimiter() {
    let bed = Testbed::local();
    let run = |list| {
        bed.rankrun("-genvnone -x C=flag -n 1 printenv A B C")
            .env("B", "caller")
            .env("OMPI_MCA_mca_base_env_list", list)
    };
    run("A=1;B;C=2").run().success().prints("1\ncaller\nflag\n");
    run("A=1;2+B")
        .env("OMPI_MCA_mca_base_env_list_delimiter", "+")
        .run()
        .success()
        .prints("1;2\ncaller\nflag\n");
}

#[test]
fn a_variable_or_parameter_ends_the_job_when_a_rank_fails() {
    let bed = Testbed::local();
    for start in [
        "RANKRUN_ABORT_ON_FAILURE=1 rankrun",
        "PALS_ABORT_ON_FAILURE=1 rankrun",
        "rankrun --mca orte_abort_on_non_zero_status true",
        "rankrun --prtemca state_base_error_non_zero_exit 1",
    ] {
        bed.sh(&format!(
            "{start} -n 1 sh -c 'exit 3' : -n 1 sleep infinity"
        ))
        .run()
        .status(3);
    }
    // Rank 1 finishes only once rank 0 has been reported.
    let job =
        "-n 1 sh -c 'exit 3' : -n 1 sh -c 'until [ -e go ]; do sleep 0.01; done; rm go; echo done'";
    for flags in [
        "--no-abort-on-failure",
        "--mca orte_abort_on_non_zero_status 0",
    ] {
        let run = bed.rankrun(&format!("{flags} {job}"));
        let running = run.env("RANKRUN_ABORT_ON_FAILURE", "1").start();
        running.wait_until("rank 0's failure", || running.stderr().contains("rank 0"));
        bed.write("go", "");
        running.wait().status(3).prints("done\n");
    }
}

#[test]
fn parameters_that_mean_a_flag_are_obeyed() {
    let bed = Testbed::local();
    for flags in [
        "--mca orte_tag_output 1",
        "--tag-output --prtemca iof_tag_output true",
    ] {
        let run = bed.rankrun(&format!("{flags} -n 1 echo ran")).run();
        run.success().prints("[1,0]<stdout>: ran\n");
    }
    bed.rankrun("--mca orte_do_not_launch 1 -n 1 touch ran")
        .run()
        .success();
    assert!(!bed.dir().join("ran").exists());
}

#[test]
fn an_unused_launcher_parameter_gets_a_notice_from_every_source() {
    let bed = with_links(Testbed::local());
    install_open_mpi(&bed, 4);
    let says = |start: &str, setting: &str| {
        let run = as_open_mpi(&bed, &format!("{start} -n 1 echo ran")).run();
        run.status(0)
            .prints("ran\n")
            .says_once([setting, "has no effect"]);
    };
    says(
        "mpirun --mca orte_daemon_cores 2",
        "--mca orte_daemon_cores",
    );
    says(
        "mpirun --prtemca odls_base_cutoff 8",
        "--prtemca odls_base_cutoff",
    );
    says("PRTE_MCA_prte_xterm=1 mpirun", "PRTE_MCA_prte_xterm");
    bed.write("tune", "orte_xterm = 1");
    says("mpirun --tune tune", "orte_xterm in tune");
    // The installation's tuning of the launcher's internals is no concern of the user's.
    let file = "orte_display_alloc = 1\ngrpcomm = direct\nbtl = self\n";
    bed.write("ompi/etc/openmpi-mca-params.conf", file);
    let run = as_open_mpi(&bed, "mpirun -n 1 true").run();
    run.says_once(["orte_display_alloc in"])
        .check(run.stderr.lines().count() == 1, "one line");
}

#[test]
fn what_slurm_and_outer_launches_set_gets_no_notice() {
    let bed = Testbed::local();
    bed.rankrun(
        "--mca btl self --mca rmaps_base_inherit false --mca oob_tcp_if_include lo -n 1 true",
    )
    .env("OMPI_MCA_plm_slurm_args", "--external-launcher")
    .env("PRTE_MCA_plm_slurm_args", "--external-launcher")
    .run()
    .success();
    bed.rankrun("-n 1 rankrun -n 1 true").run().success();
    for mpi in [Mpi::OpenMpi4, Mpi::OpenMpi5] {
        if require(mpi.is_installed(), mpi.name()).is_some() {
            let flags = [
                "--allow-run-as-root",
                "-n",
                "1",
                "rankrun",
                "-n",
                "1",
                "true",
            ];
            bed.command(mpi.launcher()).args(flags).run().success();
        }
    }
}

#[test]
fn stream_buffering_reaches_both_versions_of_open_mpi() {
    let bed = with_links(Testbed::local());
    let show = "-n 1 printenv OMPI_MCA_ess_base_stream_buffering OMPI_MCA_ompi_stream_buffering";
    bed.rankrun(&format!("--stream-buffering 2 {show}"))
        .run()
        .success()
        .prints("2\n2\n");
    install_open_mpi(&bed, 4);
    let file = "ess_base_stream_buffering = 0\nompi_stream_buffering = 0\n";
    bed.write(bed.home().join(".openmpi/mca-params.conf"), file);
    as_open_mpi(&bed, &format!("mpirun {show}"))
        .run()
        .success()
        .prints("0\n0\n");
}

#[test]
fn the_bootstrap_pmi_reaches_the_ranks_and_chooses_no_launcher() {
    Testbed::local()
        .rankrun("-genv I_MPI_HYDRA_BOOTSTRAP pmi -n 1 printenv I_MPI_HYDRA_BOOTSTRAP")
        .run()
        .success()
        .prints("pmi\n");
}

#[test]
fn rlimits_passes_the_named_limits_to_other_hosts() {
    let Some(bed) = Testbed::hosts(2) else { return };
    let run = |start: &str| {
        let show = "sh -c 'echo $(ulimit -t; ulimit -v; ulimit -c)'";
        bed.sh(&format!(
            "ulimit -S -t 500 -v 90000000 -c 0; {start} -H b {show}"
        ))
        .run()
    };
    for (start, limits) in [
        ("rankrun --rlimit CORE", "unlimited unlimited 0\n"),
        ("rankrun --rlimits=CORE,CPU,MEMLOCK", "500 unlimited 0\n"),
        ("PALS_RLIMITS=ALL rankrun", "500 90000000 0\n"),
    ] {
        run(start).success().prints(limits);
    }
    run("rankrun --rlimits NONE")
        .status(0)
        .says_once(["NONE has no effect"]);
    run("rankrun --rlimits CORES")
        .status(2)
        .says_once(["CORES", "ALL, NONE"]);
}

#[test]
fn tagged_lines_have_the_form_of_the_open_mpi_that_rankrun_stands_in_for() {
    for (major, line) in [(4, "[1,0]<stdout>:ran\n"), (5, "[1,0]<stdout>: ran\n")] {
        let bed = with_links(Testbed::local());
        install_open_mpi(&bed, major);
        let run = as_open_mpi(&bed, "mpirun --tag-output -q -n 1 echo ran").run();
        run.success().prints(line);
    }
}
