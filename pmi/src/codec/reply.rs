//! The server's replies, in PMI-1 or PMI-2.
//!
//! Old PMI-1 clients compare some replies word for word, and Slurm's PMI-2 client wants booleans
//! spelled out, so fields that look redundant here are not.

use bytes::BytesMut;

use super::Dialect;
use super::message::Writer;
use crate::{Answer, LocalRank, Value, WorldInfo, limits};

/// A client's world and rank, for the replies to its handshake.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Identity<'a> {
    pub(crate) world: &'a WorldInfo,
    pub(crate) rank: LocalRank,
}

/// The command that an [`Answer`] replies to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum RequestKind {
    Publish,
    Lookup,
    Unpublish,
    Spawn,
}

impl RequestKind {
    /// As [`Reply::names`].
    fn names(self) -> (&'static str, &'static [u8]) {
        match self {
            Self::Publish => ("publish_result", b"name-publish"),
            Self::Lookup => ("lookup_result", b"name-lookup"),
            Self::Unpublish => ("unpublish_result", b"name-unpublish"),
            Self::Spawn => ("spawn_result", b"spawn"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reply<'a> {
    /// The version agreed on, if the client's is known here.
    Init(Option<Dialect>),
    InitAck(Identity<'a>),
    FullInit(Identity<'a>),
    /// The `vallen_max` to announce.
    Maxes(usize),
    Appnum(u32),
    UniverseSize(Option<u32>),
    WorldName(&'a str),
    /// Whether the put was meant for this world.
    Put(bool),
    PutNodeAttribute,
    /// The PMI-2 command that asked, and the value if there is one.
    Value(&'static str, Option<&'a [u8]>),
    Fence,
    /// The tag of the barrier that has ended.
    GroupBarrier(i32),
    Ring {
        rank: u32,
        left: &'a [u8],
        right: &'a [u8],
    },
    Done(RequestKind),
    /// The result of a lookup.
    Port(&'a [u8]),
    /// The name of the new world.
    Spawned(&'a str),
    Refused(RequestKind, &'a str),
    Finalize,
    Unsupported(&'a [u8]),
}

impl<'a> Reply<'a> {
    pub(crate) fn from_answer(kind: RequestKind, answer: &'a Answer) -> Self {
        let why = match (kind, answer) {
            (_, Answer::Done) => return Self::Done(kind),
            (RequestKind::Spawn, Answer::Spawned { name, .. }) => return Self::Spawned(name),
            (RequestKind::Lookup, Answer::Found(entries)) => {
                match entries.last().map(|entry| &entry.value) {
                    Some(Value::Text(port)) => return Self::Port(port),
                    _ => "not a port name",
                }
            }
            (_, Answer::NotFound) => "no such name is published",
            (_, Answer::Duplicate) => "the name is already published",
            (_, Answer::Failed(why)) => why,
            _ => "the launcher's answer does not fit the request",
        };
        Self::Refused(kind, why)
    }

    /// `thread` is the `thrid` of the PMI-2 command, which has to be echoed.
    pub(crate) fn encode(self, dialect: Dialect, thread: Option<&[u8]>, out: &mut BytesMut) {
        let v1 = dialect == Dialect::V1;
        let (v1_name, v2_name) = self.names();
        let mut writer = match v1 {
            true => Writer::new(out, dialect, &[v1_name.as_bytes()]),
            false => Writer::new(out, dialect, &[v2_name, b"-response"]),
        };
        if let Some(thread) = thread {
            writer.field("thrid", thread);
        }
        let failure = match self {
            // A newline would end the line early, and the rest would pass for another reply.
            Self::Value(_, Some(text)) | Self::Port(text) if v1 && text.contains(&b'\n') => {
                Some("not one line")
            }
            Self::Value(_, None) if v1 => Some("not found"),
            Self::Init(None) => Some("unknown version"),
            Self::Put(false) => Some("unknown kvsname"),
            Self::Refused(_, why) => Some(why),
            Self::Unsupported(_) => Some("not supported"),
            _ => None,
        };
        match failure {
            Some(why) => self.write_failure(v1, why, &mut writer),
            None if v1 => self.write_v1(&mut writer),
            None => self.write_v2(&mut writer),
        }
        drop(writer);

        if let Self::InitAck(Identity { world, rank }) = self {
            for (key, value) in [("size", world.size), ("rank", rank.rank), ("debug", 0)] {
                Writer::new(out, dialect, &[b"set"]).number(key, value);
            }
        }
    }

    /// The PMI-1 reply's name, and the PMI-2 command's.
    fn names(&self) -> (&'static str, &[u8]) {
        match self {
            Self::Init(_) => ("response_to_init", b""),
            Self::InitAck(_) => ("initack", b""),
            Self::FullInit(_) => ("", b"fullinit"),
            Self::Maxes(_) => ("maxes", b""),
            Self::Appnum(_) => ("appnum", b""),
            Self::UniverseSize(_) => ("universe_size", b""),
            Self::WorldName(_) => ("my_kvsname", b"job-getid"),
            Self::Put(_) => ("put_result", b"kvs-put"),
            Self::PutNodeAttribute => ("", b"info-putnodeattr"),
            Self::Value(command, _) => ("get_result", command.as_bytes()),
            Self::Fence | Self::GroupBarrier(_) => ("barrier_out", b"kvs-fence"),
            Self::Ring { .. } => ("", b"ring"),
            Self::Done(kind) | Self::Refused(kind, _) => kind.names(),
            Self::Port(_) => RequestKind::Lookup.names(),
            Self::Spawned(_) => RequestKind::Spawn.names(),
            Self::Finalize => ("finalize_ack", b"finalize"),
            Self::Unsupported(command) => ("", command),
        }
    }

    fn write_failure(self, v1: bool, why: &str, writer: &mut Writer<'_>) {
        // Clients read the reason into small buffers, and not all of them undo escapes.
        let plain = |byte: u8| match byte {
            b' ' if !v1 => byte,
            b';' | b'=' | b'\\' => b'_',
            _ if byte.is_ascii_graphic() => byte,
            _ => b'_',
        };
        let why: Vec<u8> = why.bytes().take(200).map(plain).collect();
        if let Self::Init(_) = self {
            writer.number("pmi_version", 1).number("pmi_subversion", 1);
        }
        writer.field("rc", "-1");
        writer.field(if v1 { "msg" } else { "errmsg" }, why);
        if let Self::Value(..) = self {
            writer.field("value", "unknown");
        }
    }

    fn write_v1(self, writer: &mut Writer<'_>) {
        match self {
            Self::Value(_, Some(value)) => {
                writer
                    .field("rc", "0")
                    .field("msg", "success")
                    .field("value", value);
                return;
            }
            Self::Put(_) => {
                writer.field("rc", "0").field("msg", "success");
                return;
            }
            Self::InitAck(_) | Self::Fence | Self::Finalize => return,
            Self::GroupBarrier(tag) => writer.number("tag", tag),
            // Clients offer 1.1 even if they know 1.2, and leave it to the server to go higher.
            Self::Init(Some(Dialect::V1)) => {
                writer.number("pmi_version", 1).number("pmi_subversion", 2)
            }
            Self::Init(_) => writer.number("pmi_version", 2).number("pmi_subversion", 0),
            Self::Maxes(value) => writer
                .number("kvsname_max", limits::ANNOUNCED_NAME)
                .number("keylen_max", limits::ANNOUNCED_KEY)
                .number("vallen_max", value),
            Self::Appnum(appnum) => writer.number("appnum", appnum),
            Self::UniverseSize(size) => writer.number("size", size.map_or(-1, i64::from)),
            Self::WorldName(name) => writer.field("kvsname", name),
            Self::Port(port) => writer.field("port", port).field("info", "ok"),
            Self::Done(_) => writer.field("info", "ok"),
            _ => writer,
        }
        .field("rc", "0");
        if let Self::Port(_) | Self::Done(_) = self {
            writer.field("msg", "success");
        }
    }

    fn write_v2(self, writer: &mut Writer<'_>) {
        match self {
            Self::Value(_, Some(value)) => writer.field("found", "TRUE").field("value", value),
            Self::Value(_, None) => writer.field("found", "FALSE"),
            Self::FullInit(Identity { world, rank }) => {
                if let Some(parent) = &world.parent {
                    writer.field("spawner-jobid", parent);
                }
                writer
                    .number("pmi-version", 2)
                    .number("pmi-subversion", 0)
                    .number("rank", rank.rank)
                    .number("size", world.size)
                    .number("appnum", rank.appnum)
                    .field("debugged", "FALSE")
                    .field("pmiverbose", "FALSE")
            }
            Self::WorldName(name) => writer.field("jobid", name),
            Self::Ring { rank, left, right } => writer
                .number("ring-count", rank)
                .field("ring-left", left)
                .field("ring-right", right),
            // Slurm's client reads `value` and MPICH's reads `port`.
            Self::Port(port) => writer
                .field("port", port)
                .field("value", port)
                .field("found", "TRUE"),
            Self::Spawned(world) => writer.field("jobid", world),
            _ => writer,
        }
        .field("rc", "0");
    }
}
