//! Seeded fuzzing of every parser that reads outside input. None may panic, overflow or hang, and
//! what one accepts must be fit for the next step.
//!
//! `RANKRUN_FUZZ_SCALE` multiplies the number of cases, and `RANKRUN_FUZZ_SEED` changes them.

mod mutate;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::process::{Command, Stdio};

use bytes::BytesMut;
use rankrun::hosts::{Allocation, HostList, fold};
use rankrun::placement::{PartRequest, PlacementRequest};
use rankrun_pinning::{BindOptions, HostResources};
use rankrun_pmi::{Answer, Event, LocalRank, Server, WorldInfo};
use rankrun_tree::protocol::{
    Depth, Down, Ending, FencePiece, LinkFailure, Order, Query, QueryId, QueryReply, Report,
    Stream, Up, WorldId, codec,
};
use rankrun_tree::relay::{Branch, Relay};

use self::mutate::fuzz;

/// Everything that a server says to one rank that sends `input` in pieces of `size`.
fn converse(input: &[u8], size: usize) -> Option<Vec<u8>> {
    let mut server = Server::new(
        WorldInfo::new("w", 1),
        vec![LocalRank { rank: 0, appnum: 0 }],
    );
    let (rank, mut said) = (server.connect(Some(0)), Vec::new());
    for piece in input.chunks(size) {
        server
            .handle_bytes(rank, piece)
            .map_err(|error| error.to_string())
            .ok()?;
    }
    while let Some(event) = server.poll_event() {
        match event {
            Event::Fence { chunks } => {
                chunks
                    .into_iter()
                    .for_each(|chunk| server.handle_fence_data(chunk).unwrap());
                server.finish_fence();
            }
            Event::Request { id, .. } => server.answer(id, Answer::Failed("no".into())).unwrap(),
            Event::TopologyWanted => server.set_topology_file(None),
            _ => {}
        }
    }
    while let Some((_, reply)) = server.poll_transmit() {
        said.extend(reply);
    }
    Some(said)
}

fn pmi(input: &[u8]) -> bool {
    let whole = converse(input, usize::MAX);
    assert_eq!(
        whole,
        converse(input, 7),
        "the replies depend on how the bytes arrive"
    );
    whole.is_some()
}

#[test]
fn pmi_1() {
    let sessions = [
        "cmd=get_maxes\ncmd=get_appnum\ncmd=get_my_kvsname\ncmd=get_universe_size\ncmd=finalize\n",
        "cmd=put kvsname=w key=k value=v\ncmd=get kvsname=w key=PMI_hwloc_xmlfile\ncmd=barrier_in\n",
        "cmd=publish_name service=s port=p\ncmd=lookup_name service=s\ncmd=unpublish_name service=s\n",
        "mcmd=spawn\nnprocs=2\nexecname=a\ntotspawns=1\nspawnssofar=1\narg1=x\nargcnt=1\npreput_num=1\n\
         preput_key_0=k\npreput_val_0=v\ninfo_num=1\ninfo_key_0=wdir\ninfo_val_0=/\nendcmd\n",
        "cmd=abort exitcode=3 error_msg=why\n",
    ];
    let init = "cmd=init pmi_version=1 pmi_subversion=1\n";
    fuzz(3000, &sessions.map(|session| [init, session].concat()), pmi);
}

#[test]
fn pmi_2() {
    let sessions = [
        "cmd=fullinit;pmirank=0;threaded=FALSE;\ncmd=job-getid;\ncmd=finalize;",
        "cmd=kvs-put;key=k;value=a;;b;\ncmd=kvs-get;jobid=w;srcid=-1;key=k;\ncmd=kvs-fence;thrid=7;",
        "cmd=info-getnodeattr;key=k;wait=TRUE;\ncmd=info-putnodeattr;key=k;value=v;\ncmd=info-getjobattr;key=universeSize;",
        "cmd=name-publish;name=s;port=p;infokeycount=0;\ncmd=name-lookup;name=s;infokeycount=0;",
        "cmd=spawn;ncmds=1;preputcount=1;ppkey0=k;ppval0=v;subcmd=a;maxprocs=2;argc=1;argv0=x;infokeycount=1;infokey0=wdir;infoval0=/;",
        "cmd=abort;isworld=TRUE;msg=why;",
    ];
    // Each line gets its length in front, or hardly any changed message would be read.
    let framed = |input: &[u8]| {
        let frame = |line: &[u8]| [format!("{:<6}", line.len()).as_bytes(), line].concat();
        let frames = input.split(|&byte| byte == b'\n').flat_map(frame);
        b"cmd=init pmi_version=2 pmi_subversion=0\n"
            .iter()
            .copied()
            .chain(frames)
            .collect::<Vec<_>>()
    };
    fuzz(3000, &sessions, |input| pmi(&framed(input)));
    fuzz(
        1000,
        &sessions.map(|session| framed(session.as_bytes())),
        pmi,
    );
}

