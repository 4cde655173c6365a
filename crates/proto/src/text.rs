//! Values as they stand in messages.

use std::ffi::OsStr;
use std::fmt::Display;
use std::io;
use std::time::Duration;

use plan::RankSet;

/// A system error as a clause: `no such file or directory`.
pub fn reason(error: &io::Error) -> String {
    let mut text = error.to_string();
    if error.raw_os_error().is_some() {
        text.truncate(text.find(" (os error").unwrap_or(text.len()));
        text.get_mut(..1).map(str::make_ascii_lowercase);
    }
    text
}

/// `text` with every control character but newline and tab spelt out, so that a terminal obeys none.
pub fn printable(text: &str) -> String {
    let obeyed = |c: char| {
        c.is_control() && !matches!(c, '\n' | '\t')
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    text.chars().map(|c| if obeyed(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The last few lines of another program's output, each on a new line behind a bar.
pub fn quoted(output: &[u8]) -> String {
    const LINES: usize = 8;
    const COLUMNS: usize = 300;
    let text = String::from_utf8_lossy(output);
    let lines: Vec<_> = text.split(['\n', '\r']).filter(|line| !line.trim().is_empty()).collect();
    // The daemon has kept only so much, and a traceback is worth all of it.
    let traceback = lines.iter().rposition(|line| line.contains("Traceback (most recent call last)"));
    let shown = &lines[traceback.unwrap_or(usize::MAX).min(lines.len().saturating_sub(LINES))..];
    shown.iter().map(|line| format!("\n| {line:.COLUMNS$}")).collect()
}

/// `rank 3` or `ranks 0-3,7`, cut short if there are many runs.
pub fn ranks(set: &RankSet) -> String {
    const RUNS: usize = 16;
    let shown = RankSet::of_runs(set.runs().take(RUNS));
    match (set.len(), set.len() - shown.len()) {
        (1, _) => format!("rank {set}"),
        (_, 0) => format!("ranks {set}"),
        (_, more) => format!("ranks {shown} and {more} more"),
    }
}

/// `word`, as it has to be typed into a shell.
pub fn typed(word: impl AsRef<OsStr>) -> String {
    shlex::try_quote(&word.as_ref().to_string_lossy()).unwrap_or_default().into_owned()
}

/// A duration as an option would take it.
pub fn period(duration: Duration) -> String {
    match duration.as_millis() {
        millis @ ..1000 => format!("{millis}ms"),
        millis if millis % 3_600_000 == 0 => format!("{}h", millis / 3_600_000),
        millis if millis % 60_000 == 0 && millis > 60_000 => format!("{}m", millis / 60_000),
        millis => format!("{}s", (millis / 100) as f64 / 10.0),
    }
}

/// The first few of `items`, each on a new line. There are `more` beyond them.
pub fn list(items: impl ExactSizeIterator<Item = impl Display>, more: usize) -> String {
    const LINES: usize = 16;
    let more = Some(more + items.len().saturating_sub(LINES)).filter(|&more| more > 0);
    let lines =
        items.take(LINES).map(|item| item.to_string()).chain(more.map(|more| format!("and {more} more")));
    lines.map(|line| format!("\n  {}", line.replace('\n', "\\n"))).collect()
}

/// `snapshot 3`, or `the start` for snapshot 0.
pub fn point(snapshot: u64) -> String {
    if snapshot == 0 { "the start".into() } else { format!("snapshot {snapshot}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_terminal_obeys_nothing_in_a_message() {
        assert_eq!(printable("a\x1b[2Jb\r\u{9b}\n\té"), "a\\u{1b}[2Jb\\r\\u{9b}\n\té");
    }

    #[test]
    fn periods_read_like_options() {
        let shown =
            [500, 1500, 60_000, 600_000, 7_200_000].map(|millis| period(Duration::from_millis(millis)));
        assert_eq!(shown, ["500ms", "1.5s", "60s", "10m", "2h"]);
    }
}
