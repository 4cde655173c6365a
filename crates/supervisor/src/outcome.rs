//! What becomes of a trapped call once the journal has seen it.

use sys::seccomp::Answer;

pub enum Outcome {
    Answer(Answer),
    /// The call is for the init of a restarted job to answer. Without one, it goes ahead.
    Relay,
}
