//! PMI-1 and PMI-2, as a host's server reads them from its ranks.
//!
//! - Replies and events do not depend on how the bytes are split into reads.
//! - Every reply is framed correctly, whatever the ranks have put.
//! - The data of a fence or a group barrier is accepted where it arrives.
//! - An abort's message is safe to print.
//!
//! The input's parts between `|` go in turn to rank 0, rank 1 and a connection to `PMI_PORT`. A line
//! that starts with `#` is sent as a PMI-2 message, since hardly any mutation keeps a length right.

use bytes::Bytes;
use rankrun_pmi::{
    Answer, Contribution, Event, LauncherRequest, LocalRank, Member, Namespace, Published, Server,
    Value, WorldInfo,
};

use super::Target;

pub(super) const TARGET: Target = Target {
    name: "pmi",
    run,
    seeds,
    findings: &[],
};

fn run(input: &[u8]) -> bool {
    let parts = Vec::from_iter(input.split(|&byte| byte == b'|').map(with_lengths));
    let whole = converse(&parts, usize::MAX);
    assert_eq!(whole, converse(&parts, 1 + input.len() % 7));
    whole.errors == 0
}

fn with_lengths(part: &[u8]) -> Vec<u8> {
    let frame = |line: &[u8]| match line {
        [b'#', body @ .., b'\n'] => [format!("{:<6}", body.len()).as_bytes(), body].concat(),
        line => line.into(),
    };
    let lines = part.split_inclusive(|&byte| byte == b'\n');
    lines.flat_map(frame).collect()
}

#[derive(Debug, Default, PartialEq)]
struct Transcript {
    events: Vec<Event>,
    replies: Vec<(usize, Bytes)>,
    errors: usize,
}

/// All that a server does when the `parts` arrive in reads of `size` bytes.
fn converse(parts: &[Vec<u8>], size: usize) -> Transcript {
    let ranks = [0, 1].map(|rank| LocalRank { rank, appnum: 0 });
    // Rank 2 is on another host.
    let mut server = Server::new(WorldInfo::new("w", 3), ranks.into());
    let connections = [Some(0), Some(1), None].map(|rank| server.connect(rank));
    let mut transcript = Transcript::default();
    for (part, &connection) in parts.iter().zip(connections.iter().cycle()) {
        for read in part.chunks(size) {
            if let Err(error) = server.handle_bytes(connection, read) {
                assert!(!error.to_string().contains(char::is_control), "{error}");
                transcript.errors += 1;
            }
        }
        while let Some(mut event) = server.poll_event() {
            handle(&mut server, event.clone());
            // A barrier's keys come in no fixed order.
            if let Event::GroupBarrier { chunk, .. } = &mut event {
                *chunk = chunk.len().to_string().into();
            }
            transcript.events.push(event);
        }
        while let Some((to, reply)) = server.poll_transmit() {
            assert!(is_framed(&reply), "{reply:?}");
            transcript.replies.push((to.index(), reply));
        }
    }
    transcript
}

/// Does what the proxy and the launcher would.
fn handle(server: &mut Server, event: Event) {
    match event {
        Event::Fence { chunks } => {
            for chunk in chunks {
                server.handle_fence_data(chunk).unwrap();
            }
            server.finish_fence();
        }
        Event::GroupBarrier { id, chunk, .. } => {
            let all = Contribution {
                blobs: vec![chunk],
                ..Contribution::default()
            };
            let answer = Answer::Collective { all, context: 0 };
            server.answer(id, answer).unwrap();
        }
        Event::Request { id, request, rank } => server.answer(id, answer(request, rank)).unwrap(),
        Event::TopologyWanted => server.set_topology_file(Some("/topology.xml".into())),
        Event::Abort { message, .. } => {
            assert!(!message.unwrap_or_default().contains(char::is_control));
        }
        Event::Init { .. } | Event::Finalize { .. } | Event::FenceEntered => {}
    }
}

