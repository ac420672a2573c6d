//! A rank that does what its arguments say, step by step, under any PMI launcher.
//!
//! `rank init 1:exit=3 fence finalize` has every rank initialise and rank 1 exit, while the others
//! wait in a fence. A step with `R:` or `R,S:` in front is for those ranks only.
//!
//! | Step | Effect |
//! |---|---|
//! | `init`, `init=2` | connects with PMI-1, or with PMI-2 |
//! | `fence`, `finalize`, `abort=CODE` | those PMI calls |
//! | `exchange=BYTES` | puts a value of that size, fences, then gets and checks every rank's |
//! | `get=KEY` | prints the key's value, or `missing` |
//! | `junk=TEXT` | writes the text and a newline to `PMI_FD` |
//! | `where` | prints `RANK SIZE HOST` |
//! | `say=TEXT` | prints the text |
//! | `flood=LINES`, `flood-stderr=LINES` | prints numbered lines of 72 bytes, in blocks that split them |
//! | `touch=FILE`, `await=FILE` | creates a file, or waits for it |
//! | `sleep=MILLISECONDS`, `hang` | waits, or waits for ever |
//! | `exit=CODE`, `raise=SIGNAME` | ends |

use std::error::Error;
use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

use rankrun_pmi::{Client, Version};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

struct Rank {
    number: String,
    pmi: Option<Client>,
}

fn main() -> ExitCode {
    let mut rank = Rank {
        number: variable(["PMI_RANK", "PMI_ID", "OMPI_COMM_WORLD_RANK"]),
        pmi: None,
    };
    for step in env::args().skip(1) {
        if let Err(error) = rank.take(&step) {
            eprintln!("rank {}: {step}: {error}", rank.number);
            return ExitCode::from(99);
        }
    }
    ExitCode::SUCCESS
}

/// The first of these variables that is set.
fn variable<const N: usize>(names: [&str; N]) -> String {
    let value = names.iter().find_map(|name| env::var(name).ok());
    value.unwrap_or_default()
}

impl Rank {
    fn take(&mut self, step: &str) -> Result<()> {
        let (name, value) = step.split_once('=').unwrap_or((step, ""));
        let name = match name.split_once(':') {
            Some((ranks, name)) if ranks.split(',').any(|rank| rank == self.number) => name,
            Some(_) => return Ok(()),
            None => name,
        };
        match name {
            "init" if value == "2" => self.pmi = Some(Client::from_env_with(Version::V2)?),
            "init" => self.pmi = Some(Client::from_env()?),
            "fence" => self.pmi()?.fence()?,
            "finalize" => self.pmi.take().ok_or("no init")?.finalize()?,
            "abort" => self
                .pmi
                .take()
                .ok_or("no init")?
                .abort(value.parse()?, "told to"),
            "exchange" => exchange(self.pmi()?, value.parse()?)?,
            "get" => {
                let found = self.pmi()?.get(value)?.unwrap_or(b"missing".into());
                println!("{}", String::from_utf8_lossy(&found));
            }
            "junk" => {
                // Rust has no safe way to use an inherited descriptor, and bash does.
                let script = r#"printf '%s\n' "$0" >&"$PMI_FD""#;
                Command::new("bash")
                    .args(["--norc", "-c", script, value])
                    .status()?;
            }
            "where" => {
                let size = variable(["PMI_SIZE", "OMPI_COMM_WORLD_SIZE"]);
                let host = nix::unistd::gethostname()?;
                println!("{} {size} {}", self.number, host.display());
            }
            "say" => println!("{value}"),
            "flood" => flood(&self.number, value.parse()?, io::stdout())?,
            "flood-stderr" => flood(&self.number, value.parse()?, io::stderr())?,
            "touch" => fs::write(value, "")?,
            "await" => {
                while !fs::exists(value)? {
                    thread::sleep(Duration::from_millis(5));
                }
            }
            "sleep" => thread::sleep(Duration::from_millis(value.parse()?)),
            "hang" => thread::sleep(Duration::MAX),
            "exit" => std::process::exit(value.parse()?),
            "raise" => nix::sys::signal::raise(value.parse::<nix::sys::signal::Signal>()?)?,
            _ => return Err("no such step".into()),
        }
        Ok(())
    }

    fn pmi(&mut self) -> Result<&mut Client> {
        Ok(self.pmi.as_mut().ok_or("no init")?)
    }
}

fn exchange(pmi: &mut Client, bytes: usize) -> Result<()> {
    let filler = "x".repeat(bytes.saturating_sub(8));
    let value_of = |rank: u32| format!("{rank:08}{filler}").into_bytes();
    pmi.put(format!("key-{}", pmi.rank()), value_of(pmi.rank()))?;
    pmi.fence()?;
    for rank in 0..pmi.size() {
        if pmi.get(format!("key-{rank}"))? != Some(value_of(rank)) {
            return Err(format!("the value of rank {rank} is missing or wrong").into());
        }
    }
    Ok(())
}

/// Each line is the rank in 6 columns, a space, the line's number in 9, a space and 54 dots. They
/// go out as from C's stdio, in blocks that end in the middle of a line.
fn flood(rank: &str, lines: u32, stream: impl std::os::fd::AsFd) -> Result<()> {
    const BLOCK: usize = 1 << 16;
    let mut stream = fs::File::from(stream.as_fd().try_clone_to_owned()?);
    let mut line = format!("{rank:0>6} {:09} {}\n", 0, ".".repeat(54)).into_bytes();
    let mut pending = Vec::with_capacity(BLOCK + line.len());
    for _ in 0..lines {
        pending.extend_from_slice(&line);
        if pending.len() >= BLOCK {
            stream.write_all(&pending[..BLOCK])?;
            pending.drain(..BLOCK);
        }
        // Counting in place keeps the writer far cheaper than the launcher that it is to load.
        for digit in line[7..16].iter_mut().rev() {
            *digit = if *digit == b'9' { b'0' } else { *digit + 1 };
            if *digit != b'0' {
                break;
            }
        }
    }
    Ok(stream.write_all(&pending)?)
}
