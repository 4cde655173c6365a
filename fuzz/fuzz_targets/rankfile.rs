//! Rankfiles, in any encoding.

#![no_main]

libfuzzer_sys::fuzz_target!(|contents: &[u8]| {
    let rankfile = plan::Rankfile::parse("ranks", contents, Some(plan::Level::Core));
    let placed = rankfile.and_then(|rankfile| rankfile.place(&[None], &[]));
    rankrun_fuzz::check_hosts(placed.and_then(|(placement, _)| plan::HostList::of(placement.hosts().iter())));
});
