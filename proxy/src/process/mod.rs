//! Processes: starting them, learning of their end, and leaving none behind.

pub(crate) mod children;
pub mod keeper;
pub mod lookup;
pub(crate) mod spawn;
pub mod spawners;
pub(crate) mod strays;
