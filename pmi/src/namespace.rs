//! Identifies a world among those of all launches, and gives it a name for PMIx.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Random bytes that identify one attempt of a launch, and make its namespaces unguessable. libpmix
/// admits any process of the same user that knows the namespace.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Secret([u8; 16]);

impl From<[u8; 16]> for Secret {
    fn from(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }
}

impl Secret {
    /// The namespace of the launch's world with this number.
    pub fn namespace(self, world: u32) -> Namespace {
        Namespace {
            launch: self,
            world,
        }
    }

    /// The number that world 0 has in its name. Open MPI 5 identifies a world by that number, which
    /// must fit 15 bits, and a 16-bit hash of the secret. The hash alone would be the same for one
    /// pair of launches in 65,536.
    fn first_job_number(self) -> u64 {
        1 + (u128::from_le_bytes(self.0) % 4096) as u64
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// One world of one launch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Namespace {
    /// The launch's secret.
    pub launch: Secret,
    /// The world's number within the launch.
    pub world: u32,
}

impl Namespace {
    /// PMIx's name for it. That contains the secret, so it belongs in no log or argument.
    pub fn name(self) -> String {
        let number = self.launch.first_job_number() + u64::from(self.world);
        format!("{:032x}@{number}", u128::from_le_bytes(self.launch.0))
    }

    /// The inverse of [`name`](Self::name). `None` for any other text.
    pub fn parse(name: &str) -> Option<Self> {
        let (secret, number) = name.split_once('@')?;
        let launch = Secret(u128::from_str_radix(secret, 16).ok()?.to_le_bytes());
        let world = (number.parse::<u64>().ok()?).checked_sub(launch.first_job_number())?;
        Some(launch.namespace(world.try_into().ok()?)).filter(|parsed| parsed.name() == name)
    }
}
