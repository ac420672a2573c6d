//! What a pool says of its launches: their names in messages, `--summary`, `--events` and `--status`.

use rankrun_tests::{eventually, has_line};
use serde_json::{Value, json};

use super::*;

/// One launch succeeds, one has a failing rank, one lacks its program and one is killed.
const ENSEMBLE: &str = "rankrun -n 2 true; rankrun -n 1 rank exit=3; rankrun -n 1 ./missing 'a b'
    rankrun --dry-run true >/dev/null
    rankrun -n 1 rank touch=up hang & rank await=up; kill -9 $!; wait; true";

#[test]
fn messages_and_the_summary_name_the_launches_that_failed() {
    let bed = Testbed::local();
    let done = forked(&bed, "a:2 --summary", ENSEMBLE).run();
    let said = &done.status(0).stderr;
    has_line(said, &["rankrun: rank exit=3: rank 0 on a", "status 3"]);
    has_line(said, &["rankrun: ./missing 'a b': on a"]);
    has_line(said, &["4 launches: 1 succeeded, 3 failed"]);
    has_line(said, &["slots      2, ", "% full"]);
    has_line(said, &["failed     rank exit=3: rank 0 on a", "status 3"]);
    has_line(said, &["failed     rank touch=up hang: ", "was killed"]);
}

#[test]
fn a_restart_in_a_pool_names_its_launch() {
    let bed = Testbed::local();
    let done = forked(&bed, "a:1", "rankrun --restarts 1 -n 1 rank exit=3").run();
    has_line(&done.status(3).stderr, &["rankrun: rank exit=3: restart 1"]);
}

#[test]
fn the_events_have_every_launch_and_end_with_the_tally() {
    let bed = Testbed::local();
    bed.write("log", "old\n".repeat(9999));
    forked(&bed, "a:2 --events log", ENSEMBLE).run().status(0);
    let parse = |line| serde_json::from_str(line).unwrap();
    let log = bed.read("log");
    let events: Vec<Value> = log.lines().map(parse).collect();
    assert!(events.iter().all(|event| event["version"] == 1));
    let finished = events.iter().filter(|e| e["event"] == "launch_finished");
    let finished = finished.map(|e| json!([e["command"], e["slots"], e["status"], e["success"]]));
    let expected = json!([
        ["true", 2, 0, true],
        ["rank exit=3", 1, 3, false],
        ["./missing 'a b'", 1, 127, false],
        ["rank touch=up hang", 1, null, false]
    ]);
    assert_eq!(Value::from_iter(finished), expected);
    let (first, last) = (&events[0], events.last().unwrap());
    assert_eq!(
        json!([first["event"], first["size"], first["hosts"]]),
        json!(["launch_started", 2, ["a"]])
    );
    assert_eq!(
        json!([
            last["event"],
            last["status"],
            last["failed"],
            last["success"]
        ]),
        json!(["pool_finished", 0, 3, false])
    );
    let utilization = last["utilization"].as_f64().unwrap();
    assert!(utilization > 0.0 && utilization < 1.0, "{utilization}");
}

#[test]
fn events_that_cannot_be_written_fail_the_pool() {
    let bed = Testbed::local();
    let run = |file| forked(&bed, &format!("a --events {file}"), "rankrun echo ran").run();
    run("/dev/full")
        .status(125)
        .prints("ran\n")
        .says_once(["cannot write the events"]);
    run("no/folder")
        .status(125)
        .prints("")
        .says_once(["no/folder"]);
    let shared = bed.sh("rankrun --pool --events both true > both").run();
    shared.status(2).says_once(["a file of its own"]);
    run("-").status(2).says_once(["--events -"]);
}

#[test]
fn status_folds_the_launches_that_wait_for_slots_into_one_row() {
    let bed = Testbed::local();
    let script =
        "hold x; pids=$(pgrep -P $!); for i in 1 2 3; do rankrun true $i & pids+=\" $!\"; done
        echo $pids > pids; echo queued; wait";
    let running = forked(&bed, "a", script).start();
    running.wait_for("queued", 1);
    eventually("all three wait", || {
        let shown = bed
            .rankrun(&format!("--status {}", bed.read("pids").trim()))
            .run();
        let waiting = shown
            .stdout
            .lines()
            .filter(|line| line.contains("for slots"));
        shown
            .stdout
            .contains("rank say=x touch=x.up await=x.go, up")
            && matches!(Vec::from_iter(waiting)[..], [row] if row.starts_with("3 launches wait"))
    });
    bed.write("x.go", "");
    running.wait().success();
}
