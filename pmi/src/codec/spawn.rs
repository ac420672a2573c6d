//! Spawn requests, the one command with lists in it.
//!
//! PMI-1 sends one block for each program and PMI-2 one message for all. Clients differ in the
//! order of the fields, but each sends a list's items in order. So the lists are read as they come,
//! and the counts that announce them are never trusted.

use bytes::BytesMut;

use super::message::{Writer, number};
use super::{Dialect, Message, ProtocolError};
use crate::{Spawn, SpawnProgram};

type Pairs = Vec<(Vec<u8>, Vec<u8>)>;

/// Program `number`, from 1, of a PMI-1 spawn of `total` programs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct SpawnBlock {
    pub(crate) number: usize,
    pub(crate) total: usize,
    pub(crate) program: SpawnProgram,
    pub(crate) preput: Pairs,
}

/// The names of a list of pairs: its count, and what precedes the index of a key and of a value.
struct PairFields(&'static str, &'static str, &'static str);

const PREPUT_V1: PairFields = PairFields("preput_num", "preput_key_", "preput_val_");
const INFO_V1: PairFields = PairFields("info_num", "info_key_", "info_val_");
const PREPUT_V2: PairFields = PairFields("preputcount", "ppkey", "ppval");
const INFO_V2: PairFields = PairFields("infokeycount", "infokey", "infoval");

impl PairFields {
    fn read(&self, field: &[u8], text: &[u8], pairs: &mut Pairs) {
        if is_item(field, self.1) {
            pairs.push((text.to_vec(), Vec::new()));
        } else if is_item(field, self.2)
            && let Some((_, value)) = pairs.last_mut()
        {
            *value = text.to_vec();
        }
    }

    fn write(&self, writer: &mut Writer<'_>, pairs: &Pairs) {
        writer.number(self.0, pairs.len());
        for (index, (key, value)) in pairs.iter().enumerate() {
            writer.field(&format!("{}{index}", self.1), key);
            writer.field(&format!("{}{index}", self.2), value);
        }
    }
}

fn is_item(field: &[u8], list: &str) -> bool {
    let index = field.strip_prefix(list.as_bytes());
    index.and_then(number::<u32>).is_some()
}

pub(super) fn decode_v1(message: &Message<'_>) -> Result<SpawnBlock, ProtocolError> {
    let mut program = SpawnProgram {
        count: message.number("nprocs")?,
        program: message.required("execname")?.into(),
        ..SpawnProgram::default()
    };
    let mut preput = Vec::new();
    for (field, text) in message.fields() {
        PREPUT_V1.read(field, &text, &mut preput);
        INFO_V1.read(field, &text, &mut program.info);
        if is_item(field, "arg") {
            program.args.push(text.into());
        }
    }
    Ok(SpawnBlock {
        number: message.number("spawnssofar")?,
        total: message.number("totspawns")?,
        program,
        preput,
    })
}

pub(super) fn decode_v2(message: &Message<'_>) -> Result<Spawn, ProtocolError> {
    let mut spawn = Spawn::default();
    for (field, text) in message.fields() {
        PREPUT_V2.read(field, &text, &mut spawn.preput);
        if field == b"subcmd" {
            spawn.programs.push(SpawnProgram {
                program: text.into(),
                ..SpawnProgram::default()
            });
        } else if let Some(program) = spawn.programs.last_mut() {
            INFO_V2.read(field, &text, &mut program.info);
            if field == b"maxprocs" {
                program.count = number(&text).ok_or_else(|| message.bad_field("maxprocs"))?;
            } else if is_item(field, "argv") {
                program.args.push(text.into());
            }
        }
    }
    if spawn.programs.is_empty() {
        return Err(message.bad_field("subcmd"));
    }
    Ok(spawn)
}

impl SpawnBlock {
    pub(super) fn encode(&self, out: &mut BytesMut) {
        let mut writer = Writer::block(out, b"spawn");
        writer
            .number("nprocs", self.program.count)
            .field("execname", &self.program.program)
            .number("totspawns", self.total)
            .number("spawnssofar", self.number)
            .number("argcnt", self.program.args.len());
        for (index, arg) in self.program.args.iter().enumerate() {
            writer.field(&format!("arg{}", index + 1), arg);
        }
        PREPUT_V1.write(&mut writer, &self.preput);
        INFO_V1.write(&mut writer, &self.program.info);
    }
}

pub(super) fn encode(spawn: &Spawn, dialect: Dialect, out: &mut BytesMut) {
    if dialect == Dialect::V1 {
        for (index, program) in spawn.programs.iter().enumerate() {
            let block = SpawnBlock {
                number: index + 1,
                total: spawn.programs.len(),
                program: program.clone(),
                preput: spawn.preput.clone(),
            };
            block.encode(out);
        }
        return;
    }
    let mut writer = Writer::new(out, dialect, &[b"spawn"]);
    writer.number("ncmds", spawn.programs.len());
    PREPUT_V2.write(&mut writer, &spawn.preput);
    for program in &spawn.programs {
        writer
            .field("subcmd", &program.program)
            .number("maxprocs", program.count)
            .number("argc", program.args.len());
        for (index, arg) in program.args.iter().enumerate() {
            writer.field(&format!("argv{index}"), arg);
        }
        INFO_V2.write(&mut writer, &program.info);
    }
}
