//! Tests of the server, with the exact messages that MPI libraries send.

use bytes::Bytes;
use rankrun_pmi::{
    Answer, Connection, Event, LauncherRequest, LocalRank, ProtocolError, Server, Spawn,
    SpawnProgram, WorldInfo, limits,
};

const INIT: &str = "cmd=init pmi_version=1 pmi_subversion=1\n";
const INIT_V2: &str = "cmd=init pmi_version=2 pmi_subversion=0\n";

/// The server of one host, in a world of four ranks.
struct TestServer(Server);

impl TestServer {
    fn new(ranks: &[u32]) -> Self {
        let world = WorldInfo {
            universe_size: Some(9),
            process_mapping: Some("(vector,(0,2,2))".into()),
            ..WorldInfo::new("job", 4)
        };
        let ranks = ranks.iter().map(|&rank| LocalRank { rank, appnum: 5 });
        Self(Server::new(world, ranks.collect()))
    }

    /// Connects a rank with PMI-2, and appends `extra_fields` to its `fullinit`. With a `threaded`
    /// field the server takes the client for Slurm's, which escapes `;`.
    fn connect_v2(&mut self, rank: u32, extra_fields: &str) -> Connection {
        let socket = self.0.connect(None);
        self.send(socket, INIT_V2);
        self.send_v2(
            socket,
            &format!("cmd=fullinit;pmirank={rank};{extra_fields}"),
        );
        socket
    }

    /// Sends `text` one byte at a time, to test every split of a message. Returns all replies.
    fn send(&mut self, socket: Connection, text: &str) -> String {
        for byte in text.bytes() {
            self.0.handle_bytes(socket, &[byte]).unwrap();
        }
        self.replies()
    }

    /// As [`Self::send`], with the length field of PMI-2 ahead of `body`.
    fn send_v2(&mut self, socket: Connection, body: &str) -> String {
        self.send(socket, &format!("{:<6}{body}", body.len()))
    }

    fn replies(&mut self) -> String {
        let replies = std::iter::from_fn(|| self.0.poll_transmit());
        String::from_utf8(replies.flat_map(|(_, bytes)| bytes).collect()).unwrap()
    }

    fn events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.0.poll_event()).collect()
    }

    fn fence_chunks(&mut self) -> Vec<Bytes> {
        match self.events().pop() {
            Some(Event::Fence { chunks }) => chunks,
            other => panic!("expected a fence, got {other:?}"),
        }
    }
}

/// A PMI-2 reply as the server frames it.
fn v2(body: &str) -> String {
    format!("{:>6}{body}", body.len())
}

/// The error that the server gives for `input` from rank 0.
fn refusal(input: &[u8]) -> String {
    let mut host = TestServer::new(&[0, 1]);
    let socket = host.0.connect(Some(0));
    host.0.handle_bytes(socket, input).unwrap_err().to_string()
}

#[test]
fn a_pmi1_session_opens_and_closes() {
    let mut host = TestServer::new(&[2]);
    let socket = host.0.connect(Some(2));
    for (command, reply) in [
        (INIT, "response_to_init pmi_version=1 pmi_subversion=2 rc=0"),
        (
            "cmd=get_maxes\n",
            "maxes kvsname_max=64 keylen_max=64 vallen_max=16384 rc=0",
        ),
        ("cmd=get_appnum\n", "appnum appnum=5 rc=0"),
        ("cmd=get_my_kvsname\n", "my_kvsname kvsname=job rc=0"),
        ("cmd=get_universe_size\n", "universe_size size=9 rc=0"),
        (
            "cmd=get kvsname=job key=PMI_process_mapping\n",
            "get_result rc=0 msg=success value=(vector,(0,2,2))",
        ),
        (
            "cmd=get kvsname=job key=x\n",
            "get_result rc=-1 msg=not_found value=unknown",
        ),
        (
            "cmd=put kvsname=other key=x value=1\n",
            "put_result rc=-1 msg=unknown_kvsname",
        ),
        (INIT, "response_to_init pmi_version=1 pmi_subversion=2 rc=0"),
        ("cmd=finalize\n", "finalize_ack"),
    ] {
        assert_eq!(host.send(socket, command), format!("cmd={reply}\n"));
    }
    assert_eq!(
        host.events(),
        [Event::Init { rank: 2 }, Event::Finalize { rank: 2 }]
    );
}

