//! The commands that a rank sends, in PMI-1 or PMI-2.
//!
//! Decoding enforces the limits on keys and values, so the server need not.

use std::borrow::Cow;

use bytes::BytesMut;

use super::message::{Form, Writer};
use super::{Dialect, Group, Message, ProtocolError, SpawnBlock, excerpt, spawn};
use crate::{Spawn, limits};

type Text<'a> = Cow<'a, [u8]>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Command<'a> {
    /// Opens a session of either version, always as a PMI-1 line.
    Init {
        version: u32,
        subversion: u32,
    },
    /// PMI-1's way to name one's rank in port mode.
    InitAck {
        rank: u32,
    },
    /// PMI-2's second step. Only clients that escape send the field `threaded`.
    FullInit {
        rank: Option<u32>,
        escapes: bool,
    },
    Maxes,
    Appnum,
    UniverseSize,
    WorldName,
    Put {
        world: Text<'a>,
        key: Text<'a>,
        value: Text<'a>,
    },
    /// An empty `world` means the rank's own.
    Get {
        world: Text<'a>,
        key: Text<'a>,
    },
    JobAttribute {
        key: Text<'a>,
    },
    PutNodeAttribute {
        key: Text<'a>,
        value: Text<'a>,
    },
    NodeAttribute {
        key: Text<'a>,
        wait: bool,
    },
    Fence,
    /// PMI 1.2's barrier.
    GroupBarrier(Group),
    /// Slurm's extension: a fence that hands each rank a value from either neighbour.
    Ring {
        left: Text<'a>,
        right: Text<'a>,
    },
    Publish {
        service: Text<'a>,
        port: Text<'a>,
    },
    Lookup {
        service: Text<'a>,
    },
    Unpublish {
        service: Text<'a>,
    },
    /// A whole spawn. PMI-1 writes it as one [`Self::SpawnBlock`] for each program.
    Spawn(Spawn),
    /// One program of a PMI-1 spawn.
    SpawnBlock(SpawnBlock),
    Abort {
        code: i32,
        message: Option<Text<'a>>,
    },
    Finalize,
    /// PMI-2 can refuse a command that it does not know; PMI-1 cannot.
    Unsupported {
        name: &'a [u8],
    },
}

impl<'a> Command<'a> {
    pub(crate) fn decode(message: &Message<'a>) -> Result<Self, ProtocolError> {
        let bounded = |field, what, limit| {
            let text = message.required(field)?;
            ProtocolError::limit(what, text.len(), limit).map(|()| text)
        };
        let key = |field| bounded(field, "key bytes", limits::KEY);
        let value = |field| bounded(field, "value bytes", limits::VALUE);
        let [world, service, text] = match message.is_v2() {
            false => ["kvsname", "service", "message"],
            true => ["jobid", "name", "msg"],
        };

        use Form::{Block, Counted, Line};
        Ok(match (message.form, message.name) {
            (Line, b"get") | (Counted, b"kvs-get") => Self::Get {
                world: message.get(world).unwrap_or_default(),
                key: key("key")?,
            },
            (Line, b"put") | (Counted, b"kvs-put") => Self::Put {
                world: message.get(world).unwrap_or_default(),
                key: key("key")?,
                value: value("value")?,
            },
            (Line, b"barrier_in") => match message.get("group") {
                Some(group) => Self::GroupBarrier(
                    Group::parse(&group).ok_or_else(|| message.bad_field("group"))?,
                ),
                None => Self::Fence,
            },
            (Counted, b"kvs-fence") => Self::Fence,
            (Line, b"init") => Self::Init {
                version: message.number("pmi_version")?,
                subversion: message.number("pmi_subversion").unwrap_or(0),
            },
            (Line, b"initack") => Self::InitAck {
                rank: message.number("pmiid")?,
            },
            (Counted, b"fullinit") => Self::FullInit {
                rank: message.number("pmirank").ok(),
                escapes: message.get("threaded").is_some(),
            },
            (Line, b"get_maxes") => Self::Maxes,
            (Line, b"get_appnum") => Self::Appnum,
            (Line, b"get_universe_size") => Self::UniverseSize,
            (Line, b"get_my_kvsname") | (Counted, b"job-getid") => Self::WorldName,
            (Counted, b"info-getjobattr") => Self::JobAttribute { key: key("key")? },
            (Counted, b"info-putnodeattr") => Self::PutNodeAttribute {
                key: key("key")?,
                value: value("value")?,
            },
            (Counted, b"info-getnodeattr") => Self::NodeAttribute {
                key: key("key")?,
                wait: message.is_true("wait"),
            },
            (Counted, b"ring") => Self::Ring {
                left: value("ring-left")?,
                right: value("ring-right")?,
            },
            (Line, b"publish_name") | (Counted, b"name-publish") => Self::Publish {
                service: key(service)?,
                port: value("port")?,
            },
            (Line, b"lookup_name") | (Counted, b"name-lookup") => Self::Lookup {
                service: key(service)?,
            },
            (Line, b"unpublish_name") | (Counted, b"name-unpublish") => Self::Unpublish {
                service: key(service)?,
            },
            (Block, b"spawn") => Self::SpawnBlock(spawn::decode_v1(message)?),
            (Counted, b"spawn") => Self::Spawn(spawn::decode_v2(message)?),
            (Line | Counted, b"abort") => Self::Abort {
                code: message.number("exitcode").unwrap_or(1),
                message: message.text(text).or_else(|| message.text("message")),
            },
            (Line | Counted, b"finalize") => Self::Finalize,
            (Counted, name) if name.len() <= limits::KEY => Self::Unsupported { name },
            (_, name) => return Err(ProtocolError::UnknownCommand(excerpt(name))),
        })
    }

