//! The samples' blobs are read as they were written.

use std::sync::atomic::{AtomicBool, Ordering};

use rankrun_samples::Sample;

#[test]
fn every_blob_of_every_sample_verifies() {
    for sample in Sample::all() {
        for (part, _) in sample.parts() {
            part.verify().unwrap();
            assert_eq!(part.blob_bytes(|_| true) == 0, sample.name.ends_with("-records"), "{}", sample.name);
        }
    }
}

#[test]
fn compressed_memory_files_and_segments_give_back_what_the_programs_put_there() {
    let sample = Sample::open("sample-v1-resources");
    let (part, index) = sample.parts().next().unwrap();
    let index = rmpv::decode::read_value(&mut &index[..]).unwrap();
    let names = index["blobs"].as_map().unwrap().iter().map(|(name, _)| name.as_str().unwrap());
    // From `private_memory.c`, `files.c` and `sparse.c`.
    for (kind, at, wanted) in [
        ("process/", None, &b"heap\0"[..]),
        ("file/", Some(0), b"still here"),
        ("segment/", Some(290 << 20), &[1]),
    ] {
        let found = AtomicBool::new(false);
        let sink = |offset, bytes: &[u8]| {
            let mut places = bytes.windows(wanted.len()).zip(offset..);
            let has_it = places.any(|(here, place)| here == wanted && at.is_none_or(|at| at == place));
            found.fetch_or(has_it, Ordering::Relaxed);
            Ok(())
        };
        for name in names.clone().filter(|name| name.starts_with(kind)) {
            part.read_blob(name, sink, &mut |_| {}).unwrap();
        }
        assert!(found.into_inner(), "{kind}");
    }
}
