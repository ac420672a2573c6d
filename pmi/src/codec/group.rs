//! The `group` field of PMI 1.2's barrier: `WORLD`, `NODE` or a list of ranks, and then `:TAG`.

use std::fmt;

use super::message::number;

/// The ranks that take part in a barrier.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GroupRanks {
    World,
    /// The ranks on the client's host.
    Node,
    /// Sorted, and without repeats.
    Listed(Vec<u32>),
}

/// Identifies a group barrier. The tag tells apart those that a rank's threads are in at once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Group {
    pub(crate) ranks: GroupRanks,
    pub(crate) tag: i32,
}

impl Group {
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let (ranks, tag) = match memchr::memchr(b':', text) {
            Some(colon) => (&text[..colon], number(&text[colon + 1..])?),
            None => (text, 0),
        };
        let ranks = match ranks {
            b"WORLD" => GroupRanks::World,
            b"NODE" => GroupRanks::Node,
            list => {
                let ranks = list.split(|&byte| byte == b',').map(number);
                let mut ranks: Vec<u32> = ranks.collect::<Option<_>>()?;
                ranks.sort_unstable();
                ranks.dedup();
                GroupRanks::Listed(ranks)
            }
        };
        Some(Self { ranks, tag })
    }

    pub(crate) fn includes(&self, local_rank: u32) -> bool {
        match &self.ranks {
            GroupRanks::World | GroupRanks::Node => true,
            GroupRanks::Listed(ranks) => ranks.binary_search(&local_rank).is_ok(),
        }
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.ranks {
            GroupRanks::World => f.write_str("WORLD")?,
            GroupRanks::Node => f.write_str("NODE")?,
            GroupRanks::Listed(ranks) => {
                let ranks: Vec<_> = ranks.iter().map(u32::to_string).collect();
                f.write_str(&ranks.join(","))?;
            }
        }
        write!(f, ":{}", self.tag)
    }
}
