//! What is wrong with the user's input, in the words that the user will read.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Input that cannot be planned. It displays as what is wrong and where, then a line of help.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{problem}\n  help: {help}")]
pub struct Error {
    problem: String,
    help: String,
}

impl Error {
    pub(crate) fn new(problem: impl Into<String>, help: impl Into<String>) -> Self {
        Self { problem: problem.into(), help: help.into() }
    }

    /// What is wrong, and where.
    pub fn problem(&self) -> &str {
        &self.problem
    }

    /// What to do about it.
    pub fn help(&self) -> &str {
        &self.help
    }

    pub(crate) fn at(self, place: impl Display) -> Self {
        Self { problem: format!("{place}: {}", self.problem), ..self }
    }
}

/// The user's own text, made safe for a terminal.
pub(crate) fn escaped(text: &str, limit: usize) -> String {
    let mut shown: String = text.chars().take(limit).flat_map(char::escape_debug).collect();
    if text.chars().nth(limit).is_some() {
        shown.push('…');
    }
    shown
}

/// A word of the user's, to stand in a sentence.
pub(crate) fn quoted(text: &str) -> String {
    format!("`{}`", escaped(text, 60))
}