/// Rank 0's requests succeed and the others fail. The answers quote the requests.
fn answer(request: LauncherRequest, rank: u32) -> Answer {
    match request {
        LauncherRequest::Spawn(spawn) if rank > 0 => {
            let names = spawn.programs.iter().map(|program| &program.program);
            Answer::Failed(names.map(|name| String::from_utf8_lossy(name)).collect())
        }
        _ if rank > 0 => Answer::NotFound,
        LauncherRequest::Spawn(_) => Answer::Spawned {
            world: 1,
            name: "child".into(),
        },
        LauncherRequest::Lookup { keys, .. } => Answer::Found(vec![Published {
            key: keys[0].clone(),
            value: Value::Text(keys[0].clone()),
            owner: Member {
                namespace: Namespace {
                    launch: Default::default(),
                    world: 0,
                },
                rank: Some(0),
            },
        }]),
        _ => Answer::Done,
    }
}

/// Whether `reply` is whole PMI-1 lines, or one PMI-2 message.
fn is_framed(reply: &[u8]) -> bool {
    if reply.starts_with(b"cmd=") {
        // Only `initack` has several lines.
        let lines = reply.iter().filter(|&&byte| byte == b'\n').count();
        return reply.ends_with(b"\n") && (lines == 1 || reply.starts_with(b"cmd=initack"));
    }
    let (length, body) = reply.split_at(6);
    let length = String::from_utf8_lossy(length).trim().parse();
    length == Ok(body.len()) && body.starts_with(b"cmd=") && body.ends_with(b";")
}

fn seeds() -> Vec<Vec<u8>> {
    let version_1 = [
        "cmd=get_maxes\ncmd=get_appnum\ncmd=get_my_kvsname\ncmd=get_universe_size\ncmd=finalize\n",
        "cmd=put kvsname=w key=k value=v\ncmd=get kvsname=w key=PMI_hwloc_xmlfile\ncmd=barrier_in\n",
        "cmd=put kvsname=w key=k value=v\ncmd=barrier_in group=0,1,2:5\ncmd=get kvsname=w key=k\n",
        "cmd=barrier_in group=NODE:1\ncmd=barrier_in group=WORLD\n",
        "cmd=publish_name service=s port=p\ncmd=lookup_name service=s\ncmd=unpublish_name service=s\n",
        "mcmd=spawn\nnprocs=2\nexecname=a\ntotspawns=1\nspawnssofar=1\narg1=x\nargcnt=1\npreput_num=1\n\
         preput_key_0=k\npreput_val_0=v\ninfo_num=1\ninfo_key_0=wdir\ninfo_val_0=/\nendcmd\n",
        "cmd=abort exitcode=3 error_msg=why\n",
    ];
    let version_2 = [
        "#cmd=fullinit;pmirank=0;threaded=FALSE;\n#cmd=job-getid;\n#cmd=finalize;\n",
        "#cmd=kvs-put;key=k;value=a;;b;\n#cmd=kvs-get;jobid=w;srcid=-1;key=k;\n#cmd=kvs-fence;thrid=7;\n",
        "#cmd=info-getnodeattr;key=k;wait=TRUE;\n#cmd=info-putnodeattr;key=k;value=v;\n\
         #cmd=info-getjobattr;key=universeSize;\n",
        "#cmd=name-publish;name=s;port=p;infokeycount=0;\n#cmd=name-lookup;name=s;infokeycount=0;\n",
        "#cmd=spawn;ncmds=1;preputcount=1;ppkey0=k;ppval0=v;subcmd=a;maxprocs=2;argc=1;argv0=x;\
         infokeycount=1;infokey0=wdir;infoval0=/;\n",
        "#cmd=ring;ring-count=1;ring-left=a;ring-right=b;\n",
        "#cmd=abort;isworld=TRUE;msg=why;\n",
    ];
    let of_both_ranks = |version: u32, session: &str| {
        let session = format!("cmd=init pmi_version={version} pmi_subversion=1\n{session}");
        format!("{session}|{session}|cmd=initack pmiid=1\ncmd=get kvsname=w key=k\n").into_bytes()
    };
    let version_1 = version_1.map(|session| of_both_ranks(1, session));
    let version_2 = version_2.map(|session| of_both_ranks(2, session));
    [version_1, version_2].concat()
}
