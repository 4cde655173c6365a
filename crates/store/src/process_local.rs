//! Keeps a forked child from what only its parent may use.

/// A value that a forked child has a copy of, but must leave alone: on a shared connection, for one, each would read
/// the other's replies.
pub(crate) struct ProcessLocal<T> {
    value: T,
    process: u32,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { value, process: std::process::id() }
    }

    /// `None` in any process but the one that made it.
    pub fn get(&mut self) -> Option<&mut T> {
        (self.process == std::process::id()).then_some(&mut self.value)
    }

    /// The same, by value.
    pub fn take(mut self) -> Option<T> {
        self.get().is_some().then_some(self.value)
    }
}
