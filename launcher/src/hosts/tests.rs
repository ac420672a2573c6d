//! Host lists, host files and allocations, as people and schedulers write them.

use std::collections::BTreeSet;
use std::io::Write;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tempfile::NamedTempFile;

use super::*;

/// A list in its plainest spelling.
fn show(list: &HostList) -> String {
    let show = |entry: &Entry| {
        let user = entry
            .user()
            .map(|user| format!("{user}@"))
            .unwrap_or_default();
        let slots = entry
            .slots()
            .map(|slots| format!("*{slots}"))
            .unwrap_or_default();
        let port = entry.port().map(|port| format!("/{port}"));
        format!("{user}{}{}{slots}", entry.name(), port.unwrap_or_default())
    };
    list.entries()
        .iter()
        .map(show)
        .collect::<Vec<_>>()
        .join(" ")
}

fn file(content: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    file
}

fn allocation(vars: &[(&str, &str)]) -> Result<(Scheduler, String), String> {
    let lookup = |name: &str| {
        vars.iter()
            .find(|var| var.0 == name)
            .map(|var| var.1.into())
    };
    let found = Allocation::from_vars(lookup)
        .map_err(|error| error.to_string())?
        .unwrap();
    Ok((found.scheduler, show(&found.hosts)))
}

#[test]
fn every_accepted_form_is_read() {
    for (text, expected) in [
        ("a,b", "a b"),
        ("a:2, b : 3,", "a*2 b*3"),
        ("a,a,b,a", "a a b a"),
        ("a slots=2 max_slots=8", "a*2"),
        ("a\tslots = 2   max-slots =8", "a*2"),
        ("a max_slots=8", "a*8"),
        ("a slots=2 port=2222,b slots-max=3", "a/2222*2 b*3"),
        ("a:2 user=ann", "ann@a*2"),
        ("ann@example.org@a.test:2", "ann@example.org@a.test*2"),
        ("n[08-10,12]:2,x", "n08*2 n09*2 n10*2 n12*2 x"),
        ("r[1-2]n[9-10]-ib", "r1n9-ib r1n10-ib r2n9-ib r2n10-ib"),
        ("[1-2]", "1 2"),
        ("10.0.0.[1-2] slots=4", "10.0.0.1*4 10.0.0.2*4"),
        (
            "::1\n[::1]:2\n[fe80::1%eth0]\nme@::2 slots=3",
            "::1 ::1*2 fe80::1%eth0 me@::2*3",
        ),
    ] {
        assert_eq!(show(&HostList::parse(text).unwrap()), expected, "{text}");
    }
}

#[test]
fn malformed_entries_are_refused_with_their_cause() {
    for (text, cause) in [
        ("", "names no host"),
        (" , # none", "names no host"),
        ("127.0.0.1 a", "accepted forms"),
        ("a:2:ib0", "accepted forms"),
        ("a:2 slots=3", "accepted forms"),
        ("a sockets=3", "accepted forms"),
        (":2", "accepted forms"),
        ("a port=0", "not a port"),
        ("a port=65536", "not a port"),
        ("a:", "number of slots"),
        ("a:-1", "number of slots"),
        ("a:1000001", "number of slots"),
        ("-oProxyCommand=x", "not a host name"),
        ("a;b", "not a host name"),
        ("$(id)", "not a host name"),
        ("a]", "not a host name"),
        ("-l@a", "not a user name"),
        ("n[3-1]", "low to high"),
        ("n[1-", "low to high"),
        ("n[]", "low to high"),
        ("n[1-1000000000]", "limit of 2000000"),
        ("a[1-99999999999]b[1-99999999999]", "limit of 2000000"),
    ] {
        let message = HostList::parse(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{text}: {message}");
    }
}

#[test]
fn a_file_reads_alike_however_it_was_saved() {
    let text = "a:2\nb slots=2 # note\n\n  a";
    let utf16 = format!("\u{feff}{text}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    let windows = format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")).into_bytes();
    let latin1 = [text.as_bytes(), b" # caf\xe9"].concat();
    for bytes in [
        text.into(),
        text.replace('\n', "\r").into_bytes(),
        windows,
        utf16,
        latin1,
    ] {
        assert_eq!(
            show(&HostList::from_file(file(bytes)).unwrap()),
            "a*2 b*2 a"
        );
    }
}

#[test]
fn a_bad_file_is_named_with_its_line() {
    for bad in ["127.0.0.1 a", "node1,4", "a,4,", "a,4,gpu", "\u{1b}[2J"] {
        let file = file(format!("a\r\n\r\n{bad}\r\n"));
        let message = HostList::from_file(&file).unwrap_err().to_string();
        assert!(
            message.starts_with(&format!("{}, line 3: ", file.path().display())),
            "{message}"
        );
        assert!(!message.contains(char::is_control), "{message}");
    }
    assert!(matches!(
        HostList::from_file(file("# none\n")),
        Err(Error::EmptyFile { .. })
    ));
    assert!(matches!(
        HostList::from_file("/dev/zero"),
        Err(Error::LargeFile { .. })
    ));
    assert!(matches!(HostList::from_file("/"), Err(Error::Read { .. })));
}

