//! A set of CPUs or NUMA nodes, by the kernel's numbers.
//!
//! The last word is never zero, so equal sets have equal words.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// Eight times the most CPUs that Linux can be built for.
pub(crate) const MAX_CPUS: u32 = 65_536;

/// A set of CPUs or NUMA nodes, written as the kernel writes it: `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "Vec<u64>")]
pub struct CpuSet(Vec<u64>);

/// Text that is not a list or mask of CPUs.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseSetError {
    /// One item of a list.
    #[error("'{0}' is not a number or a range such as 0-3")]
    Item(String),
    /// A mask.
    #[error("'{0}' is not a hexadecimal mask such as 0xf0")]
    Mask(String),
    /// A number that no machine has, or a list longer than any machine.
    #[error("it goes past the limit of {MAX_CPUS} CPUs")]
    TooLarge,
}

impl CpuSet {
    /// Enough words for the mask of any machine.
    pub const MAX_WORDS: usize = MAX_CPUS as usize / 64;

    /// The members, in rising order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        (0..).zip(&self.0).flat_map(|(index, &word)| {
            let clear_lowest = |&rest: &u64| Some(rest & rest.wrapping_sub(1));
            std::iter::successors(Some(word), clear_lowest)
                .take_while(|&rest| rest != 0)
                .map(move |rest| index * 64 + rest.trailing_zeros())
        })
    }

    /// The bit mask, as `sched_setaffinity` and `set_mempolicy` take it.
    pub fn as_words(&self) -> &[u64] {
        &self.0
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        self.0.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// Whether there is no member.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `cpu` is a member.
    pub fn contains(&self, cpu: u32) -> bool {
        self.word(cpu as usize / 64) >> (cpu % 64) & 1 == 1
    }

    /// Whether the two sets have a member in common.
    pub fn intersects(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|(a, b)| a & b != 0)
    }

    /// The members of both sets.
    pub fn and(&self, other: &Self) -> Self {
        self.combine(|index, word| word & other.word(index))
    }

    /// The members that `other` lacks.
    pub fn without(&self, other: &Self) -> Self {
        self.combine(|index, word| word & !other.word(index))
    }

    /// Reads a hexadecimal mask, with or without `0x`.
    pub(crate) fn from_mask(text: &str) -> Result<Self, ParseSetError> {
        let text = text.trim();
        let digits = text.strip_prefix("0x").or(text.strip_prefix("0X"));
        let digits = digits.unwrap_or(text).as_bytes();
        if digits.is_empty() || !digits.iter().all(u8::is_ascii_hexdigit) {
            return Err(ParseSetError::Mask(text.into()));
        }
        if digits.len() > MAX_CPUS as usize / 4 {
            return Err(ParseSetError::TooLarge);
        }
        let word = |chunk: &[u8]| {
            let digits = chunk.iter().filter_map(|&c| char::from(c).to_digit(16));
            digits.fold(0, |word, digit| word << 4 | u64::from(digit))
        };
        Ok(digits.rchunks(16).map(word).collect::<Vec<_>>().into())
    }

    fn word(&self, index: usize) -> u64 {
        self.0.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, with: impl Fn(usize, u64) -> u64) -> Self {
        let words = self.0.iter().enumerate().map(|(i, &word)| with(i, word));
        words.collect::<Vec<_>>().into()
    }
}

/// Reads `6,0-2,8-14:2` in the order written. The stride is `taskset`'s.
pub(crate) fn parse_list(text: &str) -> Result<Vec<u32>, ParseSetError> {
    let mut list = Vec::new();
    for item in text.trim().trim_end_matches(',').split(',') {
        let bad = || ParseSetError::Item(item.into());
        let number = |text: &str| match text.trim().parse::<u64>() {
            Ok(number) if number < MAX_CPUS.into() => Ok(number as u32),
            Ok(_) => Err(ParseSetError::TooLarge),
            Err(_) => Err(bad()),
        };
        let (first, rest) = item.split_once('-').unwrap_or((item, item));
        let (last, stride) = rest.split_once(':').unwrap_or((rest, "1"));
        let (first, last, stride) = (number(first)?, number(last)?, number(stride)?);
        if first > last || stride == 0 {
            return Err(bad());
        }
        list.extend((first..=last).step_by(stride as usize));
        if list.len() > MAX_CPUS as usize {
            return Err(ParseSetError::TooLarge);
        }
    }
    Ok(list)
}

/// From a bit mask, as `sched_getaffinity` gives it.
impl From<Vec<u64>> for CpuSet {
    fn from(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self(words)
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut words = Vec::new();
        for cpu in cpus {
            let index = cpu as usize / 64;
            if words.len() <= index {
                words.resize(index + 1, 0);
            }
            words[index] |= 1 << (cpu % 64);
        }
        Self(words)
    }
}

impl FromStr for CpuSet {
    type Err = ParseSetError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Ok(parse_list(text)?.into_iter().collect())
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().collect();
        for (index, run) in cpus.chunk_by(|a, b| a + 1 == *b).enumerate() {
            write!(f, "{}{}", if index > 0 { "," } else { "" }, run[0])?;
            if let [_, .., last] = run {
                write!(f, "-{last}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{{{self}}}")
    }
}
