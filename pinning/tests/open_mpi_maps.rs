//! Compares the planner with the CPUs that Open MPI 4, Open MPI 5 and Hydra gave their ranks, as
//! recorded in `open_mpi_maps.txt`.
//!
//! Each rank's host is taken from the recording. The black-box tests check the placement on hosts.

use std::collections::{BTreeMap, BTreeSet};

use rankrun_pinning::{BindOptions, BindRequest, Context, HostResources, Peer, plan};

const MACHINES: [(&str, &str); 2] = [
    ("A", "package:2 numa:2 l3:1 core:2 pu:2"),
    ("B", "package:2 numa:1 l3:1 core:4 pu:2"),
];

/// An empty environment, in which rankrun imitates this launcher.
struct Imitating(Option<Peer>);

impl Context for Imitating {
    fn variable(&self, _: &str) -> Option<String> {
        None
    }

    fn peer(&self) -> Option<Peer> {
        self.0
    }
}

fn request(flags: &str, context: &dyn Context) -> BindRequest {
    let value = |name| {
        let mut from_name = flags.split(' ').skip_while(|word| *word != name);
        from_name.nth(1).map(String::from)
    };
    let number = |name| value(name).map(|text| text.parse().unwrap());
    let options = BindOptions {
        bind_to: value("--bind-to"),
        map_by: value("--map-by"),
        rank_by: value("--rank-by"),
        cpus_per_proc: number("--cpus-per-proc"),
        use_hwthread_cpus: flags.contains("--use-hwthread-cpus"),
        ranks: number("-n"),
        ..BindOptions::default()
    };
    options.resolve_in(context).unwrap().request
}

/// The recorded map, with each rank's CPUs replaced by the planner's.
fn planned(request: &BindRequest, machine: &HostResources, recorded: &str) -> String {
    let hosts: Vec<_> = recorded.split(' ').map(|place| &place[..1]).collect();
    let mut places = BTreeMap::new();
    for host in BTreeSet::from_iter(&hosts) {
        let ranks = (0..hosts.len() as u32).filter(|&rank| hosts[rank as usize] == *host);
        let ranks = Vec::from_iter(ranks);
        let plan = plan(request, machine, &ranks, &|_| None).unwrap();
        for (rank, own) in ranks.into_iter().zip(plan.ranks) {
            places.insert(rank, format!("{host}{}", own.cpus.unwrap_or_default()));
        }
    }
    Vec::from_iter(places.into_values()).join(" ")
}

#[test]
fn bindings_match_the_imitated_launcher_or_else_what_open_mpi_4_and_5_agree_on() {
    let with_caches = request("--bind-to l3cache", &Imitating(None));
    let machines =
        MACHINES.map(|(name, it)| (name, HostResources::described(it, &with_caches).unwrap()));
    let machines = BTreeMap::from(machines);
    let (mut wrong, mut compared) = (Vec::new(), 0);
    let lines = include_str!("open_mpi_maps.txt").lines();
    for line in lines.filter(|line| !line.starts_with('#')) {
        let [flags, four, five, hydra] = Vec::from_iter(line.split(" | "))[..] else {
            panic!("{line}");
        };
        for (peer, recorded) in [
            (Some(Peer::OpenMpi4), four),
            (Some(Peer::OpenMpi5), five),
            (Some(Peer::Hydra), hydra),
            (None, if five == "=" { four } else { "-" }),
        ] {
            let recorded = match recorded {
                "-" => continue,
                "=" => four,
                own => own,
            };
            let request = request(flags, &Imitating(peer));
            let found = planned(&request, &machines[&flags[..1]], recorded);
            compared += 1;
            if found != recorded {
                wrong.push(format!("{flags} as {peer:?}: {found}, not {recorded}"));
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
    assert_eq!(compared, 1214);
}

#[test]
fn the_launcher_to_imitate_is_not_looked_up_where_all_launchers_agree() {
    struct NoLookUp;
    impl Context for NoLookUp {
        fn variable(&self, _: &str) -> Option<String> {
            None
        }

        fn peer(&self) -> Option<Peer> {
            panic!("the launcher was looked up")
        }
    }
    for (flags, origin) in [
        ("-n 4", None),
        ("--map-by node --rank-by slot", None),
        ("--bind-to none", Some("--bind-to none")),
        ("--bind-to core:2", Some("--bind-to core:2")),
        ("--map-by core", Some("--map-by core")),
        ("--map-by slot:PE=2", Some("--map-by slot:PE=2")),
        ("--map-by ppr:2:numa:PE=1", Some("--map-by ppr:2:numa:PE=1")),
    ] {
        assert_eq!(request(flags, &NoLookUp).origin.as_deref(), origin);
    }
}
