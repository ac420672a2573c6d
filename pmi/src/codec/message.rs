//! Framing and fields.
//!
//! | Form | Layout |
//! |---|---|
//! | PMI-1 | `cmd=NAME key=value ...` and a newline |
//! | PMI-1 spawn | `mcmd=NAME`, one `key=value` a line, `endcmd` |
//! | PMI-2 | a length in six characters, then `cmd=NAME;key=value;...;` |
//!
//! Reading borrows from the input and allocates only to undo an escape. Some clients send raw
//! separators inside values, so a piece without `=` counts as part of the value before it.

use std::borrow::Cow;
use std::fmt::{Display, Write};
use std::str::FromStr;

use bytes::{BufMut, BytesMut};
use memchr::{memchr, memchr2, memmem};

use super::{ProtocolError, excerpt};
use crate::limits;

const LENGTH_FIELD: usize = 6;
const BLOCK_END: &[u8] = b"\nendcmd\n";

/// How a peer wants its messages written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Dialect {
    V1,
    /// Slurm's client doubles a literal `;` and expects the same; MPICH's does neither.
    V2 {
        escapes: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Form {
    Line,
    Block,
    Counted,
}

impl Form {
    fn separator(self) -> u8 {
        match self {
            Self::Line => b' ',
            Self::Block => b'\n',
            Self::Counted => b';',
        }
    }
}

/// One whole message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Message<'a> {
    pub(super) form: Form,
    pub(crate) name: &'a [u8],
    fields: &'a [u8],
}

impl<'a> Message<'a> {
    /// Takes the first message off `input`, unless it has not fully arrived.
    ///
    /// The PMI-1 forms are read in any dialect, because a PMI-2 session opens with one.
    pub(crate) fn take(
        input: &mut &'a [u8],
        dialect: Dialect,
    ) -> Result<Option<Self>, ProtocolError> {
        while let [b'\n', rest @ ..] = input {
            *input = rest;
        }
        let bytes = *input;
        let junk = || ProtocolError::Junk(excerpt(bytes));
        let may_start = |start: &[u8]| bytes.iter().zip(start).all(|(a, b)| a == b);

        let found = if may_start(b"cmd=") {
            memchr(b'\n', bytes).map(|end| (Form::Line, &bytes[..end], end + 1))
        } else if may_start(b"mcmd=") {
            memmem::find(bytes, BLOCK_END)
                .map(|end| (Form::Block, &bytes[1..end], end + BLOCK_END.len()))
        } else if dialect == Dialect::V1 {
            return Err(junk());
        } else if let Some((length, rest)) = bytes.split_at_checked(LENGTH_FIELD) {
            let length: usize = number(length).ok_or_else(junk)?;
            let body = rest.get(..length);
            return body
                .map(|body| {
                    *input = &rest[length..];
                    Self::new(Form::Counted, body).ok_or_else(junk)
                })
                .transpose();
        } else {
            None
        };

        let size = found.map_or(bytes.len(), |(_, _, size)| size);
        ProtocolError::limit("message bytes", size, limits::MESSAGE)?;
        let Some((form, body, size)) = found else {
            return Ok(None);
        };
        *input = &bytes[size..];
        Self::new(form, body).ok_or_else(junk).map(Some)
    }

    fn new(form: Form, body: &'a [u8]) -> Option<Self> {
        let body = body.strip_prefix(b"cmd=")?;
        let end = memchr(form.separator(), body).unwrap_or(body.len());
        Some(Self {
            form,
            name: &body[..end],
            fields: body.get(end + 1..).unwrap_or_default(),
        })
    }

    pub(crate) fn is_v2(&self) -> bool {
        self.form == Form::Counted
    }