fn frames<M: codec::Message>(messages: impl IntoIterator<Item = M>) -> Vec<u8> {
    let frames = messages.into_iter().map(codec::encode);
    frames
        .flat_map(|frame| [frame.head, frame.payload].concat())
        .collect()
}

/// Hands each message of `input` to a relay that has two children, and one world and one query on both.
fn relay<M: codec::Message>(input: &[u8], handle: impl Fn(&mut Relay, M)) -> bool {
    let (mut relay, mut buffer) = (Relay::default(), BytesMut::from(input));
    (0..2).for_each(|host| relay.add_hosts(Branch::Child(host), [host]));
    relay.open_world(WORLD, &[0, 1]);
    relay.handle_query(QUERY, [0, 1].into(), Query::Cores(Default::default()));
    loop {
        match codec::decode(&mut buffer) {
            Ok(Some(message)) => handle(&mut relay, message),
            end => return end.is_ok() && buffer.is_empty(),
        }
        while relay.poll_action().is_some() {}
    }
}

const WORLD: WorldId = WorldId {
    launch: 0,
    world: 0,
};

const QUERY: QueryId = QueryId {
    launch: 0,
    number: 0,
};

#[test]
fn link_frames() {
    let piece = FencePiece {
        data: "keys".into(),
        last: true,
    };
    let output = Report::Output {
        rank: 1,
        stream: Stream::Stderr,
        bytes: "text\n".into(),
    };
    let reports = [
        output,
        Report::Fence(piece.clone()),
        Report::Started(0, vec![(0, 99)], vec!["/bin/true".into()]),
        Report::Stopped,
        Report::Done,
    ];
    let lost = Up::Lost {
        host: 1,
        behind: vec![2],
        cause: LinkFailure::Junk("why".into()),
    };
    let done = Up::QueryReply {
        id: QUERY,
        reply: QueryReply::Done,
    };
    let ups = reports.map(|report| {
        frames([
            Up::Report {
                world_id: WORLD,
                report,
            },
            Up::Ping,
            done.clone(),
            lost.clone(),
        ])
    });
    fuzz(3000, &ups, |input| {
        relay(input, |relay, up| relay.handle_up(Branch::Child(0), up))
    });

    let orders = [
        Order::Fence(piece),
        Order::Credit(Stream::Stdout, 9),
        Order::Stop,
        Order::Survey(1, Depth::Sample),
        Order::End(Ending::KILL),
    ];
    let downs = orders.map(|order| {
        frames([
            Down::Order {
                world_id: WORLD,
                to: Some(1),
                order,
            },
            Down::Query {
                id: QUERY,
                hosts: [1].into(),
                query: Query::Cores(Default::default()),
            },
            Down::CancelQuery(QUERY),
            Down::Ping,
        ])
    });
    fuzz(3000, &downs, |input| {
        relay(input, |relay, down| match down {
            Down::Order {
                world_id,
                to,
                order,
            } => relay.handle_order(world_id, to, order),
            Down::Query { id, hosts, query } => relay.handle_query(id, hosts, query),
            Down::CancelQuery(id) => relay.cancel_query(id),
            _ => {}
        })
    });
}

/// Places five ranks, if the hosts allow it.
fn place(request: PlacementRequest) {
    let parts = vec![PartRequest {
        ranks: Some(5),
        ..PartRequest::default()
    }];
    if let Ok(placement) = (PlacementRequest { parts, ..request }).place(&[]) {
        assert_eq!(placement.ranks_by_host().iter().sum::<u32>(), 5);
    }
}

#[test]
fn host_lists() {
    let lists = [
        "a:2\nb slots=2 max_slots=4 # note\r\n\na",
        "\u{feff}me@n[01-04,7],r[1-2]x[8-10]:3",
        "::1\n[fe80::1]:2\n10.0.0.1",
    ];
    fuzz(1000, &lists, |input| {
        let Ok(list) = HostList::parse(&String::from_utf8_lossy(input)) else {
            return false;
        };
        if list.entries().len() > 1000 {
            return false;
        }
        // What a message prints of hosts must name the same ones when it is typed back.
        let names = |list: &HostList| {
            list.names()
                .map(String::from)
                .collect::<std::collections::BTreeSet<_>>()
        };
        assert_eq!(names(&fold(list.names()).parse().unwrap()), names(&list));
        place(PlacementRequest {
            hosts: Some(list),
            ..PlacementRequest::default()
        });
        true
    });
}

/// The value on the line `NAME=value` of `input`.
fn lookup(input: &[u8], name: &str) -> Option<String> {
    let text = String::from_utf8_lossy(input);
    text.lines()
        .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.into()))
}

