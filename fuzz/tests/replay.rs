//! Runs each target on its seeds and on the inputs that once broke it.

use std::process::{Command, Output};

fn replay(target: &str) -> Output {
    let mut fuzz = Command::new(env!("CARGO_BIN_EXE_fuzz"));
    let scratch = tempfile::tempdir().unwrap();
    fuzz.env_clear().current_dir(&scratch);
    fuzz.env("RANKRUN_FUZZ_TARGET", target).output().unwrap()
}

#[test]
fn seeds_and_findings_break_no_property() {
    let usage = String::from_utf8(replay("").stderr).unwrap();
    let (_, targets) = usage.trim().split_once("one of: ").unwrap();
    for target in targets.split(' ') {
        let done = replay(target);
        let has_sandbox = done.status.code() != Some(3);
        let Some(()) = rankrun_tests::require(has_sandbox, "user namespaces") else {
            return;
        };
        let [inputs, error] = [&done.stdout, &done.stderr].map(|it| String::from_utf8_lossy(it));
        let last = inputs.lines().last().expect(&error);
        assert!(done.status.success(), "{target}, on b\"{last}\": {error}");
    }
}