#[test]
fn in_port_mode_the_client_names_its_rank() {
    let mut host = TestServer::new(&[2, 3]);
    let socket = host.0.connect(None);
    assert_eq!(
        host.send(socket, "cmd=initack pmiid=3\n"),
        "cmd=initack\ncmd=set size=4\ncmd=set rank=3\ncmd=set debug=0\n"
    );
    assert_eq!(host.0.rank_of(socket), Some(3));

    for (input, error) in [
        ("cmd=initack pmiid=1\n", ProtocolError::ForeignRank(1)),
        ("cmd=get key=x\n", ProtocolError::NoRank),
    ] {
        let socket = host.0.connect(None);
        assert_eq!(host.0.handle_bytes(socket, input.as_bytes()), Err(error));
    }
}

#[test]
fn a_fence_carries_puts_between_hosts_and_versions() {
    let (mut a, mut b) = (TestServer::new(&[0, 1]), TestServer::new(&[2]));
    let (first, second) = (a.0.connect(Some(0)), a.0.connect(Some(1)));
    let third = b.connect_v2(2, "threaded=FALSE;");

    a.send(first, "cmd=put kvsname=job key=k[0] value=old\n");
    a.send(
        first,
        "cmd=put kvsname=job key=k[0] value=a=b;c\ncmd=barrier_in\n",
    );
    assert_eq!(a.events(), [Event::Init { rank: 0 }, Event::FenceEntered]);
    assert!(a.0.in_fence(0) && !a.0.in_fence(1));
    assert_eq!(a.send(second, "cmd=barrier_in\n"), "");
    b.send_v2(third, "cmd=kvs-put;key=k2;value=x;;y;");
    b.send_v2(third, "cmd=kvs-fence;thrid=7;");

    let all = Bytes::from([a.fence_chunks(), b.fence_chunks()].concat().concat());
    for host in [&mut a, &mut b] {
        host.0.handle_fence_data(all.clone()).unwrap();
        host.0.finish_fence();
    }
    assert_eq!(a.replies(), "cmd=barrier_out\ncmd=barrier_out\n");
    assert_eq!(b.replies(), v2("cmd=kvs-fence-response;thrid=7;rc=0;"));
    assert!(
        a.send(second, "cmd=get kvsname=job key=k2\n")
            .ends_with(" value=x;y\n")
    );
    assert_eq!(
        b.send_v2(third, "cmd=kvs-get;jobid=;srcid=-1;key=k[0];"),
        v2("cmd=kvs-get-response;found=TRUE;value=a=b;;c;rc=0;")
    );

    b.send_v2(third, "cmd=kvs-fence;");
    assert!(
        b.fence_chunks().is_empty(),
        "a second fence must not send the same put again"
    );
    let cut = all.slice(..all.len() - 1);
    assert_eq!(b.0.handle_fence_data(cut), Err(ProtocolError::DamagedFence));
}

#[test]
fn a_large_fence_goes_in_chunks() {
    let mut host = TestServer::new(&[0]);
    let socket = host.0.connect(Some(0));
    for key in 0..100 {
        let put = format!("cmd=put key={key} value={}\n", "v".repeat(10_000));
        host.0.handle_bytes(socket, put.as_bytes()).unwrap();
    }
    host.send(socket, "cmd=barrier_in\n");
    let chunks = host.fence_chunks();
    assert_eq!(chunks.len(), 4);
    assert!(chunks.iter().all(|chunk| chunk.len() <= 257 << 10));
}