#[test]
fn exclusion_matches_short_and_full_names_but_no_part_of_an_address() {
    let mut list = HostList::parse("a.test,B,c.test,10.0.0.1,d").unwrap();
    list.exclude(&HostList::parse("a,b.test,c.other,10").unwrap());
    assert_eq!(show(&list), "c.test 10.0.0.1 d");
}

#[test]
fn names_fold_into_ranges() {
    for (names, expected) in [
        ("n[001-500],x", "n[001-500],x"),
        ("n10,n9,n9,n1", "n[1,9-10]"),
        ("n7", "n7"),
        ("n09,x,n10,n12,n08", "n[08-10,12],x"),
        ("n1.hpc2.org,n2.hpc2.org", "n[1-2].hpc2.org"),
        ("10.0.0.1,10.0.0.2,::1,::2", "10.0.0.[1-2],::1,::2"),
    ] {
        assert_eq!(fold(HostList::parse(names).unwrap().names()), expected);
    }
}

#[test]
fn slurm_lists_keep_their_padding_and_counts() {
    let list = ("SLURM_JOB_NODELIST", "x,n-[08-10,12],r1-07");
    let expected = Ok((
        Scheduler::Slurm,
        "x*2 n-08*2 n-09*2 n-10*2 n-12*1 r1-07*3".into(),
    ));
    assert_eq!(
        allocation(&[list, ("SLURM_TASKS_PER_NODE", "2(x4),1,3")]),
        expected
    );
    let step = ("SLURM_TASKS_PER_NODE", "1");
    assert_eq!(
        allocation(&[list, step, ("SLURM_JOB_CPUS_PER_NODE", "2(x4),1,3")]),
        expected
    );
    for counts in ["1", "1(x4000000000)", "1(x"] {
        let message = allocation(&[list, ("SLURM_TASKS_PER_NODE", counts)]).unwrap_err();
        assert!(message.starts_with("SLURM_TASKS_PER_NODE: "), "{message}");
    }
}

#[test]
fn each_scheduler_is_recognised() {
    let (nodes, sge) = (
        file("a\na\nb\n"),
        file("a.test 2 q@a.test UNDEFINED\nb 3 q@b 0,1:0,2\n"),
    );
    let (nodes, sge) = (nodes.path().to_str().unwrap(), sge.path().to_str().unwrap());
    let torque = ("PBS_VERSION", "TORQUE-6.1.3");
    for (vars, scheduler, hosts) in [
        (
            &[("PBS_NODEFILE", nodes), ("NCPUS", "4")][..],
            Scheduler::Pbs,
            "a a b",
        ),
        (
            &[("PBS_NODEFILE", nodes), torque],
            Scheduler::Torque,
            "a a b",
        ),
        (&[("PE_HOSTFILE", sge)], Scheduler::Sge, "a.test*2 b*3"),
        (&[("LSB_MCPU_HOSTS", "a 2 b 3 ")], Scheduler::Lsf, "a*2 b*3"),
        (&[("LSB_DJOB_HOSTFILE", nodes)], Scheduler::Lsf, "a a b"),
        (&[("LSB_HOSTS", "a a b")], Scheduler::Lsf, "a a b"),
        (
            &[("SLURM_NODELIST", "c"), ("PBS_NODEFILE", nodes)],
            Scheduler::Slurm,
            "c",
        ),
    ] {
        assert_eq!(allocation(vars), Ok((scheduler, hosts.into())));
    }
    assert_eq!(Allocation::from_vars(|_| Some("".into())).unwrap(), None);
    assert!(
        allocation(&[("LSB_MCPU_HOSTS", "a 2 b")])
            .unwrap_err()
            .contains("one count")
    );
    assert!(
        allocation(&[("PBS_NODEFILE", "/no/such")])
            .unwrap_err()
            .contains("/no/such")
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn folding_loses_and_invents_no_name(
        names in prop::collection::btree_set("(n|r[12]n|)[019]{1,3}(|-ib|\\.c2\\.org)|[a-c]", 1..40),
    ) {
        let unfolded = HostList::parse(&fold(&names)).unwrap();
        prop_assert_eq!(unfolded.entries().len(), names.len());
        prop_assert_eq!(unfolded.names().map(String::from).collect::<BTreeSet<_>>(), names);
    }

    #[test]
    fn no_text_yields_a_name_that_ssh_or_a_shell_would_act_on(
        text in "([-a1:@,=#%. \n;$é\\[\\]]|slots|\\[1-3\\]|::){0,12}",
    ) {
        for entry in HostList::parse(&text).unwrap_or_default().entries() {
            for word in entry.user().into_iter().chain([entry.name()]) {
                prop_assert!(!word.is_empty() && !word.starts_with('-'));
                prop_assert!(word.chars().all(|c| c.is_ascii_alphanumeric() || ".-:%@".contains(c)));
            }
        }
    }
}
