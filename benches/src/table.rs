//! The results as a Markdown table, with every failed run listed below it.

use std::time::Duration;

use crate::rows::Row;
use crate::subject::{LAUNCHERS, Subject};

/// One subject's runs of one row.
pub(crate) struct Times {
    pub(crate) subject: Subject,
    pub(crate) samples: Vec<Duration>,
    pub(crate) failures: Vec<String>,
}

impl Times {
    pub(crate) fn new(subject: Subject) -> Self {
        Self {
            subject,
            samples: Vec::new(),
            failures: Vec::new(),
        }
    }

    /// Whether it has failed too often to go on, since each hang takes the whole time limit.
    pub(crate) fn is_hopeless(&self) -> bool {
        self.failures.len() >= 3
    }

    /// In milliseconds.
    fn median(&self) -> Option<f64> {
        let mut sorted = self.samples.clone();
        sorted.sort_unstable();
        let last = sorted.len().checked_sub(1)?;
        Some((sorted[last / 2] + sorted[last.div_ceil(2)]).as_secs_f64() * 500.0)
    }

    fn cell(&self) -> String {
        match self.median() {
            None => "failed".into(),
            Some(median @ ..10.0) => format!("{median:.2}"),
            Some(median @ ..100.0) => format!("{median:.1}"),
            Some(median) => format!("{median:.0}"),
        }
    }
}

pub(crate) fn markdown(results: &[(&Row, Vec<Times>)], baseline: Option<Subject>) -> String {
    let mut columns = vec![Subject::Rankrun];
    columns.extend(baseline);
    columns.extend(LAUNCHERS.map(Subject::Peer));
    columns.extend([Subject::Torchrun, Subject::Copier, Subject::Floor]);
    columns.retain(|&column| results.iter().any(|(_, all)| of(all, column).is_some()));

    let mut head = vec!["Work (medians in ms)"];
    head.extend(columns.iter().map(|column| column.title()));
    head.extend([
        "Fastest peer / rankrun",
        "Target",
        "rankrun / floor",
        "Runs",
    ]);
    let mut text = format!(
        "| {} |\n|---|{}\n",
        head.join(" | "),
        "--:|".repeat(head.len() - 1)
    );
    let mut notes = String::new();

    for (row, all) in results {
        let median = |subject| of(all, subject)?.median();
        let ours = median(Subject::Rankrun);
        let peers = LAUNCHERS
            .into_iter()
            .filter_map(|peer| median(Subject::Peer(peer)))
            .chain(median(Subject::Torchrun))
            .chain(median(Subject::Copier));
        let ratio = |over: Option<f64>, under: Option<f64>| Some(format!("{:.2}x", over? / under?));

        let mut cells = vec![Some(row.title.clone())];
        cells.extend(
            columns
                .iter()
                .map(|&column| of(all, column).map(Times::cell)),
        );
        cells.push(ratio(peers.reduce(f64::min), ours));
        cells.push(row.target.map(|target| format!("{target}x")));
        cells.push(ratio(ours, median(Subject::Floor)));
        cells.push(of(all, Subject::Rankrun).map(|times| times.samples.len().to_string()));
        let cells: Vec<_> = cells.into_iter().map(Option::unwrap_or_default).collect();
        text += &format!("| {} |\n", cells.join(" | "));

        for times in all {
            if let [first, ..] = &times.failures[..] {
                let (who, count) = (times.subject.title(), times.failures.len());
                notes += &format!(
                    "\n- {}: {count} of {who}'s runs failed; the first: {first}",
                    row.name
                );
            }
        }
    }
    if !notes.is_empty() {
        text += &(notes + "\n");
    }
    text
}

fn of(all: &[Times], subject: Subject) -> Option<&Times> {
    all.iter().find(|times| times.subject == subject)
}