#[test]
fn a_node_attribute_is_waited_for_and_not_escaped_for_mpich() {
    let mut host = TestServer::new(&[0, 1]);
    let (reader, writer) = (host.connect_v2(0, ""), host.connect_v2(1, ""));
    assert_eq!(
        host.send_v2(reader, "cmd=info-getnodeattr;key=shm;wait=FALSE;"),
        v2("cmd=info-getnodeattr-response;found=FALSE;rc=0;")
    );
    assert_eq!(
        host.send_v2(reader, "cmd=info-getnodeattr;key=shm;wait=TRUE;"),
        ""
    );
    assert_eq!(
        host.send_v2(writer, "cmd=info-putnodeattr;key=shm;value=a;b;"),
        v2("cmd=info-getnodeattr-response;found=TRUE;value=a;b;rc=0;")
            + &v2("cmd=info-putnodeattr-response;rc=0;")
    );
}

#[test]
fn a_ring_hands_each_rank_its_neighbours_values() {
    let mut host = TestServer::new(&[0, 1, 2, 3]);
    for rank in 0..4 {
        let socket = host.connect_v2(rank, "");
        host.send_v2(
            socket,
            &format!("cmd=ring;ring-count=1;ring-left=l{rank};ring-right=r{rank};"),
        );
    }
    host.0.finish_fence();
    let replies = host.replies();
    assert!(
        replies.contains("ring-count=0;ring-left=r3;ring-right=l1;"),
        "{replies}"
    );
    assert!(
        replies.contains("ring-count=3;ring-left=r2;ring-right=l0;"),
        "{replies}"
    );
}

#[test]
fn the_topology_is_asked_for_once_and_only_when_a_rank_wants_it() {
    let mut host = TestServer::new(&[0, 1]);
    let sockets = [host.0.connect(Some(0)), host.0.connect(Some(1))];
    let get = "cmd=get kvsname=job key=PMI_hwloc_xmlfile\n";
    for socket in sockets {
        assert_eq!(host.send(socket, get), "");
    }
    assert_eq!(
        host.events(),
        [
            Event::Init { rank: 0 },
            Event::TopologyWanted,
            Event::Init { rank: 1 }
        ]
    );
    host.0.set_topology_file(Some("/t.xml".into()));
    let reply = "cmd=get_result rc=0 msg=success value=/t.xml\n";
    assert_eq!(host.replies(), reply.repeat(2));
    assert_eq!(host.send(sockets[0], get), reply);
}

#[test]
fn an_abort_message_may_hold_unescaped_spaces() {
    let mut host = TestServer::new(&[1]);
    let socket = host.0.connect(Some(1));
    let text = "called MPI_Abort(comm=0x44, 7) - process 1";
    assert_eq!(
        host.send(socket, &format!("cmd=abort exitcode=7 message={text}\n")),
        ""
    );
    let message = Some(text.into());
    assert_eq!(
        host.events(),
        [Event::Abort {
            rank: 1,
            code: 7,
            message
        }]
    );
}

#[test]
fn spawn_blocks_make_one_request_and_get_one_reply() {
    let mut host = TestServer::new(&[0]);
    let socket = host.0.connect(Some(0));
    for number in 1..=2 {
        let block = format!(
            "mcmd=spawn\nnprocs={number}\nexecname=./w\ntotspawns=2\nspawnssofar={number}\n\
             arg1=a b=c\nargcnt=1\npreput_num=1\npreput_key_0=PORT\npreput_val_0=tag#0$\n\
             info_num=1\ninfo_key_0=wdir\ninfo_val_0=/x\nendcmd\n"
        );
        assert_eq!(host.send(socket, &block), "");
    }
    let [_, Event::Request { id, request, .. }] = &host.events()[..] else {
        panic!("expected one request");
    };
    let program = |count| SpawnProgram {
        count,
        program: b"./w".into(),
        args: vec![b"a b=c".into()],
        info: vec![(b"wdir".into(), b"/x".into())],
        env: Vec::new(),
    };
    let spawn = Spawn {
        programs: vec![program(1), program(2)],
        preput: vec![(b"PORT".into(), b"tag#0$".into())],
    };
    assert_eq!(*request, LauncherRequest::Spawn(spawn));
    host.0
        .answer(*id, Answer::Failed("no such\nfile".into()))
        .unwrap();
    assert_eq!(host.replies(), "cmd=spawn_result rc=-1 msg=no_such_file\n");
}

