//! Coverage-guided fuzzing of the parsers that rankrun has written itself.
//!
//! `RANKRUN_FUZZ_TARGET` names one of the [`targets`], which runs in a [`sandbox`]. With the feature
//! `libfuzzer`, as `scripts/fuzz` builds it, this program is libFuzzer. Without that feature, it runs the
//! target's seeds, its findings, and then the files that are its arguments.
#![cfg_attr(feature = "libfuzzer", no_main)]

mod sandbox;
mod targets;

use std::sync::LazyLock;

use self::targets::{ALL, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("RANKRUN_FUZZ_TARGET").unwrap_or_default();
    let found = ALL.iter().find(|target| target.name == name);
    found.unwrap_or_else(|| {
        let names = ALL.each_ref().map(|target| target.name).join(" ");
        eprintln!("RANKRUN_FUZZ_TARGET must be one of: {names}");
        std::process::exit(2)
    })
});

/// Enters the sandbox, and writes the seeds to the folder `seeds`. Returns them.
fn start() -> Vec<Vec<u8>> {
    let target = *TARGET;
    if let Err(error) = sandbox::enter() {
        eprintln!("cannot make the sandbox, which needs root or user namespaces: {error}");
        std::process::exit(3);
    }
    let (seeds, folder) = ((target.seeds)(), format!("{}/seeds", sandbox::OUTPUT));
    std::fs::create_dir_all(&folder).unwrap();
    for (number, seed) in seeds.iter().enumerate() {
        std::fs::write(format!("{folder}/{number}"), seed).unwrap();
    }
    seeds
}

libfuzzer_sys::fuzz_target!(init: start(), |input: &[u8]| {
    (TARGET.run)(input);
});

#[cfg(not(feature = "libfuzzer"))]
fn main() {
    let files = std::env::args_os().skip(1).map(std::fs::read);
    let files: Vec<_> = files.collect::<Result<_, _>>().expect("files of inputs");
    let seeds = start();
    let run = |input: &[u8]| {
        println!("{}", input.escape_ascii());
        (TARGET.run)(input)
    };
    for seed in seeds {
        assert!(run(&seed), "this seed is refused, and so tests little");
    }
    let findings = TARGET.findings.iter().copied();
    for input in findings.chain(files.iter().map(Vec::as_slice)) {
        run(input);
    }
}
