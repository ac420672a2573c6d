//! Which names mean the machine that this process runs on.
//!
//! A machine that calls itself `login1` is `login1.example.org` only if that is its domain. The
//! resolver's files tell, and are read only when such a name comes up.

use std::cell::OnceCell;
use std::fs;
use std::net::IpAddr;

use nix::ifaddrs::{InterfaceAddress, getifaddrs};

use super::matching::{NameIndex, key, look_alike, short};

/// The name that always means this machine.
pub const LOCALHOST: &str = "localhost";

/// This machine's host name, from `gethostname`.
pub fn own_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    let name = name.into_string().ok().filter(|name| !name.is_empty());
    name.unwrap_or_else(|| LOCALHOST.into())
}

/// This machine's addresses, each with its interface.
pub fn own_addresses() -> nix::Result<impl Iterator<Item = (InterfaceAddress, IpAddr)>> {
    Ok(getifaddrs()?.filter_map(|entry| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        let v6 = address.as_sockaddr_in6().map(|v6| IpAddr::V6(v6.ip()));
        Some((entry, v4.or(v6)?))
    }))
}

/// Recognises this machine's names. Its addresses and full names are read on first use.
#[derive(Debug)]
pub struct ThisHost<'a> {
    name: &'a str,
    addresses: OnceCell<Vec<IpAddr>>,
    full_names: OnceCell<Vec<String>>,
}

impl<'a> ThisHost<'a> {
    /// `name` is its [own](own_name).
    pub fn new(name: &'a str) -> Self {
        Self {
            name,
            addresses: OnceCell::new(),
            full_names: OnceCell::new(),
        }
    }

    /// Whether each name means this machine. Each comes with whether it is in the scheduler's
    /// allocation. A batch script runs on an allocated host, so for those the domain is not
    /// checked.
    pub fn among<'n>(&self, names: impl Iterator<Item = (&'n str, bool)> + Clone) -> Vec<bool> {
        let only_match = NameIndex::new(names.clone().map(|(name, _)| name)).find(self.name);
        let is_this = |(index, (name, is_allocated))| {
            let is_only_match = only_match == Some(index);
            (is_only_match && is_allocated) || self.is(name).unwrap_or(is_only_match)
        };
        names.enumerate().map(is_this).collect()
    }

    /// Whether `name` is this machine. `None` if that depends on this machine's domain, and it is
    /// unknown.
    fn is(&self, name: &str) -> Option<bool> {
        if let Ok(address) = name.parse() {
            return Some(self.addresses().contains(&address));
        }
        if !look_alike(name, self.name) {
            return Some(key(name) == LOCALHOST);
        }
        match (short(name), short(self.name)) {
            (None, _) => Some(true),
            (Some(_), Some(_)) => Some(key(name) == key(self.name)),
            (Some(_), None) => {
                let known = self.full_names();
                (!known.is_empty()).then(|| known.iter().any(|full| key(full) == key(name)))
            }
        }
    }

    fn addresses(&self) -> &[IpAddr] {
        self.addresses.get_or_init(|| {
            let all = own_addresses().into_iter().flatten();
            all.map(|(_, address)| address).collect()
        })
    }

    fn full_names(&self) -> &[String] {
        self.full_names.get_or_init(|| {
            let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into();
            let [hosts, resolver]: [String; 2] = ["/etc/hosts", "/etc/resolv.conf"].map(read);
            self.full_names_in(&hosts, &resolver)
        })
    }

    /// This machine's full names: those in `/etc/hosts`, or else one for each search domain in
    /// `/etc/resolv.conf`.
    fn full_names_in(&self, hosts: &str, resolver: &str) -> Vec<String> {
        let is_own = |line: &Vec<&str>| {
            let address = line.first().and_then(|address| address.parse().ok());
            line.iter().any(|name| key(name) == key(self.name))
                || address.is_some_and(|address| self.addresses().contains(&address))
        };
        let is_full = |name: &&str| short(name).is_some() && look_alike(name, self.name);
        let listed = words(hosts).filter(is_own).flatten().filter(is_full);
        let listed: Vec<_> = listed.map(String::from).collect();
        if !listed.is_empty() {
            return listed;
        }
        let searched = words(resolver).filter(|line| matches!(line[..], ["search" | "domain", ..]));
        let domains = searched.last().into_iter().flatten().skip(1);
        let domains = domains.map(|domain| domain.trim_matches('.'));
        domains
            .filter(|domain| !domain.is_empty())
            .map(|domain| format!("{}.{domain}", self.name))
            .collect()
    }
}

/// The words of each line, without comments.
fn words(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| {
        let line = line.split_once('#').map_or(line, |(before, _)| before);
        line.split_whitespace().collect()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Those of `names` that mean a machine with these files. A `*` marks an allocated one.
    fn own(name: &str, hosts: &str, resolver: &str, names: &str) -> String {
        let host = ThisHost::new(name);
        host.addresses.get_or_init(|| vec![[192, 0, 2, 9].into()]);
        host.full_names
            .get_or_init(|| host.full_names_in(hosts, resolver));
        let marked = names
            .split(' ')
            .map(|n| (n.trim_end_matches('*'), n.ends_with('*')));
        let found = marked.clone().zip(host.among(marked));
        let found = found.filter_map(|((name, _), is_this)| is_this.then_some(name));
        Vec::from_iter(found).join(" ")
    }

    #[test]
    fn a_full_name_is_this_machine_only_in_its_own_domain() {
        let table = "192.0.2.1 m.one m # m.two\n192.0.2.2 m.two\n192.0.2.9 m.fast";
        assert_eq!(own("m", table, "", "m.fast 192.0.2.9"), "m.fast 192.0.2.9");
        assert_eq!(own("m", table, "search two", "m.two"), "");
        assert_eq!(
            own("m", table, "", "m.two M.one m x LocalHost"),
            "M.one m LocalHost"
        );
        assert_eq!(own("m", "", "search one two.", "m.three m.two"), "m.two");
        assert_eq!(own("m.one", "", "", "m.two m m.one"), "m m.one");
        assert_eq!(own("m", table, "", "m.two*"), "m.two");
    }

    #[test]
    fn with_no_known_domain_the_only_full_name_that_fits_is_this_machine() {
        assert_eq!(own("m", "", "search .", "x m.one"), "m.one");
        assert_eq!(own("m", "", "", "m.one m.two"), "");
    }

    #[test]
    fn short_and_allocated_names_need_no_file() {
        let host = ThisHost::new("m");
        assert_eq!(
            host.among([("m", false), ("x.one", false)].into_iter()),
            [true, false]
        );
        assert_eq!(host.among([("m.one", true)].into_iter()), [true]);
        assert!(host.full_names.get().is_none() && host.addresses.get().is_none());
    }
}