#[test]
fn bad_input_is_refused_in_plain_words_without_values() {
    assert_eq!(refusal(b"hello\x1b"), r#""hello\x1b" is not a PMI message"#);
    assert_eq!(
        refusal(b"put value=secret\n"),
        r#""put ..." is not a PMI message"#
    );
    assert_eq!(refusal(b"cmd=dance\n"), r#""dance" is not a PMI command"#);
    assert_eq!(
        refusal(b"cmd=put value=1\n"),
        r#"the PMI command "put" has no valid "key""#
    );
    assert!(refusal(b"cmd=barrier_in\ncmd=barrier_in\n").contains("two PMI barriers"));
    assert!(refusal(format!("{INIT_V2}-1    cmd=").as_bytes()).contains("not a PMI message"));
}

#[test]
fn input_past_a_limit_is_refused_by_name() {
    let put = |length| format!("cmd=put key=k value={}", "v".repeat(length));
    assert!(refusal((put(limits::VALUE + 1) + "\n").as_bytes()).contains("value bytes"));
    assert!(refusal(put(limits::MESSAGE).as_bytes()).contains("message bytes"));
    let lookups = "cmd=lookup_name service=s\n".repeat(limits::WAITING_REQUESTS + 1);
    assert!(refusal(lookups.as_bytes()).contains("requests at once"));
}

#[test]
fn a_client_of_pmi_1_0_is_told_a_value_size_that_fits_its_line() {
    let mut host = TestServer::new(&[0]);
    let socket = host.0.connect(Some(0));
    host.send(socket, "cmd=init pmi_version=1 pmi_subversion=0\n");
    assert_eq!(
        host.send(socket, "cmd=get_maxes\n"),
        "cmd=maxes kvsname_max=64 keylen_max=64 vallen_max=1024 rc=0\n"
    );
}

#[test]
fn group_barriers_of_local_ranks_end_here_each_by_its_tag() {
    let mut host = TestServer::new(&[0, 1]);
    let [first, second] = [0, 1].map(|rank| host.0.connect(Some(rank)));
    let both = "cmd=barrier_in group=NODE:1\ncmd=barrier_in group=1,0:2\n";
    assert_eq!(host.send(first, both), "");
    assert!(host.0.in_fence(0) && !host.0.in_fence(1));
    for (group, tag) in [("0,1", 2), ("NODE", 1)] {
        let replies = host.send(second, &format!("cmd=barrier_in group={group}:{tag}\n"));
        assert_eq!(
            replies,
            format!("cmd=barrier_out tag={tag} rc=0\n").repeat(2)
        );
    }
}

#[test]
fn a_group_barrier_carries_only_its_members_puts_and_leaves_them_for_the_next_fence() {
    let mut host = TestServer::new(&[0, 1]);
    let [first, second] = [0, 1].map(|rank| host.0.connect(Some(rank)));
    host.send(first, "cmd=put key=member value=x\n");
    host.send(second, "cmd=put key=other value=y\n");
    host.send(first, "cmd=barrier_in group=0,3:5\n");
    let Some(Event::GroupBarrier {
        ranks,
        tag: 5,
        chunk,
        ..
    }) = host.events().pop()
    else {
        panic!("expected a group barrier");
    };
    assert_eq!((ranks, &chunk[8..]), (Some(vec![0, 3]), &b"memberx"[..]));

    for socket in [first, second] {
        host.send(socket, "cmd=barrier_in group=WORLD:0\n");
    }
    assert_eq!(
        host.fence_chunks().concat().len(),
        2 * 8 + "memberxothery".len()
    );
    host.0.finish_fence();
    assert_eq!(host.replies(), "cmd=barrier_out tag=0 rc=0\n".repeat(2));
}

#[test]
fn a_group_that_lacks_its_rank_or_is_no_list_is_refused() {
    for group in ["1,2:0", "0,4:0"] {
        assert!(
            refusal(format!("cmd=barrier_in group={group}\n").as_bytes()).contains("group barrier")
        );
    }
    assert!(refusal(b"cmd=barrier_in group=0,,1:x\n").contains("no valid \"group\""));
}
