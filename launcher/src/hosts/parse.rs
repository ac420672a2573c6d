//! The one grammar of host lists and host files.
//!
//! Nothing is skipped or guessed: a line is read whole, or refused with its number.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::entry::is_ipv6;
use super::error::excerpt;
use super::{Entry, Error, Fault, HostList, MAX_ENTRIES, MAX_FILE_BYTES, MAX_SLOTS, range};

/// The one setting whose value may have commas, as `binding=user:0,2` does.
const BINDING: &str = "binding=user:";

pub(super) fn list(text: &str) -> Result<HostList, Fault> {
    let mut hosts = HostList::default();
    lines(text).try_for_each(|(_, line)| items(line).try_for_each(|item| add(&mut hosts, item)))?;
    if hosts.is_empty() {
        Err(Fault::Empty)
    } else {
        Ok(hosts)
    }
}

/// Reads a file, giving each line that is not blank to `read_line`.
pub(super) fn file(
    path: &Path,
    read_line: fn(&mut HostList, &str) -> Result<(), Fault>,
) -> Result<HostList, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::Read {
            path: path.into(),
            cause,
        })?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(Error::LargeFile { path: path.into() });
    }
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let mut hosts = HostList::default();
    for (line, content) in lines(&text) {
        read_line(&mut hosts, content).map_err(|fault| Error::Line {
            path: path.into(),
            line,
            fault,
        })?;
    }
    if hosts.is_empty() {
        Err(Error::EmptyFile { path: path.into() })
    } else {
        Ok(hosts)
    }
}

pub(super) fn file_line(hosts: &mut HostList, line: &str) -> Result<(), Fault> {
    // A spreadsheet's row `node1,4,note` would otherwise pass for three hosts.
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    let mut cells = items(line);
    if line.contains(',')
        && cells.next().is_some_and(|name| !is_number(name))
        && cells.next().is_some_and(is_number)
    {
        return Err(Fault::Form(excerpt(line)));
    }
    items(line).try_for_each(|item| add(hosts, item))
}

/// The lines that hold anything, without comments, each with its number.
fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().flat_map(|line| line.split('\r')))
        .map(|(number, line)| {
            (
                number,
                line.split_once('#').map_or(line, |(before, _)| before),
            )
        })
        // Joining files with `cat` leaves byte-order marks in the middle.
        .map(|(number, line)| (number, line.trim_start_matches('\u{feff}').trim()))
        .filter(|(_, line)| !line.is_empty())
}

/// Splits a line at the commas outside brackets and lists of CPUs.
fn items(line: &str) -> impl Iterator<Item = &str> {
    let (mut in_brackets, mut in_cpus, mut end) = (false, false, 0);
    let separates = move |character: char| {
        end += character.len_utf8();
        in_brackets = (in_brackets || character == '[') && character != ']';
        let is_next_cpu = || line[end..].starts_with(|next: char| next.is_ascii_digit());
        in_cpus = line[..end].ends_with(BINDING)
            || in_cpus && !character.is_whitespace() && (character != ',' || is_next_cpu());
        character == ',' && !in_brackets && !in_cpus
    };
    line.split(separates)
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Appends the entries that one item stands for.
fn add(hosts: &mut HostList, text: &str) -> Result<(), Fault> {
    let item = Item::parse(text)?;
    let room = MAX_ENTRIES - hosts.entries.len();
    for name in range::expand(item.pattern, room)? {
        let mut entry = Entry::new(name)?;
        if let Some(user) = item.user {
            entry = entry.with_user(user)?;
        }
        if let Some(port) = item.port {
            entry = entry.with_port(port);
        }
        if let Some(slots) = item.slots {
            entry = entry.with_slots(slots);
        }
        if let Some(binding) = item.binding {
            entry = entry.with_binding(binding)?;
        }
        if let Some(interface) = item.interface {
            entry = entry.with_interface(interface)?;
        }
        hosts.push(entry);
    }
    Ok(())
}

/// `[user@]pattern[:K] [key=value]...`
struct Item<'a> {
    user: Option<&'a str>,
    pattern: &'a str,
    port: Option<u16>,
    slots: Option<u32>,
    binding: Option<&'a str>,
    interface: Option<&'a str>,
}

impl<'a> Item<'a> {
    fn parse(text: &'a str) -> Result<Self, Fault> {
        let malformed = || Fault::Form(excerpt(text));
        let (host, mut settings) = split_host(text);
        let (mut user, host) = match host.rsplit_once('@') {
            Some((user, host)) => (Some(user), host),
            None => (None, host),
        };
        let (pattern, count) = split_count(host).ok_or_else(malformed)?;
        let mut slots = count.map(self::slots).transpose()?;
        let (mut max_slots, mut port, mut binding, mut interface) = (None, None, None, None);
        while !settings.is_empty() {
            let (key, rest) = settings.split_once('=').ok_or_else(malformed)?;
            let rest = rest.trim_start();
            let (value, rest) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
            let repeated = match key.trim().to_ascii_lowercase().replace('-', "_").as_str() {
                "slots" | "cpu" | "count" => slots.replace(self::slots(value)?).is_some(),
                "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                    max_slots.replace(self::slots(value)?).is_some()
                }
                "user" | "username" | "user_name" => user.replace(value).is_some(),
                "port" => port.replace(self::port(value)?).is_some(),
                "binding" => binding.replace(value).is_some(),
                "ifhn" => interface.replace(value).is_some(),
                _ => return Err(malformed()),
            };
            if repeated {
                return Err(malformed());
            }
            settings = rest;
        }
        Ok(Self {
            user,
            pattern,
            port,
            slots: slots.or(max_slots),
            binding,
            interface,
        })
    }
}

/// Splits an item before its first `key=value`.
fn split_host(text: &str) -> (&str, &str) {
    let before_key = text.split_once('=').and_then(|(before, _)| {
        before
            .trim_end()
            .rsplit_once(char::is_whitespace)
            .map(|(host, _)| host)
    });
    let (host, settings) = text.split_at(before_key.map_or(text.len(), str::len));
    (host.trim_end(), settings)
}

/// Splits `host:K`, but not at the colons of an IPv6 address.
fn split_count(text: &str) -> Option<(&str, Option<&str>)> {
    if is_ipv6(text) {
        return Some((text, None));
    }
    let bracketed = text.strip_prefix('[').and_then(|rest| rest.split_once(']'));
    let (host, rest) = match bracketed {
        Some((address, rest)) if is_ipv6(address) => (address, rest.trim_start()),
        _ => text.split_at(text.find(':').unwrap_or(text.len())),
    };
    let host = host.trim_end();
    let is_one_word = host.contains('[') || !host.contains(char::is_whitespace);
    match rest.strip_prefix(':') {
        _ if host.is_empty() || !is_one_word => None,
        Some(count) => (!count.contains(':')).then_some((host, Some(count.trim()))),
        None => rest.is_empty().then_some((host, None)),
    }
}

fn port(text: &str) -> Result<u16, Fault> {
    let port = text.parse().ok().filter(|&port| port > 0);
    port.ok_or_else(|| Fault::Port(excerpt(text)))
}

pub(super) fn slots(text: &str) -> Result<u32, Fault> {
    let count = text.parse().ok().filter(|&count| count <= MAX_SLOTS);
    count.ok_or_else(|| Fault::Slots(excerpt(text)))
}
