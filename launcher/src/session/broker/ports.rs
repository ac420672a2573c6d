//! Finds the calls of Open MPI's `MPI_Comm_connect` and `MPI_Comm_accept` that nobody will answer.
//!
//! A port is called `JOB.RANK:RANDOM`, after the rank that opened it. The root of each side
//! publishes its members under `PORT:connect` or `PORT:accept`, and waits for the other key.

use std::time::Duration;

use rankrun_pmi::{Namespace, Value};

use super::{BrokerNotice, RequestBroker};

/// How often waiting lookups are checked.
pub(super) const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// How long a rank waits on a port of no known world. A version of Open MPI that computes its job
/// ids in a new way then still connects to a port whose owner is ready, as a spawn's parent is.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a rank waits for a partner outside a pool before the user is told.
pub(crate) const PARTNER_TIMEOUT: Duration = Duration::from_secs(10);

impl RequestBroker {
    /// Tells the launches of their ranks that wait on a port in vain, once for each call.
    pub(super) fn check_ports(&mut self, now: Duration) {
        let mut notices = Vec::new();
        let waiters = self.names.waiters.iter().enumerate();
        for (index, waiter) in waiters.filter(|(_, waiter)| !waiter.is_reported) {
            let (namespace, waited) = (waiter.requester.namespace, now - waiter.since);
            let (Some(rank), Some(world), Some((port, job, awaited))) = (
                waiter.requester.rank,
                self.worlds.get(namespace),
                split_key(&waiter.keys),
            ) else {
                continue;
            };
            let is_owner = |world| job_ids(world).contains(&job);
            let notice = match awaited {
                "accept" if waited >= CONNECT_TIMEOUT && !self.worlds.running().any(is_owner) => {
                    BrokerNotice::UnknownPort { rank }
                }
                // A parent accepts its children, which may take any time to start.
                "connect" if waited >= PARTNER_TIMEOUT && !self.is_pool && !self.has_spawned => {
                    // `.*` stands for all ranks of a world.
                    let members = self.names.peek(format!("{port}:accept").as_bytes());
                    let is_whole_world = matches!(members, Some(Value::Text(text))
                        if text.windows(2).any(|pair| pair == b".*"));
                    BrokerNotice::NobodyConnects {
                        rank,
                        is_whole_launch: is_whole_world || world.spec.world.size == 1,
                    }
                }
                _ => continue,
            };
            notices.push((index, namespace, notice));
        }
        for (index, namespace, notice) in notices {
            self.names.waiters[index].is_reported = true;
            self.tell(namespace, notice);
        }
    }
}

/// Splits the key of a lookup into a port, the job id in that, and the rest.
fn split_key(keys: &[Vec<u8>]) -> Option<(&str, u32, &str)> {
    let [key] = keys else { return None };
    let (port, rest) = str::from_utf8(key).ok()?.rsplit_once(':')?;
    let (job, tail) = port.split_once('.')?;
    let (rank, random) = tail.split_once(':')?;
    rank.parse::<u32>().and(random.parse::<u32>()).ok()?;
    Some((port, job.parse().ok()?, rest))
}

/// The job ids that Open MPI 4 and 5 derive from a namespace.
fn job_ids(namespace: Namespace) -> [u32; 2] {
    let name = namespace.name();
    let (family, number) = name.split_once('@').unwrap_or_default();
    let (family, number) = (hash(family), number.parse::<u32>().unwrap_or_default());
    let family = (family >> 16) ^ (family & 0xffff);
    [hash(&name) & !0x8000, (family << 16) | (number & 0xffff)]
}

/// Jenkins's one-at-a-time hash.
fn hash(text: &str) -> u32 {
    let mixed = text.bytes().fold(0u32, |hash, byte| {
        let hash = hash.wrapping_add(byte.into()).wrapping_mul(1 + (1 << 10));
        hash ^ (hash >> 6)
    });
    let hash = mixed.wrapping_mul(1 + (1 << 3));
    (hash ^ (hash >> 11)).wrapping_mul(1 + (1 << 15))
}
