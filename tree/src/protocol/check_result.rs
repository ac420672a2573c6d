//! The results of `--check` on one host.

use serde::{Deserialize, Serialize};

/// Something about a host that is checked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CheckKind {
    /// Whether its proxy starts and answers.
    Reachable,
    /// How far its time of day is from the launcher's.
    Clock,
    /// Whether the working directory can be entered.
    Directory,
    /// Whether the program is there and can be run, and its size.
    Program,
    /// Whether the loader finds the program's shared libraries.
    Libraries,
    /// How many CPUs the job may use, and whether its ranks can be bound as it asks.
    Cpus,
    /// How much memory a rank may lock.
    Memlock,
    /// The GPUs that work, and whether the ranks can have those that the job asks for.
    Gpus,
    /// The result of the site's health command.
    Health,
}

/// The result of one check on one host.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// What was checked.
    pub kind: CheckKind,
    /// The result in a word or two, which is the same on hosts that are alike.
    pub value: String,
    /// The things that the value counts, such as each GPU.
    pub items: Vec<String>,
    /// What else the user should know, though the job can run.
    pub remark: Option<String>,
    /// Why the job cannot run on this host.
    pub problem: Option<String>,
}

impl CheckResult {
    /// A check that found `value`, and nothing that keeps the job from running.
    pub fn passed(kind: CheckKind, value: String) -> Self {
        Self {
            kind,
            value,
            items: Vec::new(),
            remark: None,
            problem: None,
        }
    }

    /// A check that failed with `problem`.
    pub fn failed(kind: CheckKind, problem: impl std::fmt::Display) -> Self {
        Self {
            problem: Some(problem.to_string()),
            ..Self::passed(kind, "FAILED".into())
        }
    }
}
