//! The faults that a virtual host can be given.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A fault of one virtual host. Users write it as `kill`, `pause` or `cut`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Fault {
    /// Every process of the host is killed, and the host is gone for good.
    Kill,
    /// Every process of the host is stopped. Its connections stay open.
    Pause,
    /// The host runs on, but nothing passes between it and anything else.
    Cut,
}

impl Fault {
    /// What a host with this fault is, such as `cut off`.
    pub fn participle(self) -> &'static str {
        match self {
            Self::Kill => "killed",
            Self::Pause => "paused",
            Self::Cut => "cut off",
        }
    }
}

/// A name that is not one of a [`Fault`].
#[derive(Debug, thiserror::Error)]
#[error("there is no fault {0:?}; choose kill, pause or cut")]
pub struct UnknownFault(String);

impl FromStr for Fault {
    type Err = UnknownFault;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "kill" => Ok(Self::Kill),
            "pause" => Ok(Self::Pause),
            "cut" => Ok(Self::Cut),
            _ => Err(UnknownFault(name.into())),
        }
    }
}
