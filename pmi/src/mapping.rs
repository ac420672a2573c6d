//! `PMI_process_mapping`, from which MPI learns which ranks share a host.
//!
//! The text is `(vector,(first_host,hosts,ranks_per_host),...)`. Only plain triples are used, and
//! they cover every rank: Intel MPI does not repeat a short pattern, and both it and MPICH 4 crash
//! on the newer notations. Without a mapping all clients find their neighbours by themselves, so
//! sending no mapping is better than sending a truncated one.

use std::collections::HashMap;

use crate::limits;

/// Describes a placement, given as runs of consecutive ranks: `(host, how many ranks)`.
///
/// Hosts may be numbered in any way. Returns `None` if there are no ranks, or as soon as the text
/// grows longer than [`limits::MAPPING`].
///
/// ```
/// let mapping = rankrun_pmi::process_mapping([(7, 24), (3, 24)]);
/// assert_eq!(mapping.as_deref(), Some("(vector,(0,2,24))"));
/// ```
pub fn process_mapping(runs: impl IntoIterator<Item = (u32, u32)>) -> Option<String> {
    let mut runs = runs.into_iter().filter(|&(_, ranks)| ranks > 0).peekable();
    let mut numbers = HashMap::new();
    let mut blocks = std::iter::from_fn(|| {
        let (host, ranks) = runs.next()?;
        let mut ranks = u64::from(ranks);
        while let Some((_, more)) = runs.next_if(|&(next, _)| next == host) {
            ranks += u64::from(more);
        }
        let unused = numbers.len();
        Some((*numbers.entry(host).or_insert(unused), ranks))
    })
    .peekable();

    blocks.peek()?;
    let mut text = String::from("(vector");
    while let Some((first, ranks)) = blocks.next() {
        let mut hosts = 1;
        while blocks.next_if_eq(&(first + hosts, ranks)).is_some() {
            hosts += 1;
        }
        text += &format!(",({first},{hosts},{ranks})");
        if text.len() >= limits::MAPPING {
            return None;
        }
    }
    Some(text + ")")
}
