//! The terms of flow control, on which launcher and daemons must agree.
//!
//! A daemon sends output only against credit, which comes back once the bytes are written. The launcher sends
//! stdin only within a window beyond what every reader has taken. So no slow reader makes a queue grow.

use std::time::Duration;

use crate::spec::Spec;

/// The most that is read from a stream at once, and so the most by which a daemon overdraws its credit.
pub const PIECE_BYTES: usize = 256 << 10;
/// How long other ranks' output waits for a line that has begun and does not go on.
pub const LINE_TIMEOUT: Duration = Duration::from_secs(1);
/// How much stdin may be on its way.
pub const INPUT_WINDOW: u64 = 1 << 20;

/// The credit that each daemon starts with.
pub fn output_window(spec: &Spec) -> u32 {
    ((8 << 20) / spec.daemons()).clamp(32 << 10, 1 << 20)
}

/// The credit that a piece takes. A small one takes more memory than its length.
pub fn cost(piece: &[u8]) -> u32 {
    piece.len().max(256) as u32
}