    /// The fields after the command's name, in order.
    pub(crate) fn fields(&self) -> impl Iterator<Item = (&'a [u8], Cow<'a, [u8]>)> + use<'a> {
        let message = *self;
        self.raw_fields()
            .map(move |(key, value)| (key, message.unescape(value)))
    }

    pub(crate) fn get(&self, key: &str) -> Option<Cow<'a, [u8]>> {
        let (_, value) = self.raw_fields().find(|(k, _)| *k == key.as_bytes())?;
        Some(self.unescape(value))
    }

    /// A field that is free text. In PMI-1 it runs to the end of the line, whatever it holds.
    pub(crate) fn text(&self, key: &str) -> Option<Cow<'a, [u8]>> {
        if self.is_v2() {
            return self.get(key);
        }
        let start = memmem::find(self.fields, format!("{key}=").as_bytes())?;
        Some(self.fields[start + key.len() + 1..].trim_ascii().into())
    }

    pub(crate) fn required(&self, key: &'static str) -> Result<Cow<'a, [u8]>, ProtocolError> {
        self.get(key).ok_or_else(|| self.bad_field(key))
    }

    pub(crate) fn number<T: FromStr>(&self, key: &'static str) -> Result<T, ProtocolError> {
        number(&self.required(key)?).ok_or_else(|| self.bad_field(key))
    }

    pub(crate) fn is_true(&self, key: &str) -> bool {
        self.get(key)
            .is_some_and(|value| value.eq_ignore_ascii_case(b"true"))
    }

    pub(super) fn bad_field(&self, field: &'static str) -> ProtocolError {
        let command = excerpt(self.name);
        ProtocolError::Field { command, field }
    }

    fn raw_fields(&self) -> impl Iterator<Item = (&'a [u8], &'a [u8])> + use<'a> {
        let (form, mut rest) = (self.form, self.fields);
        std::iter::from_fn(move || {
            let (key, tail) = rest.split_at(memchr(b'=', rest)?);
            let (mut value, tail) = tail[1..].split_at(value_length(form, &tail[1..]));
            rest = tail.get(1..).unwrap_or_default();
            if form == Form::Line {
                value = value.trim_ascii_end();
            }
            Some((key.trim_ascii_start(), value))
        })
    }

    /// PMI-1's backslashes stay: a value goes back to the clients as they wrote it.
    fn unescape(&self, value: &'a [u8]) -> Cow<'a, [u8]> {
        if !self.is_v2() || memchr(b';', value).is_none() {
            return value.into();
        }
        let mut plain = Vec::with_capacity(value.len());
        let mut bytes = value.iter().copied().peekable();
        while let Some(byte) = bytes.next() {
            plain.push(byte);
            if byte == b';' {
                bytes.next_if_eq(&b';');
            }
        }
        plain.into()
    }
}

/// How many of `bytes` belong to the value that they start with.
fn value_length(form: Form, bytes: &[u8]) -> usize {
    let separator = form.separator();
    let mut from = 0;
    while let Some(at) = memchr(separator, &bytes[from..]).map(|found| from + found) {
        let after = &bytes[at + 1..];
        from = at + 1;
        match form {
            Form::Line if bytes[..at].ends_with(b"\\") => {}
            Form::Counted if after.starts_with(b";") => from += 1,
            _ => match memchr2(separator, b'=', after) {
                Some(next) if next > 0 && after[next] == b'=' => return at,
                _ if after.is_empty() => return at,
                _ => {}
            },
        }
    }
    bytes.len()
}

pub(super) fn number<T: FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits.trim_ascii()).ok()?.parse().ok()
}

/// Appends one message to a buffer. The message is completed when the writer is dropped.
pub(super) struct Writer<'a> {
    out: &'a mut BytesMut,
    start: usize,
    form: Form,
    escapes: bool,
}

impl<'a> Writer<'a> {
    pub(super) fn new(out: &'a mut BytesMut, dialect: Dialect, name: &[&[u8]]) -> Self {
        match dialect {
            Dialect::V1 => Self::start(out, Form::Line, false, b"cmd=", name),
            Dialect::V2 { escapes } => {
                Self::start(out, Form::Counted, escapes, b"      cmd=", name)
            }
        }
    }

    pub(super) fn block(out: &'a mut BytesMut, name: &[u8]) -> Self {
        Self::start(out, Form::Block, false, b"mcmd=", &[name])
    }

    fn start(
        out: &'a mut BytesMut,
        form: Form,
        escapes: bool,
        head: &[u8],
        name: &[&[u8]],
    ) -> Self {
        let start = out.len();
        out.put_slice(head);
        name.iter().for_each(|part| out.put_slice(part));
        Self {
            out,
            start,
            form,
            escapes,
        }
    }

    pub(super) fn field(&mut self, key: &str, value: impl AsRef<[u8]>) -> &mut Self {
        self.out.put_u8(self.form.separator());
        self.out.put_slice(key.as_bytes());
        self.out.put_u8(b'=');
        let mut value = value.as_ref();
        while self.escapes
            && let Some(at) = memchr(b';', value)
        {
            self.out.put_slice(&value[..=at]);
            self.out.put_u8(b';');
            value = &value[at + 1..];
        }
        self.out.put_slice(value);
        self
    }

    pub(super) fn number(&mut self, key: &str, value: impl Display) -> &mut Self {
        self.field(key, "");
        // A `BytesMut` grows, so this cannot fail.
        let _ = write!(self.out, "{value}");
        self
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        match self.form {
            Form::Line => self.out.put_u8(b'\n'),
            Form::Block => self.out.put_slice(BLOCK_END),
            Form::Counted => {
                self.out.put_u8(b';');
                let (field, body) = self.out[self.start..].split_at_mut(LENGTH_FIELD);
                let mut length = body.len();
                for digit in field.iter_mut().rev() {
                    *digit = b'0' + (length % 10) as u8;
                    length /= 10;
                    if length == 0 {
                        break;
                    }
                }
            }
        }
    }
}
