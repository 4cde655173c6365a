//! Hostfiles in every dialect, as people save and type them.

use proptest::prelude::*;
use rankrun_plan::{HostList, MAX_HOSTFILE_BYTES};

use crate::{assert_safe, seeded, shown};

fn read(contents: impl AsRef<[u8]>) -> String {
    HostList::from_hostfile("hosts", contents.as_ref()).map_or_else(|e| e.to_string(), |list| shown(&list))
}

#[test]
fn every_dialect_gives_the_same_hosts() {
    for file in [
        "a slots=2\nb slots=1 max_slots=8\n",
        "a max-slots=2\nb\n",
        "a cpu=2\nb count=1\n",
        "a:2 ifhn=a-ib binding=user:0,2\nb:1\n",
        "a\nb\na\n",
        "a a b\n",
        "a 2 b 1\n",
        "a 2\nb 1\n",
        "a 2 all.q@a.example.org UNDEFINED\nb 1 all.q@b <NULL>\n",
        "a 2 long@a 0,0:0,1\nb 1 short.q\n",
        "a 2 all.q@a 0-3,7\nb 1 all.q@b 2-3\n",
    ] {
        assert_eq!(read(file), "a:2 b:1", "{file:?}");
    }
}

#[test]
fn users_ranges_and_addresses_work_as_in_lists() {
    assert_eq!(read("a username=ada\nb:2 user=bob\neve@c\n"), "ada@a:1 bob@b:2 eve@c:1");
    assert_eq!(read("n[1, 3] slots=2\n2001:db8::7 slots=3\n[::1]:2\n"), "n1:2 n3:2 2001:db8::7:3 ::1:2");
    assert_eq!(read("a 2 ada@b 4\n"), "a:2 ada@b:4");
}

#[test]
fn ways_of_typing_make_no_difference() {
    for file in [
        "\n  # the cluster\n\ta\tslots=2  # fast\n\n// old\nb",
        "a slots = 2\r\nb SLOTS =1\r\n",
        "a : 2\rb: 1\r",
        "\u{feff}a\u{a0}slots=2\n\u{feff}b\u{200b}\n\u{1a}",
        "a slots=2,\nb;\n",
        "\"a\",\"2\"\n“b”,1\n,\n",
        "'a' slots=\"2\"\n\"b slots=1\"\n",
        "a:2,b\n",
    ] {
        assert_eq!(read(file), "a:2 b:1", "{file:?}");
    }
}

#[test]
fn encodings_make_no_difference() {
    for text in ["\u{feff}a slots=2 # é\r\nb\r\n", "\u{feff}a slots=2\nb"] {
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            assert_eq!(read(text.encode_utf16().flat_map(unit).collect::<Vec<_>>()), "a:2 b:1");
        }
    }
    assert_eq!(read(b"a slots=2 # n\xe9ud\nb\n"), "a:2 b:1");
}

#[test]
fn what_does_not_decode_is_refused_with_its_line() {
    let unmarked = |unit| Vec::from_iter("a\nb\n".encode_utf16().flat_map::<[u8; 2], _>(unit));
    for (file, line) in [
        (b"a\nb\xa0slots=2\n".into(), 2),
        (unmarked(u16::to_le_bytes as fn(_) -> _), 1),
        (unmarked(u16::to_be_bytes), 1),
    ] {
        let error = rankrun_plan::HostList::from_hostfile("hosts", &file).unwrap_err().to_string();
        assert!(error.starts_with(&format!("hosts:{line}: this line is not text in UTF-8")), "{error}");
    }
}

#[test]
fn doubtful_lines_are_refused_with_file_line_and_cause() {
    for (line, cause) in [
        ("Our new cluster", "cannot read `Our new cluster` as a host"),
        ("b slots 4", "`slots` is neither a host nor a setting"),
        ("b slot=4", "unknown setting `slot`"),
        ("b port=2222", "~/.ssh/config"),
        ("b slots=", "not a valid number"),
        ("b slots=four", "`four` is not a valid number"),
        ("b 4.0", "`4.0` is not a valid number"),
        ("b -1", "`-1` is not a valid number"),
        ("b slots=1,024", "two counts"),
        ("b:2 slots=4", "two counts"),
        ("b slots=4 max_slots=2", "max_slots=2"),
        ("slots=4", "no host before it"),
        ("4", "not a host name"),
        ("b–1", "not a host name"),
        ("b user=-oX", "not a user name"),
    ] {
        let error = read(format!("a\r\n\r\n{line}\r\n"));
        assert!(error.starts_with("hosts:3: ") && error.contains(cause), "{line}: {error}");
    }
}

#[test]
fn empty_and_oversized_files_are_refused() {
    assert!(read("# none\n").starts_with("hostfile hosts names no host"));
    assert!(read(vec![0; MAX_HOSTFILE_BYTES + 1]).contains("limit of 16 MiB"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_bytes_give_harmless_names_or_a_clear_error(bytes in prop::collection::vec(any::<u8>(), 0..64)) {
        assert_safe(HostList::from_hostfile("hosts\n", &bytes));
    }

    #[test]
    fn any_jumble_of_the_dialects_does_too(text in r#"(a|slots|user|all\.q|\[1-2\]|[-2=:@#,"\[\]/ \n]){0,14}"#) {
        assert_safe(HostList::from_hostfile("hosts", text.as_bytes()));
    }

    #[test]
    fn counts_survive_any_mix_of_spellings(
        lines in prop::collection::vec((1..500u32, " ?: ?| +|\t| slots ?= ?| CPU=", " ?(#x)?(\n|\r\n|\r)"), 1..8),
    ) {
        let (mut file, mut expected) = (String::new(), Vec::new());
        for (index, (slots, between, end)) in lines.iter().enumerate() {
            file += &format!("n{index}{between}{slots}{end}");
            expected.push(format!("n{index}:{slots}"));
        }
        prop_assert_eq!(read(file), expected.join(" "));
    }
}
