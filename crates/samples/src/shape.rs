//! Lists every field and variant that a type can read, by the names that are stored.
//!
//! The names of Rust's types are not stored and appear nowhere here. `serde-reflection` goes by those, and so
//! cannot tell two types of one name apart.

mod probe;

use std::collections::BTreeSet;

use rmpv::Value;
use serde::de::DeserializeOwned;

use self::probe::{Node, Probe, Stop};

/// A type, and the types inside it.
pub struct Shape {
    node: Node,
    /// The way here from the top, such as `.files[].target::Kept`.
    path: String,
    children: Vec<Shape>,
}

impl Shape {
    pub fn of<T: DeserializeOwned>() -> Self {
        Self::at::<T>(&[], &[], String::new())
    }

    fn at<T: DeserializeOwned>(route: &[usize], above: &[&str], path: String) -> Self {
        let node = match T::deserialize(Probe::along(route)) {
            Err(Stop::Found(Node::Enum(name, _) | Node::Struct(name, _))) if above.contains(&name) => {
                Node::Leaf("recursive".into())
            }
            Err(Stop::Found(node)) => node,
            Err(Stop::Failed(why)) => panic!("cannot find out what {path} is: {why}"),
            Ok(_) => panic!("{path} reads nothing"),
        };
        let (name, steps): (_, Vec<String>) = match node {
            Node::Leaf(_) => ("", Vec::new()),
            Node::Option => ("", vec!["?".into()]),
            Node::List => ("", vec!["[]".into()]),
            Node::Map => ("", vec!["{key}".into(), "{}".into()]),
            Node::Tuple(length) => ("", (0..length).map(|at| format!(".{at}")).collect()),
            Node::Struct(name, fields) => (name, fields.iter().map(|field| format!(".{field}")).collect()),
            Node::Enum(name, variants) => (name, variants.iter().map(|it| format!("::{it}")).collect()),
        };
        let above = [above, &[name]].concat();
        let child = |(at, step)| Self::at::<T>(&[route, &[at]].concat(), &above, format!("{path}{step}"));
        let children = Vec::from_iter(steps.into_iter().enumerate().map(child));
        // An array of numbers is one leaf.
        if let (Node::Tuple(length), Some(Self { node: first @ Node::Leaf(kind), .. })) =
            (&node, children.first())
            && children.iter().all(|child| child.node == *first)
        {
            return Self { node: Node::Leaf(format!("[{kind};{length}]")), path, children: Vec::new() };
        }
        Self { node, path, children }
    }

    /// The path and the kind of each plain value that the type can hold.
    pub fn leaves(&self) -> Vec<(&str, &str)> {
        match &self.node {
            Node::Leaf(kind) => vec![(&self.path, kind)],
            _ => self.children.iter().flat_map(Self::leaves).collect(),
        }
    }

    /// Adds the paths of the leaves that `value` has.
    pub fn note_held<'a>(&'a self, value: &Value, held: &mut BTreeSet<&'a str>) {
        let named = |names: &[&str], key: &Value| {
            names.iter().position(|name| key.as_str() == Some(name)).map(|at| &self.children[at])
        };
        let inner: Vec<(&Self, &Value)> = match (&self.node, value) {
            (Node::Leaf(_), _) => {
                held.insert(&self.path);
                return;
            }
            (Node::Option, Value::Nil) => return,
            (Node::Option, _) => vec![(&self.children[0], value)],
            (Node::List | Node::Tuple(_), Value::Array(items)) => {
                self.children.iter().cycle().zip(items).collect()
            }
            (Node::Map, Value::Map(pairs)) => {
                self.children.iter().cycle().zip(pairs.iter().flat_map(|(key, value)| [key, value])).collect()
            }
            (Node::Struct(_, names) | Node::Enum(_, names), Value::Map(pairs)) => {
                pairs.iter().filter_map(|(key, value)| Some((named(names, key)?, value))).collect()
            }
            (Node::Enum(_, names), _) => named(names, value).map(|unit| (unit, value)).into_iter().collect(),
            _ => panic!("{} is no {:?}", self.path, self.node),
        };
        inner.into_iter().for_each(|(shape, value)| shape.note_held(value, held));
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::Duration;

    use serde::{Deserialize, Serialize};

    use super::*;

    #[derive(Serialize, Deserialize)]
    enum Tree {
        Bare,
        Timed { left: Option<Duration> },
        Forked(BTreeMap<String, Vec<Tree>>, [u8; 3]),
    }

    #[test]
    fn every_variant_is_listed_and_only_those_in_a_value_count_as_held() {
        let shape = Shape::of::<Vec<Tree>>();
        let leaves = [
            ("[]::Bare", "unit"),
            ("[]::Timed.left?", "Duration"),
            ("[]::Forked.0{key}", "string"),
            ("[]::Forked.0{}[]", "recursive"),
            ("[]::Forked.1", "[u8;3]"),
        ];
        assert_eq!(shape.leaves(), leaves);

        let value = [Tree::Bare, Tree::Timed { left: None }, Tree::Forked(BTreeMap::new(), [0; 3])];
        let mut held = BTreeSet::new();
        shape.note_held(&crate::parse(&rmp_serde::to_vec_named(&value).unwrap()), &mut held);
        assert_eq!(held, BTreeSet::from(["[]::Bare", "[]::Forked.1"]));
    }
}
