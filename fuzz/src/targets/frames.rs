//! The frames of a link, and the relay that routes their messages.
//!
//! - What is decoded does not depend on how the bytes are split into reads.
//! - A decoded message encodes to a frame that decodes to the same.
//! - A relay says nothing of a world or query after its `Done`, and says `Done` once its children have.
//!
//! The input is read as a stream of frames, and also as messages with [`SEPARATOR`] between them,
//! since hardly any mutation keeps a length right. A message's first byte chooses its sender.

use std::collections::BTreeSet;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use rankrun_pmi::{Collective, Member, Namespace, Operation};
use rankrun_tree::protocol::codec::{self, Message};
use rankrun_tree::protocol::dynamic::{DynamicReport, Entry, RequestTag};
use rankrun_tree::protocol::{
    Depth, Down, Ending, FencePiece, LinkFailure, Order, Query, QueryId, QueryReply, Report, Run,
    Stream, Up, WorldId,
};
use rankrun_tree::relay::{Action, Branch, Relay};

use super::Target;

pub(super) const TARGET: Target = Target {
    name: "frames",
    run,
    seeds,
    findings: &[],
};

const SEPARATOR: u8 = 0xfa;
const CHILDREN: [u32; 2] = [0, 1];
const PARENT: u8 = 2;
/// The magic number and two lengths.
const HEADER: usize = 12;

fn run(input: &[u8]) -> bool {
    let whole = decode_stream(input, usize::MAX);
    assert_eq!(whole, decode_stream(input, 1 + input.len() % 7));

    let (mut node, mut is_accepted) = (Node::new(), true);
    for part in input.split(|&byte| byte == SEPARATOR) {
        let handled = part.split_first().and_then(|(sender, body)| {
            match sender % 3 {
                PARENT => node.handle_down(decode_body(body)?),
                child => node.handle_up(child.into(), decode_body(body)?),
            }
            Some(())
        });
        is_accepted &= handled.is_some();
    }
    node.finish();
    is_accepted || whole.is_some_and(|messages| !messages.is_empty())
}

fn encode(message: impl Message) -> Vec<u8> {
    let frame = codec::encode(message);
    [frame.head, frame.payload].concat()
}

/// The messages of `stream`, encoded again, when it arrives in reads of `size` bytes.
fn decode_stream(stream: &[u8], size: usize) -> Option<Vec<Vec<u8>>> {
    let (mut buffer, mut messages) = (BytesMut::new(), Vec::new());
    for read in stream.chunks(size) {
        buffer.extend_from_slice(read);
        while let Some(message) = codec::decode::<Up>(&mut buffer).ok()? {
            messages.push(encode(message));
        }
    }
    Some(messages)
}

/// Decodes a frame that has `body` both as its message and as its payload.
fn decode_body<M: Message + Clone>(body: &[u8]) -> Option<M> {
    let decode = |frame: &[u8]| {
        let mut buffer = BytesMut::from(frame);
        let message = codec::decode::<M>(&mut buffer).ok()?;
        assert!(message.is_some() && buffer.is_empty());
        message
    };
    let (magic, length) = (&encode(Up::Ping)[..4], (body.len() as u32).to_le_bytes());
    let message = decode(&[magic, &length, &length, body, body].concat())?;
    // Frames are compared, since a message with a NaN does not equal itself.
    let frame = encode(message.clone());
    assert_eq!(decode(&frame).map(encode), Some(frame));
    Some(message)
}

/// A relay with a host behind each of its children, and what its parent waits for.
#[derive(Default)]
struct Node {
    relay: Relay,
    open_worlds: BTreeSet<WorldId>,
    open_queries: BTreeSet<QueryId>,
    used_ids: BTreeSet<QueryId>,
}

impl Node {
    fn new() -> Self {
        let mut node = Self::default();
        for child in CHILDREN {
            node.relay.add_hosts(Branch::Child(child), [child]);
        }
        node
    }

    fn handle_down(&mut self, message: Down) {
        match message {
            Down::Order {
                world_id,
                to,
                order,
            } => {
                if let Order::Start { .. } = order {
                    // A launcher starts a world on all its hosts.
                    self.open_worlds.insert(world_id);
                    self.relay.handle_order(world_id, None, order);
                } else {
                    self.relay.handle_order(world_id, to, order);
                }
            }
            Down::Query { id, hosts, query } if self.used_ids.insert(id) => {
                self.open_queries.insert(id);
                self.relay.handle_query(id, hosts, query);
            }
            Down::Piece(id, piece) => self.relay.handle_piece(id, piece),
            Down::CancelQuery(id) => {
                self.open_queries.remove(&id);
                self.relay.cancel_query(id);
            }
            _ => {}
        }
        self.check_actions();
    }

    fn handle_up(&mut self, child: u32, message: Up) {
        self.relay.handle_up(Branch::Child(child), message);
        self.check_actions();
    }

