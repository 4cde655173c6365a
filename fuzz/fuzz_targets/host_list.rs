//! The argument of `--hosts`.

#![no_main]

libfuzzer_sys::fuzz_target!(|list: &str| rankrun_fuzz::check_hosts(plan::HostList::parse(list)));
