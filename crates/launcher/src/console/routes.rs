//! Where each stream goes: to a file, to the screen or both, and under which label.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use proto::{Channel, Presentation, Spec, Stream};

#[derive(Clone, Debug, Default)]
pub(super) struct Route {
    pub file: Option<Arc<Path>>,
    pub is_shown: bool,
    pub label: Option<Arc<str>>,
    /// The format of the time before that.
    pub timestamp: Option<Arc<str>>,
}

pub(super) struct Routes {
    presentation: Presentation,
    known: HashMap<Stream, Route>,
    /// Workers that are restored from images stay in `torchrun`'s attempt of their snapshot.
    attempt: Option<u32>,
}

impl Routes {
    pub fn new(presentation: &Presentation) -> Self {
        Self { presentation: presentation.clone(), known: HashMap::new(), attempt: None }
    }

    /// Forgets the routes of an earlier attempt.
    pub fn clear(&mut self) {
        self.known.clear();
    }

    pub fn pin_attempt(&mut self, attempt: Option<u32>) {
        self.attempt = attempt;
        self.clear();
    }

    pub fn attempt(&self, spec: &Spec) -> u32 {
        self.attempt.unwrap_or(spec.attempt.restarts)
    }

    /// Whether any stream may have a file of its own.
    pub fn has_files(&self) -> bool {
        self.presentation.output.is_some() || self.presentation.logs.is_some()
    }

    pub fn of(&mut self, stream: Stream, spec: &Spec) -> Route {
        let attempt = self.attempt(spec);
        self.known
            .entry(stream)
            .or_insert_with(|| work_out(&self.presentation, stream, spec, attempt))
            .clone()
    }
}

pub(super) fn name(channel: Channel) -> &'static str {
    if channel == Channel::Stdout { "stdout" } else { "stderr" }
}

fn work_out(presentation: &Presentation, Stream(rank, channel): Stream, spec: &Spec, attempt: u32) -> Route {
    if let (Some(logs), Some(elastic)) = (&presentation.logs, &spec.job.elastic) {
        let local = spec.job.placement.local_rank(rank);
        let includes = |streams: &[u8]| {
            streams.get(local as usize).is_some_and(|streams| streams & 1 << channel as u8 != 0)
        };
        let (is_teed, is_redirected) = (includes(&logs.tee), includes(&logs.redirects));
        let directory = elastic.directory(attempt, local).filter(|_| is_teed || is_redirected);
        return Route {
            file: directory.map(|directory| directory.join(name(channel)).with_extension("log").into()),
            is_shown: (is_teed || !is_redirected)
                && logs.shown.as_ref().is_none_or(|shown| shown.contains(&local)),
            label: is_teed.then(|| format!("[{}{local}]:", logs.role).into()),
            timestamp: None,
        };
    }
    let (stream, names) = (Stream(rank, channel), presentation.file_names.as_ref());
    let pattern = names.map_or(Some("rank-%r.%s"), |names| names.patterns[channel as usize].as_deref());
    let file = presentation.output.as_ref().zip(pattern);
    Route {
        is_shown: file.is_none() || names.is_some_and(|names| names.is_shown),
        file: file.map(|(directory, pattern)| directory.join(fill(pattern, stream, spec)).into()),
        label: presentation.label.as_ref().map(|label| fill(label, stream, spec).into()),
        timestamp: presentation.timestamp.as_deref().map(Into::into),
    }
}

fn fill(pattern: &str, Stream(rank, channel): Stream, spec: &Spec) -> String {
    let (placement, mut filled, mut letters) =
        (&spec.job.placement, String::new(), pattern.chars().peekable());
    while let Some(letter) = letters.next() {
        filled += &match letters.next_if(|next| letter == '%' && "rRshpg%".contains(*next)) {
            Some('r') => rank.to_string(),
            Some('R') => format!("{:01$}", rank.0, placement.size().to_string().len()),
            Some('s') => name(channel).into(),
            Some('h') => spec.host_name(spec.daemon_of(rank)),
            // Hydra's numbers for a host and for a world.
            Some('p') => placement.host_of(rank).0.to_string(),
            Some('g') => "0".into(),
            _ => letter.into(),
        };
    }
    filled
}
