//! Chooses the address and port at which the ranks of a PyTorch or JAX job reach rank 0.
//!
//! The host's name will not do: it may be an ssh alias or `localhost`, or resolve to 127.0.1.1. So
//! the hosts list their addresses, and one of rank 0's is chosen by comparing the lists.

use std::cmp::Reverse;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rankrun_tree::protocol::{
    HostAddress, HostError, HostNetwork, NetworkQuery, Query, QueryAnswer, Rendezvous, WorldSpec,
};

use super::pipeline::Prepared;
use super::{Failures, Launch, Purpose};
use crate::Failure;

/// Why rank 0's host has no address to offer.
#[derive(Debug, PartialEq, thiserror::Error)]
enum NoAddress {
    #[error("-iface names '{wanted}', but the interfaces with an address are: {}", known.join(", "))]
    Interface { wanted: String, known: Vec<String> },
    #[error("it has only loopback addresses, or those that another of the job's hosts has too")]
    NoneOfItsOwn,
}

impl Launch {
    /// Gives the world `spec` its rendezvous, if the job has a framework.
    pub(crate) async fn arrange_rendezvous(
        &mut self,
        prepared: &Prepared,
        spec: &mut WorldSpec,
    ) -> Result<(), Failures> {
        let Some(framework) = self.job.framework else {
            return Ok(());
        };
        let network = self.job.launcher.config.network.clone();
        // A world's hosts are in the order of their lowest ranks.
        let (first, first_name) = spec.hosts[0].clone();
        let query = NetworkQuery {
            first,
            ports: network.ports,
            spans_hosts: spec.hosts.len() > 1,
        };
        let extract = |answer| match answer {
            QueryAnswer::Network(network) => Some(network),
            _ => None,
        };
        let (hosts, ids) = (&prepared.placement.hosts, &prepared.ids);
        let answers = self.ask(hosts, ids, Query::Network(query), None, extract);
        let answers = answers.await?.accept_for(Purpose::Run)?.by_host;
        // Rank 0's host answers once for each name that it has in the placement.
        let (own, others): (Vec<_>, Vec<_>) =
            (answers.into_iter().flatten()).partition(|answer| answer.port.is_some());

        let refuse = |error: String| Failure::Host {
            hosts: vec![first_name.clone()],
            host_error: HostError::System {
                action: "find an address at which the other hosts reach rank 0".into(),
                error,
            },
        };
        let own = own.first().and_then(|own| Some((own, own.port?)));
        let (own, port) = own.ok_or_else(|| refuse("it did not answer".into()))?;
        let ip = match query.spans_hosts {
            false => Ipv4Addr::LOCALHOST.into(),
            true => choose(own, &others, network.interface.as_deref())
                .map_err(|error| refuse(error.to_string()))?,
        };
        let run_id = self.run_id.get_or_insert_with(|| spec.world.name.clone());
        spec.rendezvous = Some(Rendezvous {
            framework,
            address: SocketAddr::new(ip, port),
            run_id: run_id.clone(),
        });
        Ok(())
    }
}

/// The address of `first` that `others` are most likely to reach.
///
/// One that another host has too, as on Docker's bridge, would lead that host to itself. Of the
/// rest, the one whose subnet holds the most hosts wins, then the one of the host's name, then IPv4.
fn choose(
    first: &HostNetwork,
    others: &[HostNetwork],
    interface: Option<&str>,
) -> Result<IpAddr, NoAddress> {
    let hosts_with = |test: &dyn Fn(IpAddr) -> bool| {
        let has_one = |host: &&HostNetwork| host.addresses.iter().any(|other| test(other.ip));
        others.iter().filter(has_one).count()
    };
    // Proxies in containers that share a network namespace, or on two names of one machine.
    if others.iter().all(|host| host.addresses == first.addresses) {
        return Ok(Ipv4Addr::LOCALHOST.into());
    }
    let elsewhere = |ip| {
        let machines = others.iter().filter(|it| it.addresses != first.addresses);
        machines.flat_map(|it| &it.addresses).any(|it| it.ip == ip)
    };
    let candidates = first.addresses.iter().filter(|own| match interface {
        Some(wanted) => own.interface == wanted,
        None => !elsewhere(own.ip),
    });
    let best = candidates.min_by_key(|own| {
        let neighbours = hosts_with(&|ip| is_in_subnet(own, ip));
        let is_named = first.named.contains(&own.ip);
        (Reverse(neighbours), Reverse(is_named), own.ip.is_ipv6())
    });
    best.map(|own| own.ip).ok_or_else(|| match interface {
        None => NoAddress::NoneOfItsOwn,
        Some(wanted) => {
            let mut known = Vec::from_iter(first.addresses.iter().map(|it| it.interface.clone()));
            known.sort();
            known.dedup();
            let wanted = wanted.into();
            NoAddress::Interface { wanted, known }
        }
    })
}

