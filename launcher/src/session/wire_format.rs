//! Tests that each protocol's version is the digest of all the types that its messages can hold.
//!
//! A `Deserializer` notes what serde asks of it, and takes every variant of every enum in turn. So
//! the digest covers types from any crate, and no comment or function can change it.
//! (`serde-reflection` does the same, but cannot tell two types of one name apart.)

use std::any::type_name;
use std::collections::{BTreeSet, HashMap};

use rankrun_tree::link::greeting;
use rankrun_tree::protocol::{Down, Up};
use serde::de::value::{Error, U32Deserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Visitor};

use super::socket;
use crate::session::ToSession;

type Names = &'static [&'static str];

#[derive(Default)]
struct Tracer {
    /// One line for each struct, and for each variant of an enum.
    lines: BTreeSet<String>,
    /// The line that is being written.
    line: String,
    /// For each enum, how often it was visited and how many variants it has.
    visits: HashMap<&'static str, (usize, usize)>,
}

impl Tracer {
    fn note(&mut self, word: &str) {
        self.line.extend([" ", word]);
    }

    /// Gives a named type a line of its own, which starts with `heading`.
    fn named<T>(&mut self, name: &str, heading: String, trace: impl FnOnce(&mut Self) -> T) -> T {
        self.note(name);
        let outer = std::mem::replace(&mut self.line, heading);
        let value = trace(self);
        self.lines.insert(std::mem::replace(&mut self.line, outer));
        value
    }

    fn elements<'de, V: Visitor<'de>>(
        &mut self,
        kind: &str,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.note(&format!("{kind} of {count}:"));
        visitor.visit_seq(Elements(self, count))
    }
}

macro_rules! scalars {
    ($($method:ident $visit:ident $value:expr;)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            let is_path = type_name::<V::Value>().ends_with("::PathBuf");
            assert!(!is_path, "a path in{} needs `path_bytes`", self.line);
            self.note(stringify!($visit));
            visitor.$visit($value)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for &mut Tracer {
    type Error = Error;

    scalars! {
        deserialize_bool visit_bool false;
        deserialize_u8 visit_u8 1;
        deserialize_u16 visit_u16 1;
        deserialize_u32 visit_u32 1;
        deserialize_u64 visit_u64 1;
        deserialize_i32 visit_i32 1;
        deserialize_i64 visit_i64 1;
        deserialize_f32 visit_f32 1.0;
        deserialize_f64 visit_f64 1.0;
        deserialize_string visit_str "";
        deserialize_byte_buf visit_bytes &[];
    }

    serde::forward_to_deserialize_any! {
        i8 i16 char str bytes unit unit_struct identifier ignored_any
    }

    /// As the codec answers. An IP address is otherwise traced as text.
    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
        panic!(
            "the tracer does not know the kind of {}",
            type_name::<V::Value>()
        )
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note("option");
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.elements("sequence", 1, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.note("map");
        visitor.visit_map(Elements(self, 1))
    }

    fn deserialize_tuple<V: Visitor<'de>>(
        self,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.elements("tuple", count, visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _: &str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        count: usize,
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.elements("tuple", count, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        let heading = format!("{name} {fields:?}");
        self.named(name, heading, |tracer| {
            tracer.elements("struct", fields.len(), visitor)
        })
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Error> {
        // The other variant of an `OsString` is for Windows.
        let count = if name == "OsString" {
            1
        } else {
            variants.len()
        };
        let (visits, _) = self
            .visits
            .entry(type_name::<V::Value>())
            .or_insert((0, count));
        let index = *visits % count;
        *visits += 1;
        let heading = format!("{name} {index} {}", variants[index]);
        self.named(name, heading, |tracer| {
            visitor.visit_enum(Variant(tracer, index as u32))
        })
    }
}

/// A sequence, with the number of elements that are left.
struct Elements<'a>(&'a mut Tracer, usize);

impl<'de> de::SeqAccess<'de> for Elements<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        let Some(left) = self.1.checked_sub(1) else {
            return Ok(None);
        };
        self.1 = left;
        seed.deserialize(&mut *self.0).map(Some)
    }
}

impl<'de> de::MapAccess<'de> for Elements<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(&mut *self.0)
    }
}

/// The variant with this index.
struct Variant<'a>(&'a mut Tracer, u32);

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((seed.deserialize(U32Deserializer::new(self.1))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        Ok(())
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        seed.deserialize(self.0)
    }

    fn tuple_variant<V: Visitor<'de>>(self, count: usize, visitor: V) -> Result<V::Value, Error> {
        self.0.elements("tuple", count, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Error> {
        self.0
            .elements(&format!("{fields:?}"), fields.len(), visitor)
    }
}

/// A description of `T` and of every type that it can hold.
fn describe<T: DeserializeOwned>() -> String {
    let mut tracer = Tracer::default();
    while tracer.visits.is_empty() || tracer.visits.values().any(|(visits, count)| visits < count) {
        T::deserialize(&mut tracer).unwrap();
        tracer.line.clear();
    }
    Vec::from_iter(tracer.lines).join("\n")
}

/// FNV-1a, which unlike the standard library's hash is the same in every release.
fn digest(text: &str) -> u32 {
    text.bytes().fold(0x811c_9dc5, |hash, byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    })
}

#[test]
fn the_version_of_links_is_the_digest_of_their_messages() {
    let description = describe::<(Down, Up)>();
    for from_another_crate in [
        "Policy 0",
        "Operation 5 Destruct",
        "SpawnProgram",
        "Network",
    ] {
        assert!(
            description.contains(from_another_crate),
            "{from_another_crate}"
        );
    }
    let digest = digest(&description);
    assert_eq!(
        greeting::PROTOCOL,
        digest,
        "a message has changed: set `PROTOCOL` in greeting.rs to {digest:#010x}"
    );
}

#[test]
fn the_version_of_a_pools_socket_is_the_digest_of_its_messages() {
    let digest = digest(&describe::<(ToSession, socket::SocketReply)>());
    assert_eq!(
        socket::PROTOCOL,
        digest,
        "a message has changed: set `PROTOCOL` in session/socket.rs to {digest:#010x}"
    );
}