#[test]
fn scheduler_variables() {
    let environments = [
        "SLURM_JOB_ID=1\nSLURM_JOB_NODELIST=x,n-[08-10,12],r1-07\nSLURM_TASKS_PER_NODE=2(x4),1,3",
        "LSB_JOBID=1\nLSB_MCPU_HOSTS=a 2 b 3 ",
    ];
    fuzz(1000, &environments, |input| {
        let allocation = Allocation::from_vars(|name| lookup(input, name).map(Into::into));
        let allocation = allocation
            .ok()
            .flatten()
            .filter(|found| found.hosts.entries().len() < 1000);
        place(PlacementRequest {
            allocation: allocation.clone(),
            ..PlacementRequest::default()
        });
        allocation.is_some()
    });
}

#[test]
fn pinning_specifications() {
    let settings = [
        "bind-to=core:2\nmap-by=socket",
        "bind-to=user:0+1,4-5,7\nmem-bind=interleave:0,1",
        "map-by=ppr:2:socket:PE=2\nrank-by=core\nbind-to=hwthread:overload-allowed",
        "cpu-set=0-7\nbind-to=numa",
        "cpu-bind=verbose,list:0-1:4,5:7\nmem-bind=list:0:1",
        "cpu-bind=mask:0x3,f0",
        "cpu-bind=depth\nPALS_DEPTH=2",
        "binding=pin=on;cell=core;domain=4;order=scatter",
        "I_MPI_PIN_PROCESSOR_LIST=all:grain=2,shift=3,offset=1\nI_MPI_PIN_CELL=unit",
        "I_MPI_PIN_PROCESSOR_LIST=allcores:map=scatter\nI_MPI_PIN_PROCESSOR_EXCLUDE_LIST=0,2-3",
        "I_MPI_PIN_DOMAIN=[55,aa]",
        "I_MPI_PIN_DOMAIN=omp:compact\nOMP_NUM_THREADS=3\nI_MPI_PIN_ORDER=bunch",
    ];
    let machine =
        HostResources::described("package:2 numa:1 core:4 pu:2", &Default::default()).unwrap();
    fuzz(2000, &settings, |input| {
        let value = |name: &str| lookup(input, name);
        let options = BindOptions {
            bind_to: value("bind-to"),
            map_by: value("map-by"),
            rank_by: value("rank-by"),
            cpu_set: value("cpu-set"),
            binding: value("binding"),
            cpu_bind: value("cpu-bind"),
            mem_bind: value("mem-bind"),
            ..BindOptions::default()
        };
        let Ok(resolved) = options.resolve(&value) else {
            return false;
        };
        let _ = rankrun_pinning::slots(&resolved.request, &machine);
        for ranks in [&[0, 1, 2][..], &Vec::from_iter(0..19)] {
            let plan = rankrun_pinning::plan(&resolved.request, &machine, ranks, &value);
            for cpus in plan
                .into_iter()
                .flat_map(|plan| plan.ranks)
                .filter_map(|rank| rank.cpus)
            {
                assert!(!cpus.is_empty() && cpus.without(&machine.limits.cpus).is_empty());
            }
        }
        true
    });
}

#[test]
fn the_command_line() {
    let lines = [
        "-np 3 -hosts a:2,b -rr -l -genv A 1 -genvlist A,B prog x : -n 1 -env C=2 -wdir /tmp prog",
        "--np=4 -H a,a,b --map-by node --bind-to none -x A=1 --mca btl self --tag-output -- prog -n",
        "-n 4 -ppn 2 --hosts n[1-3] --exclude n2 --timeout 1.5 --grace 2 --json prog",
        "-n 2 --cpu-bind depth -d 2 -s all -prepend-pattern %r: --stall-timeout 5 --fan-out 2 prog",
    ];
    let scratch = tempfile::tempdir().unwrap();
    fuzz(100, &lines, |input| {
        let words = input
            .split(|&byte| byte == b' ' || byte == 0)
            .map(OsStr::from_bytes);
        // With these two first, no line can start a rank or contact a host.
        let mut rankrun = Command::new(env!("CARGO_BIN_EXE_rankrun"));
        rankrun
            .args(["--dry-run", "--topology", "package:2 core:4 pu:1"])
            .args(words);
        rankrun
            .env_clear()
            .env("PATH", scratch.path())
            .current_dir(&scratch);
        let done = rankrun
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&done.stderr);
        assert!(
            matches!(done.status.code(), Some(0 | 2 | 125)),
            "{}: {said}",
            done.status
        );
        assert!(
            done.status.success() || said.starts_with("rankrun: "),
            "{said}"
        );
        done.status.success()
    });
}
