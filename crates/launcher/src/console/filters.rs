//! `torchrun`'s `--duplicate-stdout-filters` and its like: picks the lines that have one of some words.

use std::collections::HashMap;

use proto::Stream;

/// A longer line is judged in pieces of this length.
const MAX_LINE: usize = 1 << 16;

pub(super) struct Filters {
    /// For stdout and stderr.
    words: [Vec<String>; 2],
    unfinished: HashMap<Stream, Vec<u8>>,
}

impl Filters {
    pub fn new(words: [Vec<String>; 2]) -> Self {
        Self { words, unfinished: HashMap::new() }
    }

    /// The lines that `piece` completes and that match, each after `label`. An empty piece ends its stream.
    /// `None` if the stream has no filter.
    pub fn pick(&mut self, stream: Stream, label: &str, piece: &[u8]) -> Option<Vec<u8>> {
        let words = Some(&self.words[stream.1 as usize]).filter(|words| !words.is_empty())?;
        let (line, mut picked) = (self.unfinished.entry(stream).or_default(), Vec::new());
        for part in piece.split_inclusive(|&byte| byte == b'\n').chain(piece.is_empty().then_some(piece)) {
            line.extend(part);
            if line.ends_with(b"\n") || line.len() >= MAX_LINE || piece.is_empty() && !line.is_empty() {
                let text = String::from_utf8_lossy(line);
                if words.iter().any(|word| text.contains(word)) {
                    picked
                        .extend([label.as_bytes(), line.strip_suffix(b"\n").unwrap_or(line), b"\n"].concat());
                }
                line.clear();
            }
        }
        Some(picked)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_is_found_across_pieces_and_in_a_last_line_that_has_no_end() {
        let mut filters = Filters::new([vec!["loss".into()], Vec::new()]);
        let stream = Stream(plan::Rank(0), proto::Channel::Stdout);
        let picked = ["a\nlo", "ss 1\nb\nloss", " 2", ""]
            .map(|it| filters.pick(stream, "[0]:", it.as_bytes()).unwrap());
        assert_eq!(picked.concat(), b"[0]:loss 1\n[0]:loss 2\n");
    }
}
