//! Merges the stack traces of many ranks into one tree, which branches where they differ.
//!
//! At each branch the smallest group comes last, so the text ends with the outlier.

use std::cmp::Reverse;
use std::fmt::{self, Display, Formatter};

use rankrun_tree::protocol::StackFrame;

use super::{RankGroup, RankStatus};

/// Displays the tree of each world after an empty line, and then why the other ranks have no stack.
pub(super) struct Stacks<'a>(pub(super) &'a [RankStatus]);

impl Display for Stacks<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write(f, self.0)
    }
}

fn write(f: &mut Formatter<'_>, ranks: &[RankStatus]) -> fmt::Result {
    let traced = ranks.iter().filter(|rank| !frames(rank).is_empty());
    for world in RankGroup::by(traced, |_| ()) {
        writeln!(f)?;
        write_branch(f, &world, 0, 0)?;
    }
    fn trace_error(rank: &RankStatus) -> Option<String> {
        Some(rank.view.stack.as_ref()?.as_ref().err()?.to_string())
    }
    let untraced = ranks.iter().filter(|rank| trace_error(rank).is_some());
    for group in RankGroup::by(untraced, trace_error) {
        if let Some(why) = trace_error(group.first()) {
            writeln!(f, "no stack of {}: {why}", group.name())?;
        }
    }
    Ok(())
}

/// A rank's frames, from the outermost to its first MPI call. Deeper frames are the library's
/// polling loop, and differ between ranks by chance.
fn frames(rank: &RankStatus) -> &[StackFrame] {
    let Some(Ok(frames)) = &rank.view.stack else {
        return &[];
    };
    let is_mpi_call = |frame: &StackFrame| {
        ["MPI_", "PMPI_"]
            .iter()
            .any(|p| frame.function.starts_with(p))
    };
    let end = frames.iter().position(is_mpi_call);
    &frames[..end.map_or(frames.len(), |at| at + 1)]
}

/// Writes the stacks of a group whose first `depth` frames are equal.
fn write_branch(
    f: &mut Formatter<'_>,
    group: &RankGroup<'_>,
    depth: usize,
    indent: usize,
) -> fmt::Result {
    writeln!(f, "{:indent$}{}:", "", group.name())?;
    let indent = indent + 2;
    for depth in depth.. {
        let mut branches = RankGroup::by(group.0.iter().copied(), |rank| frames(rank).get(depth));
        if branches.len() > 1 {
            branches.retain(|branch| depth < frames(branch.first()).len());
            branches.sort_by_key(|branch| Reverse(branch.0.len()));
            return branches
                .iter()
                .try_for_each(|branch| write_branch(f, branch, depth, indent));
        }
        let Some(StackFrame {
            function, source, ..
        }) = frames(group.first()).get(depth)
        else {
            break;
        };
        let source = source.as_ref().map(|source| format!(" at {source}"));
        writeln!(f, "{:indent$}{function}{}", "", source.unwrap_or_default())?;
    }
    Ok(())
}
