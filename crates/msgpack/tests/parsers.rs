//! The reader against `rmp-serde`'s writer, and against damaged bytes.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_msgpack::decode;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unit;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Wrapped(Box<Value>);

/// Every shape that serde knows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Bare,
    Empty((), Unit),
    Small(bool, u8, i8, char),
    Whole(u64, i64),
    Wide(u128, i128),
    Real(f32, f64),
    Text(String),
    Bytes(ByteBuf),
    Standard { name: OsString, address: SocketAddr, time: Duration },
    Maybe(Option<Wrapped>),
    List(Vec<Value>),
    Table(BTreeMap<u16, Value>),
}

fn values() -> impl Strategy<Value = Value> {
    let length = || prop_oneof![9 => 0..40usize, 2 => 250..260usize, 1 => 65_530..65_540usize];
    let standard = (vec(any::<u8>(), 0..20), any::<std::net::IpAddr>(), any::<u16>(), any::<Duration>());
    let leaves = prop_oneof![
        Just(Value::Bare),
        Just(Value::Empty((), Unit)),
        any::<(bool, u8, i8, char)>().prop_map(|(a, b, c, d)| Value::Small(a, b, c, d)),
        (any::<(u64, i64)>(), 0..64).prop_map(|((a, b), shift)| Value::Whole(a >> shift, b >> shift)),
        any::<(u128, i128)>().prop_map(|(a, b)| Value::Wide(a, b)),
        any::<(f32, f64)>().prop_map(|(a, b)| Value::Real(a, b)),
        (any::<char>(), length()).prop_map(|(letter, count)| Value::Text(letter.to_string().repeat(count))),
        (any::<u8>(), length()).prop_map(|(byte, count)| Value::Bytes(vec![byte; count].into())),
        standard.prop_map(|(name, ip, port, time)| {
            Value::Standard { name: OsString::from_vec(name), address: (ip, port).into(), time }
        }),
    ];
    leaves.prop_recursive(3, 64, 20, |inner| {
        prop_oneof![
            proptest::option::of(inner.clone().prop_map(|value| Wrapped(value.into())))
                .prop_map(Value::Maybe),
            vec(inner.clone(), 0..20).prop_map(Value::List),
            btree_map(any::<u16>(), inner, 0..20).prop_map(Value::Table),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 256, rng_seed: RngSeed::Fixed(22), failure_persistence: None, ..Default::default() })]

    #[test]
    fn what_was_written_with_names_or_without_is_read_back_and_can_be_skipped(value in values()) {
        for bytes in [rmp_serde::to_vec_named(&(&value, 7)).unwrap(), rmp_serde::to_vec(&(&value, 7)).unwrap()] {
            prop_assert_eq!(&decode::<(Value, u8)>(&bytes).unwrap().0, &value);
            prop_assert_eq!(decode::<(IgnoredAny, u8)>(&bytes).unwrap().1, 7);
        }
    }

    #[test]
    fn a_value_that_is_cut_short_is_refused(value in values(), cut: prop::sample::Index) {
        let bytes = rmp_serde::to_vec_named(&value).unwrap();
        prop_assert!(decode::<Value>(&bytes[..cut.index(bytes.len())]).is_err());
    }

    #[test]
    fn changed_bytes_are_refused_or_mean_what_they_mean_to_rmp_serde(value in values(), at: prop::sample::Index, byte: u8) {
        let mut bytes = rmp_serde::to_vec_named(&value).unwrap();
        *at.get_mut(&mut bytes) = byte;
        if let (Ok(ours), Ok(theirs)) = (decode::<Value>(&bytes), rmp_serde::from_slice::<Value>(&bytes)) {
            prop_assert_eq!(format!("{ours:?}"), format!("{theirs:?}"));
        }
    }
}

#[test]
fn arrays_and_maps_of_the_longest_form_are_read() {
    let long = (vec![3u8; 70_000], BTreeMap::from_iter((0..70_000).map(|key| (key, true))));
    assert!(decode::<(Vec<u8>, BTreeMap<u32, bool>)>(&rmp_serde::to_vec(&long).unwrap()).unwrap() == long);
}

#[test]
fn a_field_may_change_between_bytes_and_an_array_of_them() {
    let bytes = rmp_serde::to_vec(&(ByteBuf::from([0xc0, 1]), [0xc0u8, 2], None::<u8>)).unwrap();
    let read: (Vec<u8>, ByteBuf, Option<u8>) = decode(&bytes).unwrap();
    assert_eq!(read, (vec![0xc0, 1], ByteBuf::from([0xc0, 2]), None));
}

#[test]
fn what_does_not_fit_the_type_or_the_limits_is_refused_with_the_reason() {
    let why = |bytes: &[u8]| decode::<(u8, IgnoredAny)>(bytes).unwrap_err().to_string();
    assert_eq!(why(&[0x93, 1, 2, 3]), "it has 1 more than expected");
    assert_eq!(why(&[0x92, 0xcd, 1, 0, 2]), "invalid value: integer `256`, expected u8");
    assert_eq!(why(&[0x92, 1, 0xdd, 255, 255, 255, 255]), "it ends early");
    assert_eq!(why(&[0x92, 1, 0xc1]), "unknown marker 0xc1");
    assert_eq!(why(&[&[0x92, 1][..], &[0x91; 100_000]].concat()), "it is nested too deeply");
}
