//! The variables that Cray PALS reads in place of its flags for hosts, directory and fan-out.

use rankrun_tests::{Hosts, Testbed};

#[test]
fn the_host_list_beats_a_host_file_variable_and_the_scheduler_but_not_a_flag() {
    let bed = Testbed::local();
    bed.write("file", "f\n");
    let run = |start: &str| {
        let line = format!("{start} -launcher fork -print-rank-map true");
        bed.sh(&line).run()
    };
    for (start, map) in [
        ("PALS_HOSTLIST=a,b rankrun", "(a:0)\n(b:1)\n"),
        ("PALS_HOSTLIST=a PALS_HOSTFILE=file rankrun", "(a:0)\n"),
        ("PALS_HOSTLIST=a PBS_NODEFILE=file rankrun", "(a:0)\n"),
        ("PALS_HOSTLIST=a rankrun -hosts b", "(b:0)\n"),
    ] {
        run(start).status(0).prints(map);
    }
    run("PALS_HOSTLIST=a:many rankrun")
        .status(2)
        .says_once(["PALS_HOSTLIST"]);
}

#[test]
fn the_directory_holds_for_each_program_that_no_flag_gives_one() {
    let bed = Testbed::local();
    bed.write("variable/name", "variable\n");
    bed.write("flag/name", "flag\n");
    bed.write("programs", "-n 1 cat name\n");
    let run = |flags: &str| bed.rankrun(flags).env("PALS_WDIR", "variable").run();
    run("-n 1 cat name : -n 1 -wdir flag cat name")
        .success()
        .lines(["flag", "variable"]);
    for flags in [
        "-gwdir flag -n 1 cat name",
        "-wdir flag -configfile programs",
    ] {
        run(flags).success().prints("flag\n");
    }
}

#[test]
fn the_fan_out_beats_a_parameter_file_but_not_a_flag() {
    let Some(bed) = Hosts::new(4).stand_in().start() else {
        return;
    };
    bed.script("agent", r#"hostname >> $HOME/starts; exec ssh "$@""#);
    bed.write("flat", "plm_rsh_no_tree_spawn = 1\n");
    let (chain, flat) = (["a", "b", "c"], ["a", "a", "a"]);
    for (start, starters) in [
        ("PALS_FANOUT=1 rankrun", chain),
        (
            "PALS_FANOUT=1 OMPI_MCA_mca_base_param_files=flat rankrun",
            chain,
        ),
        ("PALS_FANOUT=1 rankrun --fan-out 3", flat),
        ("PALS_FANOUT=0 rankrun", flat),
    ] {
        let job = "-launcher-exec agent -H b,c,d true && cat ~/starts && rm ~/starts";
        bed.sh(&format!("{start} {job}"))
            .run()
            .success()
            .lines(starters);
    }
    bed.sh("PALS_FANOUT=wide rankrun true")
        .run()
        .status(2)
        .says_once(["PALS_FANOUT"]);
}
