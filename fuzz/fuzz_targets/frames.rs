//! A stream of frames: it reads the same however it is cut, and what was read can be sent on.

#![no_main]

use wire::{Decoder, Frame};

/// The frames, and whether the stream was refused after them.
fn decode(stream: &[u8], piece: usize) -> (Vec<Frame>, bool) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in stream.chunks(piece) {
        decoder.buffer().extend_from_slice(piece);
        while let Some(frame) = decoder.next_frame().transpose() {
            let Ok(frame) = frame else { return (frames, true) };
            frames.push(frame);
        }
    }
    (frames, false)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&piece, stream)) = input.split_first() else { return };
    let whole = decode(stream, usize::MAX);
    assert_eq!(decode(stream, usize::from(piece) + 1), whole);
    let forwarded: Vec<u8> = whole.0.iter().flat_map(Frame::to_vec).collect();
    assert!(forwarded.len() <= stream.len());
    assert_eq!(decode(&forwarded, usize::MAX), (whole.0, false));
});