    fn check_actions(&mut self) {
        while let Some(action) = self.relay.poll_action() {
            let is_open = match &action {
                Action::Up(Up::Report { world_id, report }) => match report {
                    Report::Done => self.open_worlds.remove(world_id),
                    _ => self.open_worlds.contains(world_id),
                },
                Action::Up(Up::QueryReply { id, reply }) => match reply {
                    QueryReply::Done => self.open_queries.remove(id),
                    _ => self.open_queries.contains(id),
                },
                // The launcher prints the cause, so formatting it must not panic.
                Action::Up(Up::Lost { cause, .. }) => cause.to_string().len() < 1 << 20,
                _ => true,
            };
            assert!(is_open, "{action:?}");
        }
    }

    /// Ends every world and query from below.
    fn finish(mut self) {
        for world_id in self.open_worlds.clone() {
            for stream in [Stream::Stdout, Stream::Stderr] {
                self.handle_down(order(world_id, Order::unlimited_credit(stream)));
            }
            for child in CHILDREN {
                self.handle_up(child, report(world_id, Report::Done));
            }
        }
        for id in self.open_queries.clone() {
            for child in CHILDREN {
                let reply = QueryReply::Done;
                self.handle_up(child, Up::QueryReply { id, reply });
            }
        }
        assert!(self.open_worlds.is_empty() && self.open_queries.is_empty());
    }
}

fn order(world_id: WorldId, order: Order) -> Down {
    let to = None;
    Down::Order {
        world_id,
        to,
        order,
    }
}

fn report(world_id: WorldId, report: Report) -> Up {
    Up::Report { world_id, report }
}

const WORLD: WorldId = WorldId {
    launch: 0,
    world: 0,
};

const QUERY: QueryId = QueryId {
    launch: 0,
    number: 0,
};

fn part(sender: u8, message: impl Message) -> Vec<u8> {
    [&[sender], &codec::encode(message).head[HEADER..]].concat()
}

/// The start of a world with a rank on each host.
fn start() -> Down {
    // After the tag of an order, zeros are a start in which every field is empty.
    let zeros = [&part(PARENT, order(WORLD, Order::Go))[1..2], &[0; 500]].concat();
    let Some(Down::Order {
        order: Order::Start { mut spec, .. },
        ..
    }) = decode_body(&zeros)
    else {
        panic!("zeros are no longer a world's description");
    };
    let fields = Arc::make_mut(&mut spec);
    fields.hosts = CHILDREN.map(|host| (host, "host".into())).into();
    let run = |host| Run {
        host,
        program: 0,
        count: 1,
    };
    fields.runs = CHILDREN.map(run).into();
    order(WORLD, Order::start(CHILDREN.into(), spec))
}

fn seeds() -> Vec<Vec<u8>> {
    let piece = FencePiece {
        data: "keys".into(),
        last: true,
    };
    let output = Report::Output {
        rank: 1,
        stream: Stream::Stderr,
        bytes: Bytes::from("text\n"),
    };
    let (launch, world, rank) = (Default::default(), 0, None);
    let namespace = Namespace { launch, world };
    let barrier = Collective {
        operation: Operation::Fence,
        members: vec![Member { namespace, rank }],
    };
    let entry = Entry {
        tag: RequestTag::pmix(1),
        contribution: Default::default(),
        timeout: None,
        unknown_worlds: Vec::new(),
    };
    let entered = Box::new(DynamicReport::Entered(barrier, vec![(0, entry)]));
    let exchanges = [
        (Order::Credit(Stream::Stdout, 9), output),
        (Order::Fence(piece.clone()), Report::Fence(piece)),
        (Order::Go, Report::Bound(0, vec![None])),
        (Order::Survey(1, Depth::Sample), Report::Dynamic(0, entered)),
        (Order::Stop, Report::Stopped),
        (Order::End(Ending::KILL), Report::Done),
    ];
    let mut seeds = Vec::new();
    for (down, up) in exchanges {
        let (down, up) = (order(WORLD, down), report(WORLD, up));
        seeds.push(encode(up.clone()));
        let [first, second] = [0, 1].map(|child| part(child, up.clone()));
        seeds.push([part(PARENT, start()), part(PARENT, down), first, second].join(&SEPARATOR));
    }

    let reply = |reply| Up::QueryReply { id: QUERY, reply };
    let lost = Up::Lost {
        host: 1,
        behind: vec![2],
        cause: LinkFailure::Junk("why".into()),
    };
    for query in [
        Query::Cores(Default::default()),
        Query::Stage(Default::default()),
    ] {
        let (id, hosts) = (QUERY, CHILDREN.into());
        let parts = [
            part(PARENT, Down::Query { id, hosts, query }),
            part(PARENT, Down::Piece(id, Default::default())),
            part(0, reply(QueryReply::Taken(1))),
            part(1, reply(QueryReply::Done)),
            part(1, lost.clone()),
            part(PARENT, Down::CancelQuery(id)),
        ];
        seeds.push(parts.join(&SEPARATOR));
    }
    seeds
}
