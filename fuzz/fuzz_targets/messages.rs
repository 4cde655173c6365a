//! The bodies of frames, and contact URIs: whatever is accepted reads back as it is written.

#![no_main]

use proto::{Bootstrap, Order, Report, StartRequest};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wire::{Contact, decode, encode};

fn check<T: Serialize + DeserializeOwned>(body: &[u8]) {
    if let Ok(message) = decode::<T>(body) {
        let written = encode(&message);
        assert_eq!(encode(&decode::<T>(&written).unwrap()), written);
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check::<Order>(input);
    check::<Report>(input);
    check::<Bootstrap>(input);
    check::<StartRequest>(input);
    for prefix in ["", "rankrun://"] {
        if let Ok(contact) = format!("{prefix}{}", String::from_utf8_lossy(input)).parse::<Contact>() {
            assert_eq!(contact.to_string().parse::<Contact>().unwrap(), contact);
        }
    }
});
