//! Hostfiles, in any dialect and encoding.

#![no_main]

libfuzzer_sys::fuzz_target!(|contents: &[u8]| {
    rankrun_fuzz::check_hosts(plan::HostList::from_hostfile("hosts", contents));
});
