//! The rows of many jobs from Python: a `rankrun.Pool`, beside threads that call another launcher.
//!
//! `from_python.py` does the work. A time includes the interpreter's start, and the pool's.

use rankrun_tests::{Testbed, cache, repository};

use crate::rows::Row;
use crate::subject::Subject;

fn command(words: [String; 4]) -> Vec<String> {
    let script = repository().join("benches/src/from_python.py");
    let start = [cache().join("pytest/bin/python"), script].map(|path| path.display().to_string());
    start.into_iter().chain(words).collect()
}

/// The command line, up to the program.
pub(crate) fn launch(subject: Subject, jobs: usize, row: &Row, bed: &Testbed) -> Vec<String> {
    let subject = match subject {
        Subject::Rankrun => "rankrun".into(),
        other => other.launcher(bed).display().to_string(),
    };
    let hosts = bed.names().get(1..).unwrap_or_default().join(",");
    command([subject, jobs.to_string(), row.ranks.to_string(), hosts])
}

/// Runs this many jobs, and prints in Markdown what the interpreter holds as they go.
pub(crate) fn soak(jobs: usize) {
    let bed = Testbed::local();
    if bed.install_python_package().is_some() {
        let words = command(["soak".into(), jobs.to_string(), "1".into(), String::new()]);
        let run = bed.command("env").args(words).arg("/bin/true");
        let run = run
            .with_python_package()
            .timeout(std::time::Duration::from_secs(3600));
        print!("\n{}", run.run().success().stdout);
    }
}