fn is_in_subnet(subnet: &HostAddress, ip: IpAddr) -> bool {
    let common_bits = match (subnet.ip, ip) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return false,
    };
    common_bits >= subnet.prefix
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host is a list of `INTERFACE=ADDRESS/PREFIX`. A `*` marks the address of its name.
    fn chosen(hosts: &[&str], interface: Option<&str>) -> Result<String, NoAddress> {
        let parse = |text: &&str| {
            let mut host = HostNetwork::default();
            for entry in text.split_whitespace() {
                let fields: Vec<_> = entry.trim_end_matches('*').split(['=', '/']).collect();
                let ip = fields[1].parse().unwrap();
                host.named.extend(entry.ends_with('*').then_some(ip));
                host.addresses.push(HostAddress {
                    interface: fields[0].into(),
                    ip,
                    prefix: fields[2].parse().unwrap(),
                });
            }
            host
        };
        let hosts: Vec<_> = hosts.iter().map(parse).collect();
        choose(&hosts[0], &hosts[1..], interface).map(|ip| ip.to_string())
    }

    #[test]
    fn a_shared_subnet_beats_the_hosts_name_which_beats_the_order() {
        let login = "wan=192.0.2.1/24* eth=10.0.0.1/24";
        assert_eq!(
            chosen(&[login, "eth=10.0.0.2/24"], None).unwrap(),
            "10.0.0.1"
        );
        let both = [
            "eth=10.0.0.1/24 ib=10.1.0.1/24*",
            "eth=10.0.0.2/24 ib=10.1.0.2/24",
        ];
        assert_eq!(chosen(&both, None).unwrap(), "10.1.0.1");
        assert_eq!(chosen(&both, Some("eth")).unwrap(), "10.0.0.1");
        let routed = ["br=172.18.0.1/16 eth=10.0.0.1/24*", "eth=10.0.9.2/24"];
        assert_eq!(chosen(&routed, None).unwrap(), "10.0.0.1");
    }

    #[test]
    fn ipv6_is_chosen_only_where_it_is_the_better_route() {
        let first = "eth=fd00::1/64 eth=10.0.0.1/24";
        let dual = "eth=fd00::2/64 eth=10.0.0.2/24";
        assert_eq!(chosen(&[first, dual], None).unwrap(), "10.0.0.1");
        assert_eq!(chosen(&[first, "eth=fd00::2/64"], None).unwrap(), "fd00::1");
    }

    #[test]
    fn an_address_that_another_machine_has_too_is_never_chosen() {
        let first = "docker=172.17.0.1/16* eth=10.0.0.1/24";
        let other = "docker=172.17.0.1/16 eth=10.0.9.2/24";
        assert_eq!(chosen(&[first, other], None).unwrap(), "10.0.0.1");
        assert_eq!(chosen(&[first, first, other], None).unwrap(), "10.0.0.1");
        assert_eq!(chosen(&[first, first], None).unwrap(), "127.0.0.1");
        let refused = chosen(&["docker=172.17.0.1/16", other], None);
        assert_eq!(refused, Err(NoAddress::NoneOfItsOwn));
    }
}
