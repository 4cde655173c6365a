//! A deserializer that leads a type down one route into itself, and reports what the type asks for at its end.

use std::any::type_name;
use std::iter::once;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeSeed, Deserializer, IntoDeserializer, Visitor};

/// Types of other libraries, whose insides are not ours to rename.
const FOREIGN: [&str; 6] = ["Duration", "IpAddr", "IpNet", "OsString", "SocketAddr", "SystemTime"];

type Names = &'static [&'static str];

#[derive(Debug, PartialEq)]
pub enum Node {
    Leaf(String),
    Option,
    List,
    Map,
    Tuple(usize),
    /// These two start with the Rust type's full name, by which recursion is noticed.
    Struct(&'static str, Names),
    Enum(&'static str, Names),
}

#[derive(Debug, thiserror::Error)]
pub enum Stop {
    #[error("found {0:?}")]
    Found(Node),
    #[error("{0}")]
    Failed(String),
}

impl de::Error for Stop {
    fn custom<T: std::fmt::Display>(why: T) -> Self {
        Self::Failed(why.to_string())
    }
}

/// Has the number of the child to enter at each level. Without a route it makes up the emptiest value, for the
/// elements of a tuple or the key that stand before the wanted child.
#[derive(Clone, Copy)]
pub struct Probe<'a>(Option<&'a [usize]>);

const FILLER: Probe<'static> = Probe(None);

impl<'a> Probe<'a> {
    pub fn along(route: &'a [usize]) -> Self {
        Self(Some(route))
    }

    /// Stops if the route ends at `node`. Otherwise gives the child that it goes on to.
    fn enter(self, node: Node) -> Result<Option<(usize, Self)>, Stop> {
        self.0
            .map(|route| {
                route.split_first().map(|(&at, rest)| (at, Self::along(rest))).ok_or(Stop::Found(node))
            })
            .transpose()
    }

    fn enter_named(self, name: &str, node: Node) -> Result<Option<(usize, Self)>, Stop> {
        self.enter(if FOREIGN.contains(&name) { Node::Leaf(name.into()) } else { node })
    }
}

impl IntoDeserializer<'_, Stop> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! leaves {
    ($($method:ident: $kind:literal, $visit:ident($($empty:expr)?);)*) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
            self.enter(Node::Leaf($kind.into()))?;
            visitor.$visit($($empty)?)
        }
    )*};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Stop;

    leaves! {
        deserialize_any: "any", visit_unit();
        deserialize_ignored_any: "any", visit_unit();
        deserialize_unit: "unit", visit_unit();
        deserialize_bool: "bool", visit_bool(false);
        deserialize_u8: "u8", visit_u8(0);
        deserialize_u16: "u16", visit_u8(0);
        deserialize_u32: "u32", visit_u8(0);
        deserialize_u64: "u64", visit_u8(0);
        deserialize_i8: "i8", visit_u8(0);
        deserialize_i16: "i16", visit_u8(0);
        deserialize_i32: "i32", visit_u8(0);
        deserialize_i64: "i64", visit_u8(0);
        deserialize_f32: "f32", visit_u8(0);
        deserialize_f64: "f64", visit_u8(0);
        deserialize_char: "char", visit_char(' ');
        deserialize_str: "string", visit_str("");
        deserialize_string: "string", visit_str("");
        deserialize_identifier: "string", visit_str("");
        deserialize_bytes: "bytes", visit_bytes(&[]);
        deserialize_byte_buf: "bytes", visit_bytes(&[]);
    }

    /// As MessagePack says, since an address has another form in text.
    fn is_human_readable(&self) -> bool {
        false
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        match self.enter(Node::Option)? {
            Some((_, inner)) => visitor.visit_some(inner),
            None => visitor.visit_none(),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_seq(SeqDeserializer::new(self.enter(Node::List)?.map(|(_, item)| item).into_iter()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Stop> {
        let pair = self.enter(Node::Map)?.map(|(at, it)| if at == 0 { (it, FILLER) } else { (FILLER, it) });
        visitor.visit_map(MapDeserializer::new(pair.into_iter()))
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Stop> {
        let (wanted, inner) = self.enter(Node::Tuple(length))?.unwrap_or((0, FILLER));
        visitor
            .visit_seq(SeqDeserializer::new((0..length).map(|at| if at == wanted { inner } else { FILLER })))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        match self.enter_named(name, Node::Struct(type_name::<V>(), fields))? {
            Some((at, inner)) => visitor.visit_map(MapDeserializer::new(once((fields[at], inner)))),
            None => self.deserialize_tuple(fields.len(), visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &str,
        variants: Names,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        let (at, inner) =
            self.enter_named(name, Node::Enum(type_name::<V>(), variants))?.unwrap_or((0, FILLER));
        visitor.visit_enum(Variant(variants[at], inner))
    }

    fn deserialize_unit_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Stop> {
        self.deserialize_unit(visitor)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Stop> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(
        self,
        _: &str,
        length: usize,
        visitor: V,
    ) -> Result<V::Value, Stop> {
        self.deserialize_tuple(length, visitor)
    }
}

/// A variant's name, and the probe for its contents.
struct Variant<'a>(&'static str, Probe<'a>);

impl<'de> de::EnumAccess<'de> for Variant<'_> {
    type Error = Stop;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Stop> {
        Ok((seed.deserialize(IntoDeserializer::<Stop>::into_deserializer(self.0))?, self))
    }
}

impl<'de> de::VariantAccess<'de> for Variant<'_> {
    type Error = Stop;

    fn unit_variant(self) -> Result<(), Stop> {
        de::Deserialize::deserialize(self.1)
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Stop> {
        seed.deserialize(self.1)
    }

    fn tuple_variant<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Stop> {
        self.1.deserialize_tuple(length, visitor)
    }

    fn struct_variant<V: Visitor<'de>>(self, fields: Names, visitor: V) -> Result<V::Value, Stop> {
        self.1.deserialize_struct("", fields, visitor)
    }
}
