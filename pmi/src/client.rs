//! A blocking PMI client, for ranks written in Rust. It works under any PMI launcher.
//!
//! One command is in flight at a time. Text that the chosen version cannot carry is refused before
//! it is sent, so it can never be read as another field or command.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::str::FromStr;

use bytes::BytesMut;
use nix::sys::socket::{MsgFlags, recv, send};

use crate::codec::{Command, Dialect, Message};
use crate::{ProtocolError, Spawn, limits};

/// Which protocol a [`Client`] speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Version {
    /// PMI-1.1, in which keys, values and names are single words.
    #[default]
    V1,
    /// PMI-2, in which they are any bytes.
    V2,
}

/// Why a call of a [`Client`] failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ClientError {
    /// The process has no launcher, or one that does not speak PMI.
    #[error("{0} is not set properly; start this program with a launcher such as rankrun")]
    Environment(&'static str),
    /// The socket failed, or the launcher closed it.
    #[error("cannot talk to the launcher: {0}")]
    Io(#[from] io::Error),
    /// A reply made no sense, or a command was too large.
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    /// The launcher refused the command, for this reason.
    #[error("the launcher refused: {0}")]
    Refused(String),
    /// PMI-1 has no way to carry the text.
    #[error("PMI-1 cannot carry text with {0}; use PMI-2")]
    Unsendable(&'static str),
}

type Result<T> = std::result::Result<T, ClientError>;

/// A rank's connection to its launcher.
///
/// ```no_run
/// let mut pmi = rankrun_pmi::Client::from_env()?;
/// pmi.put(format!("address-{}", pmi.rank()), "10.0.0.1:4000")?;
/// pmi.fence()?;
/// let first = pmi.get("address-0")?;
/// pmi.finalize()?;
/// # Ok::<(), rankrun_pmi::ClientError>(())
/// ```
#[derive(Debug)]
pub struct Client {
    transport: Transport,
    rank: u32,
    size: u32,
    appnum: u32,
    world: String,
    spawned: bool,
}

impl Client {
    /// Connects with PMI-1, as `PMI_FD` or `PMI_PORT` says.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with(Version::V1)
    }

    /// Connects with the given version, as `PMI_FD` or `PMI_PORT` says.
    ///
    /// The client uses `PMI_FD` itself and never closes it, so a later session can use it too. The
    /// program must leave it open while the client lives.
    pub fn from_env_with(version: Version) -> Result<Self> {
        let mut client = match variable::<String>("PMI_PORT") {
            Ok(address) if variable::<RawFd>("PMI_FD").is_err() => {
                let socket = TcpStream::connect(address)?;
                socket.set_nodelay(true)?;
                Self::open(socket.into(), version, variable("PMI_ID")?, None)
            }
            _ => {
                let fd @ 0.. = variable("PMI_FD")? else {
                    return Err(ClientError::Environment("PMI_FD"));
                };
                let size = variable("PMI_SIZE")?;
                Self::handshake(
                    Socket::Inherited(fd),
                    version,
                    variable("PMI_RANK")?,
                    Some(size),
                )
            }
        }?;
        client.spawned |= variable("PMI_SPAWNED").is_ok_and(|flag: u8| flag == 1);
        Ok(client)
    }

    /// Opens a session on a connected socket. Without a `size`, it opens as in port mode.
    pub fn open(socket: OwnedFd, version: Version, rank: u32, size: Option<u32>) -> Result<Self> {
        Self::handshake(Socket::Owned(socket), version, rank, size)
    }

    fn handshake(socket: Socket, version: Version, rank: u32, size: Option<u32>) -> Result<Self> {
        let mut client = Self {
            transport: Transport::new(socket),
            rank,
            size: size.unwrap_or(0),
            appnum: 0,
            world: String::new(),
            spawned: false,
        };
        let transport = &mut client.transport;
        let name_field = match version {
            Version::V1 => {
                if size.is_none() {
                    transport.call(&Command::InitAck { rank })?;
                    client.size = transport.receive()?.number("size")?;
                    client.rank = transport.receive()?.number("rank")?;
                    transport.receive()?.required("debug")?;
                }
                transport.call(&Command::Init {
                    version: 1,
                    subversion: 1,
                })?;
                // Slurm answers -1, which means that the job has no numbered programs.
                let appnum: i64 = transport.call(&Command::Appnum)?.number("appnum")?;
                client.appnum = appnum.try_into().unwrap_or(0);
                "kvsname"
            }
            Version::V2 => {
                transport.call(&Command::Init {
                    version: 2,
                    subversion: 0,
                })?;
                transport.dialect = Dialect::V2 { escapes: true };
                let reply = transport.call(&Command::FullInit {
                    rank: Some(rank),
                    escapes: true,
                })?;
                client.rank = reply.number("rank")?;
                client.size = reply.number("size")?;
                client.appnum = reply.number("appnum")?;
                client.spawned = reply.get("spawner-jobid").is_some();
                "jobid"
            }
        };
        let name = transport.call(&Command::WorldName)?.required(name_field)?;
        client.world = String::from_utf8_lossy(&name).into_owned();
        Ok(client)
    }

    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks the world has.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Which of the world's programs this is, from 0.
    pub fn appnum(&self) -> u32 {
        self.appnum
    }

    /// The world's name.
    pub fn world(&self) -> &str {
        &self.world
    }

    /// Whether another world spawned this one.
    pub fn is_spawned(&self) -> bool {
        self.spawned
    }

    /// How many ranks the launcher has room for, if it says.
    pub fn universe_size(&mut self) -> Result<Option<u32>> {
        if self.transport.dialect == Dialect::V1 {
            return Ok(self
                .transport
                .call(&Command::UniverseSize)?
                .number("size")
                .ok());
        }
        let key = b"universeSize".into();
        let reply = self.transport.call(&Command::JobAttribute { key })?;
        Ok(reply.number("value").ok())
    }

    /// Sets a key. All ranks can get it after the next fence.
    pub fn put(&mut self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<()> {
        let command = Command::Put {
            world: self.world.as_bytes().into(),
            key: self.transport.word(key.as_ref())?.into(),
            value: self.transport.word(value.as_ref())?.into(),
        };
        self.transport.call(&command).map(drop)
    }

    /// Waits until every rank of the world has called this, and receives the keys that they put.
    pub fn fence(&mut self) -> Result<()> {
        self.transport.call(&Command::Fence).map(drop)
    }

    /// The value of a key, if it has one.
    pub fn get(&mut self, key: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let command = Command::Get {
            world: self.world.as_bytes().into(),
            key: self.transport.word(key.as_ref())?.into(),
        };
        self.transport.fetch(&command, "value")
    }

    /// Makes `port` known as `service` to every world of this launch.
    pub fn publish(&mut self, service: impl AsRef<[u8]>, port: impl AsRef<[u8]>) -> Result<()> {
        let command = Command::Publish {
            service: self.transport.word(service.as_ref())?.into(),
            port: self.transport.word(port.as_ref())?.into(),
        };
        self.transport.call(&command).map(drop)
    }

    /// The port that was published as `service`, if any.
    pub fn lookup(&mut self, service: impl AsRef<[u8]>) -> Result<Option<Vec<u8>>> {
        let service = self.transport.word(service.as_ref())?.into();
        let command = Command::Lookup { service };
        self.transport.fetch(&command, "port")
    }

    /// Withdraws a published name.
    pub fn unpublish(&mut self, service: impl AsRef<[u8]>) -> Result<()> {
        let service = self.transport.word(service.as_ref())?.into();
        let command = Command::Unpublish { service };
        self.transport.call(&command).map(drop)
    }

    /// Starts another world.
    pub fn spawn(&mut self, spawn: Spawn) -> Result<()> {
        if spawn.programs.is_empty() {
            return Err(ClientError::Refused("there is no program to spawn".into()));
        }
        if spawn.programs.iter().any(|program| !program.env.is_empty()) {
            return Err(ClientError::Refused(
                "PMI cannot carry a spawn's variables".into(),
            ));
        }
        let pairs = spawn.programs.iter().flat_map(|program| &program.info);
        let pairs = pairs.chain(&spawn.preput).flat_map(|(k, v)| [k, v]);
        let args = spawn.programs.iter().flat_map(|program| &program.args);
        let names = spawn.programs.iter().map(|program| &program.program);
        let texts = pairs.chain(args).chain(names);
        if texts.flatten().any(|&byte| byte == b'\n') && self.transport.dialect == Dialect::V1 {
            return Err(ClientError::Unsendable("a newline"));
        }
        let command = Command::Spawn(spawn);
        self.transport.call(&command).map(drop)
    }

    /// Asks the launcher to end the job with `code`, and exits with it.
    pub fn abort(mut self, code: i32, message: &str) -> ! {
        let message = Some(message.replace('\n', " ").into_bytes().into());
        // If the launcher is gone, exiting is all that is left to do anyway.
        let _ = self.transport.send(&Command::Abort { code, message });
        std::process::exit(code)
    }

    /// Ends the session. A rank that exits without this ends the job.
    pub fn finalize(mut self) -> Result<()> {
        self.transport.call(&Command::Finalize).map(drop)
    }
}

fn variable<T: FromStr>(name: &'static str) -> Result<T> {
    let value = std::env::var(name).ok().and_then(|text| text.parse().ok());
    value.ok_or(ClientError::Environment(name))
}

/// A connected socket of any family.
#[derive(Debug)]
enum Socket {
    Owned(OwnedFd),
    /// `PMI_FD`, which belongs to the whole process.
    Inherited(RawFd),
}

impl Socket {
    fn fd(&self) -> RawFd {
        match self {
            Self::Owned(fd) => fd.as_raw_fd(),
            Self::Inherited(fd) => *fd,
        }
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(recv(self.fd(), buffer, MsgFlags::empty())?)
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(self.fd(), bytes, MsgFlags::empty())?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Debug)]
struct Transport {
    socket: Socket,
    dialect: Dialect,
    output: BytesMut,
    input: Vec<u8>,
    /// How much of `input` the last reply took up.
    used: usize,
}

impl Transport {
    fn new(socket: Socket) -> Self {
        Self {
            socket,
            dialect: Dialect::V1,
            output: BytesMut::new(),
            input: Vec::new(),
            used: 0,
        }
    }

    /// Refuses text that PMI-1 would read as more than one field.
    fn word<'t>(&self, text: &'t [u8]) -> Result<&'t [u8]> {
        let breaks = text.iter().any(u8::is_ascii_whitespace) || text.ends_with(b"\\");
        if self.dialect == Dialect::V1 && breaks {
            return Err(ClientError::Unsendable("white space or a final backslash"));
        }
        Ok(text)
    }

    fn send(&mut self, command: &Command<'_>) -> Result<()> {
        self.output.clear();
        command.encode(self.dialect, &mut self.output);
        ProtocolError::limit("message bytes", self.output.len(), limits::MESSAGE)?;
        Ok(self.socket.write_all(&self.output)?)
    }

    fn receive(&mut self) -> Result<Message<'_>> {
        self.input.drain(..self.used);
        self.used = 0;
        while Message::take(&mut &self.input[..], self.dialect)?.is_none() {
            let mut piece = [0; 4096];
            match self.socket.read(&mut piece) {
                Ok(0) => break,
                Ok(read) => self.input.extend_from_slice(&piece[..read]),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
        let mut rest = &self.input[..];
        let reply = Message::take(&mut rest, self.dialect)?;
        self.used = self.input.len() - rest.len();
        Ok(reply.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?)
    }

    fn call(&mut self, command: &Command<'_>) -> Result<Message<'_>> {
        self.send(command)?;
        let reply = self.receive()?;
        if reply.get("rc").is_none_or(|rc| *rc == *b"0") {
            return Ok(reply);
        }
        let why = reply.get("errmsg").or_else(|| reply.get("msg"));
        let why = why.unwrap_or(b"no reason given".into());
        Err(ClientError::Refused(String::from_utf8_lossy(&why).into()))
    }

    /// A call that asks for one field. PMI-1 reports a miss as a refusal.
    fn fetch(&mut self, command: &Command<'_>, field: &str) -> Result<Option<Vec<u8>>> {
        match self.call(command) {
            Ok(reply) => Ok(reply.get(field).map(Vec::from)),
            Err(ClientError::Refused(_)) => Ok(None),
            Err(error) => Err(error),
        }
    }
}
