//! `-H` lists, and folding names back into them.

use std::collections::BTreeSet;

use proptest::prelude::*;
use rankrun_plan::{HostList, compress_hosts};

use crate::{assert_safe, seeded, shown};

fn parsed(list: &str) -> String {
    shown(&HostList::parse(list).unwrap())
}

#[test]
fn ranges_expand_with_their_padding() {
    assert_eq!(parsed("node[08-10,20]:4"), "node08:4 node09:4 node10:4 node20:4");
    assert_eq!(parsed("n[9-10]-ib"), "n9-ib:1 n10-ib:1");
    assert_eq!(parsed("r[1-2]n[1-2]"), "r1n1:1 r1n2:1 r2n1:1 r2n2:1");
}

#[test]
fn users_and_addresses_are_told_from_slots() {
    assert_eq!(parsed("ada@bigmem,10.0.0.1:3"), "ada@bigmem:1 10.0.0.1:3");
    assert_eq!(parsed("[2001:db8::7]:2,ada@[::1],2001:db8::8"), "2001:db8::7:2 ada@::1:1 2001:db8::8:1");
}

#[test]
fn mentions_add_up_in_the_order_of_the_first() {
    assert_eq!(parsed("b, a:2,B:3,ada@a,"), "b:4 ada@a:3");
}

#[test]
fn extending_adds_slots_or_changes_nothing() {
    let mut list = HostList::parse("ada@a").unwrap();
    list.extend(HostList::parse("b,a").unwrap()).unwrap();
    assert!(list.extend(HostList::parse("c,bob@a").unwrap()).is_err());
    assert_eq!(shown(&list), "ada@a:2 b:1");
}

#[test]
fn bad_lists_are_refused_with_their_cause() {
    for (list, cause) in [
        (" ,", "is empty"),
        ("-oProxyCommand=x", "not a host name"),
        ("a;b", "not a host name"),
        ("$(a)", "not a host name"),
        ("a\u{1b}b", r"`a\u{1b}b` is not a host name"),
        ("a,4", "follows its host"),
        ("-l@a", "not a user name"),
        ("ada@a,bob@a", "two users"),
        ("a:0", "number of slots"),
        ("a:-1", "number of slots"),
        ("a:99999999999", "number of slots"),
        ("a:16777216,a", "add up"),
        ("n[4-1]", "backwards"),
        ("n[1-4", "without a `]`"),
        ("n[a-c]", "other than numbers"),
        ("n[0-1048576]", "limit of 1048576 hosts"),
        ("n[0-999999999999][0-999999999999]", "limit of 1048576 hosts"),
        (&"a".repeat(5000), "at most 253"),
    ] {
        let error = HostList::parse(list).unwrap_err();
        assert!(error.to_string().contains(cause), "{list}: {error}");
        assert_safe(Err(error));
    }
}

#[test]
fn names_fold_into_ranges() {
    assert_eq!(compress_hosts(["node4", "gpu1", "node3", "node4"]), "node[3-4],gpu1");
    assert_eq!(compress_hosts(["n9-ib", "n10-ib", "n12-ib", "::1", "::2"]), "n[9-10,12]-ib,::1,::2");
    assert_eq!(compress_hosts(["n", "n09", "n10", "n8"]), "n,n[8,09-10]");
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn folded_names_parse_back_to_the_same_hosts(
        names in prop::collection::btree_set("[ab](1x)?[019]{0,3}(-ib)?", 1..40),
    ) {
        let list = HostList::parse(&compress_hosts(names.iter().map(String::as_str))).unwrap();
        prop_assert!(list.hosts().iter().all(|host| host.slots == 1));
        prop_assert_eq!(list.hosts().iter().map(|host| host.name.clone()).collect::<BTreeSet<_>>(), names);
    }

    #[test]
    fn any_list_gives_harmless_names_or_a_clear_error(list in r"([-a1:@,.\[\] ]|\[1-3\]|(?s:.)){0,12}") {
        assert_safe(HostList::parse(&list));
    }
}
