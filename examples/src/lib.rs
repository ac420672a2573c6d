//! The programs in `docs/embedding.md` run as this crate's documentation tests.

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding.md")]
struct Guide;