    pub(crate) fn encode(&self, dialect: Dialect, out: &mut BytesMut) {
        let pick = |v1, v2| if dialect == Dialect::V1 { v1 } else { v2 };
        let service_field = pick("service", "name");
        let mut send = |name: &str, fields: &[(&str, &[u8])]| {
            let mut writer = Writer::new(out, dialect, &[name.as_bytes()]);
            for (key, value) in fields {
                writer.field(key, value);
            }
        };
        match self {
            Self::Init {
                version,
                subversion,
            } => {
                Writer::new(out, Dialect::V1, &[b"init"])
                    .number("pmi_version", version)
                    .number("pmi_subversion", subversion);
            }
            Self::InitAck { rank } => send("initack", &[("pmiid", rank.to_string().as_bytes())]),
            Self::FullInit { rank, escapes } => {
                let mut writer = Writer::new(out, dialect, &[b"fullinit"]);
                if let Some(rank) = rank {
                    writer.number("pmirank", rank);
                }
                if *escapes {
                    writer.field("threaded", "FALSE");
                }
            }
            Self::Maxes => send("get_maxes", &[]),
            Self::Appnum => send("get_appnum", &[]),
            Self::UniverseSize => send("get_universe_size", &[]),
            Self::WorldName => send(pick("get_my_kvsname", "job-getid"), &[]),
            Self::Put { world, key, value } => send(
                pick("put", "kvs-put"),
                &[
                    (pick("kvsname", "jobid"), world),
                    ("key", key),
                    ("value", value),
                ],
            ),
            Self::Get { world, key } if dialect == Dialect::V1 => {
                send("get", &[("kvsname", world), ("key", key)]);
            }
            Self::Get { world, key } => {
                send(
                    "kvs-get",
                    &[("jobid", world), ("srcid", b"-1"), ("key", key)],
                );
            }
            Self::JobAttribute { key } => send("info-getjobattr", &[("key", key)]),
            Self::PutNodeAttribute { key, value } => {
                send("info-putnodeattr", &[("key", key), ("value", value)]);
            }
            Self::NodeAttribute { key, wait } => {
                let wait: &[u8] = if *wait { b"TRUE" } else { b"FALSE" };
                send("info-getnodeattr", &[("key", key), ("wait", wait)]);
            }
            Self::Fence => send(pick("barrier_in", "kvs-fence"), &[]),
            Self::GroupBarrier(group) => {
                send("barrier_in", &[("group", group.to_string().as_bytes())])
            }
            Self::Ring { left, right } => send(
                "ring",
                &[
                    ("ring-count", b"1"),
                    ("ring-left", left),
                    ("ring-right", right),
                ],
            ),
            Self::Publish { service, port } => send(
                pick("publish_name", "name-publish"),
                &[(service_field, service), ("port", port)],
            ),
            Self::Lookup { service } => {
                send(
                    pick("lookup_name", "name-lookup"),
                    &[(service_field, service)],
                );
            }
            Self::Unpublish { service } => {
                send(
                    pick("unpublish_name", "name-unpublish"),
                    &[(service_field, service)],
                );
            }
            Self::Spawn(request) => spawn::encode(request, dialect, out),
            Self::SpawnBlock(block) => block.encode(out),
            Self::Abort { code, message } => {
                let mut writer = Writer::new(out, dialect, &[b"abort"]);
                writer.number("exitcode", code);
                if dialect != Dialect::V1 {
                    writer.field("isworld", "TRUE");
                }
                if let Some(message) = message {
                    writer.field(pick("message", "msg"), message);
                }
            }
            Self::Finalize => send("finalize", &[]),
            Self::Unsupported { name } => drop(Writer::new(out, dialect, &[name])),
        }
    }
}
