//! What a command printed and how it ended, with assertions that show all of it when they fail.

use std::borrow::Cow;
use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

#[derive(Default)]
pub struct Outcome {
    pub(crate) title: String,
    pub(crate) status: Option<ExitStatus>,
    pub out: Vec<u8>,
    pub err: Vec<u8>,
}

impl Outcome {
    pub fn stdout(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.out)
    }

    pub fn stderr(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.err)
    }

    /// As a shell would give it.
    pub fn status(&self) -> Option<i32> {
        self.status.and_then(|status| status.code().or(Some(128 + status.signal().unwrap_or(0))))
    }

    /// The lines of stdout, sorted, since ranks print in any order.
    pub fn lines(&self) -> Vec<String> {
        let mut lines: Vec<_> = self.stdout().lines().map(String::from).collect();
        lines.sort();
        lines
    }

    /// How many lines of stdout hold `text`.
    pub fn count(&self, text: &str) -> usize {
        self.stdout().lines().filter(|line| line.contains(text)).count()
    }

    /// rankrun's own messages, each with its indented lines.
    pub fn messages(&self) -> Vec<String> {
        let (stderr, mut messages) = (self.stderr(), Vec::new());
        let mut lines = stderr.split_inclusive('\n').peekable();
        while let Some(first) = lines.find(|line| line.starts_with("rankrun:")) {
            let rest = std::iter::from_fn(|| lines.next_if(|line| line.starts_with("  ")));
            messages.push([first].into_iter().chain(rest).collect());
        }
        messages
    }

    /// The stdout of a command that went well.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.assert_ok().out).unwrap_or_else(|error| panic!("{error} in {self}"))
    }

    #[track_caller]
    pub fn assert_status(&self, status: i32) -> &Self {
        assert!(self.status() == Some(status), "wanted status {status} of {self}");
        self
    }

    /// Status 0, and not a word from rankrun.
    #[track_caller]
    pub fn assert_ok(&self) -> &Self {
        assert!(self.assert_status(0).messages().is_empty(), "wanted no message from {self}");
        self
    }

    /// `status`, and one message, which holds all of `parts`.
    #[track_caller]
    pub fn assert_fails(&self, status: i32, parts: &[&str]) -> &Self {
        let messages = self.assert_status(status).messages();
        assert!(messages.len() == 1, "wanted one message from {self}");
        assert!(parts.iter().all(|part| messages[0].contains(part)), "wanted {parts:?} from {self}");
        self
    }

    /// The last of rankrun's messages holds `text`.
    #[track_caller]
    pub fn assert_says(&self, text: &str) -> &Self {
        assert!(
            self.messages().last().is_some_and(|last| last.contains(text)),
            "wanted {text:?} from {self}"
        );
        self
    }

    #[track_caller]
    pub fn assert_stdout(&self, text: &str) -> &Self {
        assert!(self.stdout() == text, "wanted stdout {text:?} from {self}");
        self
    }

    #[track_caller]
    pub fn assert_prints(&self, text: &str) -> &Self {
        assert!(self.stdout().contains(text), "wanted {text:?} in the stdout of {self}");
        self
    }

    /// Stdout has these lines, in any order, and no others.
    #[track_caller]
    pub fn assert_lines(&self, lines: impl IntoIterator<Item: ToString>) -> &Self {
        let mut lines: Vec<_> = lines.into_iter().map(|line| line.to_string()).collect();
        lines.sort();
        assert!(self.lines() == lines, "wanted the lines {lines:#?} from {self}");
        self
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_BYTES: usize = 4000;
        write!(f, "`{:.400}`, with status {:?}", self.title, self.status())?;
        for (name, bytes) in [("stdout", &self.out), ("stderr", &self.err)] {
            let tail = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(SHOWN_BYTES)..]);
            write!(f, "\n--- {name} ({} bytes)\n{tail}", bytes.len())?;
        }
        Ok(())
    }
}
