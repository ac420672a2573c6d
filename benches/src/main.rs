//! Times rankrun, every installed peer and the floor, and prints medians and ratios in Markdown.
//!
//! The subjects of a row take turns, each round starting with another, so that a change in the
//! machine's load falls on all alike. A first round warms the caches and is not counted. Every run
//! has a time limit and a check of its output, and one that fails is reported, never timed.

mod embedder;
mod floor;
mod python;
mod restart;
mod rows;
mod scheduler;
mod staging;
mod stopwatch;
mod subject;
mod table;

use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use rankrun_tests::Testbed;

use rows::{Row, Work};
use subject::Subject;
use table::Times;

/// Time rankrun beside its peers and the floor. Rows with several hosts need root.
#[derive(Parser)]
struct Options {
    /// Time only the rows whose names start with one of these
    rows: Vec<String>,
    /// List the rows
    #[arg(long)]
    list: bool,
    /// The most rounds for a row
    #[arg(long, default_value_t = 101)]
    rounds: usize,
    /// After five rounds, start no more once a row's timed runs add up to this
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    budget: u64,
    /// The time limit of one run
    #[arg(long, value_name = "SECONDS", default_value_t = 20)]
    timeout: u64,
    /// Time only these of the peers [default: all that are installed]
    #[arg(long, value_delimiter = ',', value_parser = subject::LAUNCHERS.map(|mpi| mpi.name()))]
    peers: Vec<String>,
    /// Time another build of rankrun too
    #[arg(long, value_name = "PATH", value_parser = baseline)]
    baseline: Option<Subject>,
    /// Time no rows: run this many jobs through the library and from Python, and show memory and descriptors
    #[arg(long, value_name = "JOBS", conflicts_with = "rows")]
    soak: Option<usize>,
}

fn baseline(path: &str) -> std::io::Result<Subject> {
    let path = std::fs::canonicalize(path)?;
    Ok(Subject::Baseline(Box::leak(path.into())))
}

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    rankrun::serve_if_proxy();
    // The floor, stopwatch and embedder are modes of this program, so that one `cargo run` builds all that is needed.
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.split_first() {
        Some((mode, args)) if mode == floor::FLAG => Ok(floor::run(args)?),
        Some((mode, args)) if mode == stopwatch::FLAG => Ok(stopwatch::run(args)?),
        Some((mode, args)) if mode == embedder::FLAG => {
            embedder::run(args).map(|()| ExitCode::SUCCESS)
        }
        _ => match Options::parse() {
            Options {
                soak: Some(jobs), ..
            } => {
                embedder::soak(jobs)?;
                python::soak(jobs);
                Ok(ExitCode::SUCCESS)
            }
            options => Ok(compare(&options)),
        },
    }
}

fn compare(options: &Options) -> ExitCode {
    let all = rows::all();
    let selects = |prefix: &String, row: &Row| row.name.starts_with(prefix);
    if let Some(name) = options
        .rows
        .iter()
        .find(|name| !all.iter().any(|row| selects(name, row)))
    {
        eprintln!("no row starts with {name}; --list shows them");
        return ExitCode::from(2);
    }
    let rows = all.iter().filter(|row| {
        options.rows.is_empty() || options.rows.iter().any(|name| selects(name, row))
    });
    if options.list {
        rows.for_each(|row| println!("{:20} {}", row.name, row.title));
        return ExitCode::SUCCESS;
    }
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build, so its figures mean nothing. Use --release.");
    }

    let results: Vec<_> = rows
        .filter_map(|row| Some((row, time(row, options)?)))
        .collect();
    print!("{}", table::markdown(&results, options.baseline));
    let mut times = results.iter().flat_map(|(_, times)| times);
    let failed = times.any(|t| t.subject == Subject::Rankrun && !t.failures.is_empty());
    ExitCode::from(u8::from(failed))
}

/// It is `None` if the row needs something that is missing.
fn time(row: &Row, options: &Options) -> Option<Vec<Times>> {
    eprintln!("{}: {}", row.name, row.title);
    let bed = row.testbed()?;
    let program = row.program(&bed)?;
    let _job = scheduler::allocate(row, &bed);
    let wanted = |subject: &Subject| match subject {
        Subject::Peer(mpi) => {
            options.peers.is_empty() || options.peers.contains(&mpi.name().into())
        }
        _ => true,
    };
    // The embedder and the Python package hold only this build of the library.
    let baseline = options
        .baseline
        .filter(|_| !matches!(row.work, Work::Jobs | Work::FromPython(..)));
    let subjects = row.subjects().filter(wanted).chain(baseline);
    let mut all: Vec<_> = subjects.map(Times::new).collect();

    for round in 0..=options.rounds {
        let spent: Duration = all.iter().flat_map(|times| &times.samples).sum();
        if round > 5 && spent.as_secs() >= options.budget {
            break;
        }
        all.rotate_left(1);
        for times in all.iter_mut().filter(|times| !times.is_hopeless()) {
            match once(&bed, row, times.subject, &program, options.timeout) {
                Ok(_) if round == 0 => {}
                Ok(time) => times.samples.push(time),
                Err(why) => times.failures.push(why),
            }
        }
    }
    Some(all)
}

fn once(
    bed: &Testbed,
    row: &Row,
    subject: Subject,
    program: &[String],
    timeout: u64,
) -> Result<Duration, String> {
    let (around, interrupt) = (subject.wrapper(row, bed), row.work == Work::Interrupted);
    let mut launch = subject.launch(row, bed);
    if row.work == Work::Stage {
        launch = staging::command(subject, row, bed, &launch);
    }
    let mut run = stopwatch::command(bed, &around, timeout, interrupt)
        .args(launch)
        .args(program);
    for mpi in [subject.library(), row.library()].into_iter().flatten() {
        run = run.mpi(mpi);
    }
    if matches!(row.work, Work::FromPython(..)) {
        run = run.with_python_package();
    }
    if matches!(row.work, Work::Spawn(_)) {
        // Open MPI's two worlds meet over TCP, and with several interfaces can miss each other.
        run = run.env("OMPI_MCA_btl_tcp_if_include", "lo");
    }
    let reading = stopwatch::read(run)?;
    row.check(bed, subject, &reading)?;
    match row.work {
        Work::Restart(_) => restart::elapsed(row, bed).ok_or("not every rank started again".into()),
        _ => Ok(reading.elapsed),
    }
}
