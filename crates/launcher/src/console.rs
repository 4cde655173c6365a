//! All that the launcher shows: the ranks' output, and its own words.

mod comparison;
mod destination;
mod filters;
mod log;
mod mark;
mod merge;
mod outlet;
mod removal;
mod rollback;
mod routes;
mod saved;
mod sink;

use std::collections::{HashMap, VecDeque};
use std::fmt::Display;
use std::time::Instant;

use bytes::Bytes;
use link::wait;
use plan::Rank;
use proto::text::printable;
use proto::{Channel, Error, Plan, Spec, Stream, flow};
use snapshot::Workspace;
use tokio::sync::mpsc;
use wire::DaemonId;

use self::destination::{Destination, descriptor};
use self::filters::Filters;
use self::merge::Merge;
use self::outlet::Outlet;
use self::routes::{Route, Routes};
use self::saved::History;
use self::sink::{Sink, Written};

pub(crate) use self::log::{fetch_streams, forget_streams};
pub(crate) use self::rollback::Rollback;
pub(crate) use self::saved::{Streams, changed_streams, refill_logs};

/// While this many pieces wait for stderr, the launcher's own words are dropped.
const MAX_BACKLOG: usize = 1 << 16;

/// A piece of output on its way to be written.
#[derive(Clone, Debug)]
struct Piece {
    route: Route,
    stream: Stream,
    bytes: Bytes,
    /// The bytes as the rank wrote them; none, for the launcher's own words.
    unlabelled: Bytes,
    /// The credit that it took, and from whom.
    debt: Option<(DaemonId, u32)>,
    author: Author,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Author {
    Rank,
    /// The newline that ends a rank's line before a message. It goes back with that line.
    LineBreak,
    Launcher,
}

impl Piece {
    /// A piece that takes no credit and gets no label.
    fn plain(stream: Stream, bytes: Bytes, author: Author) -> Self {
        Self { route: Route::default(), stream, bytes, unlabelled: Bytes::new(), debt: None, author }
    }

    /// What a snapshot holds of it, while it is not written.
    fn saved(&self, is_exact: bool) -> (Stream, Bytes) {
        let is_whole = is_exact && self.author != Author::Launcher;
        (self.stream, if is_whole { self.bytes.clone() } else { self.unlabelled.clone() })
    }
}

/// A channel for each screen: stdout and stderr, unless the two are one file.
fn screen_channels() -> &'static [Channel] {
    let identity =
        |channel| rustix::fs::fstat(descriptor(channel)).ok().map(|stat| (stat.st_dev, stat.st_ino));
    let is_shared = identity(Channel::Stdout) == identity(Channel::Stderr);
    if is_shared { &[Channel::Stdout] } else { &[Channel::Stdout, Channel::Stderr] }
}

pub(crate) enum Event {
    Written,
    /// So much of this daemon's output has been written.
    Credit(DaemonId, u32),
    /// Other ranks' output waits for this stream's line to end.
    Awaited(Stream),
    /// Output cannot be written, and is dropped from now on.
    Broken(Error),
}

pub(crate) struct Console {
    /// Stdout's, then stderr's, unless the two are one file.
    screens: Vec<(Merge, Sink)>,
    files: Sink,
    routes: Routes,
    filters: Filters,
    /// For a job that is saved as memory images.
    history: Option<History>,
    written: mpsc::UnboundedReceiver<Written>,
    /// Credit is given back in amounts of at least this.
    instalment: u32,
    owed: HashMap<DaemonId, u32>,
    events: VecDeque<Event>,
}

impl Console {
    pub fn new(
        Plan { spec, presentation, policy, .. }: &Plan,
        checkpoints: Option<&Workspace>,
    ) -> Result<Self, Error> {
        // There is one message for each write, so this queue is no longer than the sinks'.
        let (sender, written) = mpsc::unbounded_channel();
        let history = checkpoints
            .filter(|_| spec.takes_images())
            .map(|checkpoints| History::new(checkpoints, spec.attempt.is_restored || policy.resume));
        let screen = |(index, &channel): (usize, &Channel)| {
            let destination = match history.as_ref().map(|history| history.logs[index].clone()) {
                Some(Some(log)) => Destination::Log(log, None),
                Some(None) => {
                    Outlet::of(descriptor(channel)).map_or(Destination::Screen, Destination::Reader)
                }
                None => Destination::Screen,
            };
            (
                Merge::new(spec.job.placement.size() > 1),
                Sink::new(index, destination, history.is_some(), sender.clone()),
            )
        };
        let screens: Vec<_> = screen_channels().iter().enumerate().map(screen).collect();
        let appends = history.as_ref().map_or(spec.attempt.is_restored, |history| history.is_resumed);
        if let Some(directory) = &presentation.output {
            std::fs::create_dir_all(directory)
                .map_err(Error::cannot(format!("create {}", directory.display())))?;
        }
        Ok(Self {
            files: Sink::new(screens.len(), Destination::files(appends), history.is_some(), sender),
            history,
            routes: Routes::new(presentation),
            filters: Filters::new(presentation.filters.clone()),
            screens,
            written,
            instalment: 0,
            owed: HashMap::new(),
            events: VecDeque::new(),
        })
    }

    /// Opens the accounts of a new tree of daemons.
    pub fn begin(&mut self, spec: &Spec) {
        self.instalment = flow::output_window(spec) / 4;
        self.owed.clear();
        self.routes.clear();
    }

    pub fn push(&mut self, spec: &Spec, daemon: DaemonId, stream: Stream, bytes: Bytes) {
        self.route(spec, stream, Some((daemon, flow::cost(&bytes))), bytes);
    }

    /// Shows what an earlier launcher of the job left [`Self::unwritten`].
    pub fn replay(&mut self, spec: &Spec, output: &[(Stream, Bytes)]) {
        output.iter().cloned().for_each(|(stream, bytes)| self.route(spec, stream, None, bytes));
    }

    fn route(&mut self, spec: &Spec, stream: Stream, debt: Option<(DaemonId, u32)>, bytes: Bytes) {
        if stream.0.0 >= spec.job.placement.size() {
            return;
        }
        let route = self.routes.of(stream, spec);
        let mut piece = Piece { stream, debt, unlabelled: bytes.clone(), bytes, route, author: Author::Rank };
        match (piece.route.is_shown, piece.route.file.is_some()) {
            (false, true) => return self.files.push(piece),
            (false, false) => (piece.bytes, piece.unlabelled) = Default::default(),
            (true, false) => {}
            // Each owes half, so that neither queue can grow while the other keeps up.
            (true, true) => {
                piece.debt = debt.map(|(daemon, cost)| (daemon, cost / 2));
                let debt = debt.map(|(daemon, cost)| (daemon, cost - cost / 2));
                self.files.push(Piece { debt, unlabelled: Bytes::new(), ..piece.clone() });
                self.copy_matches(&piece);
            }
        }
        self.screen(stream.1).0.push(piece);
    }

    /// The copies go beside the directories of the workers' own files, whose credit bounds them too.
    fn copy_matches(&mut self, Piece { route, stream, bytes, .. }: &Piece) {
        let picked = self.filters.pick(*stream, route.label.as_deref().unwrap_or_default(), bytes);
        let directory = route.file.as_ref().and_then(|file| file.ancestors().nth(2));
        if let Some((picked, directory)) =
            picked.filter(|it| !it.is_empty() || bytes.is_empty()).zip(directory)
        {
            let file = Some(directory.join(format!("filtered_{}.log", routes::name(stream.1))).into());
            let route = Route { file, ..Route::default() };
            self.files.push(Piece { route, ..Piece::plain(*stream, picked.into(), Author::Launcher) });
        }
    }

    fn screen(&mut self, channel: Channel) -> &mut (Merge, Sink) {
        let index = (channel as usize).min(self.screens.len() - 1);
        &mut self.screens[index]
    }

    /// Shows a message of the launcher's own, on a line of its own.
    pub fn say(&mut self, message: impl Display) {
        self.pass_on();
        if self.screen(Channel::Stderr).1.backlog() < MAX_BACKLOG {
            self.break_line(self.screens.len() - 1);
            let text = format!("rankrun: {}\n", printable(&message.to_string()));
            let piece = Piece::plain(Stream(Rank(0), Channel::Stderr), text.into(), Author::Launcher);
            self.screen(Channel::Stderr).1.push(piece);
        }
    }

    /// Ends a rank's unfinished line on this screen.
    fn break_line(&mut self, screen: usize) {
        let (merge, sink) = &mut self.screens[screen];
        if let Some(stream) = merge.break_line() {
            sink.push(Piece::plain(stream, Bytes::from_static(b"\n"), Author::LineBreak));
        }
    }

    pub async fn next(&mut self) -> Event {
        loop {
            self.pass_on();
            if let Some(event) = self.events.pop_front() {
                return event;
            }
            tokio::select! {
                Some(written) = self.written.recv() => self.settle(written),
                () = wait::until(self.screens.iter().filter_map(|(merge, _)| merge.deadline()).min()) => {
                    self.screens.iter_mut().for_each(|(merge, _)| merge.expire(Instant::now()));
                }
            }
        }
    }

    fn pass_on(&mut self) {
        for (merge, sink) in &mut self.screens {
            while let Some(piece) = merge.poll() {
                sink.push(piece);
            }
            // While the reader is what everyone waits for, no rank is to blame.
            if sink.backlog() == 0 {
                self.events.extend(merge.urge(Instant::now).map(Event::Awaited));
            }
        }
    }

    fn sinks(&mut self) -> impl Iterator<Item = &mut Sink> {
        self.screens.iter_mut().map(|(_, sink)| sink).chain([&mut self.files])
    }

    fn settle(&mut self, written: Written) {
        self.sinks().nth(written.sink).into_iter().for_each(|sink| sink.count(&written));
        for &(daemon, cost) in &written.debts {
            let owed = self.owed.entry(daemon).or_default();
            *owed += cost;
            if *owed >= self.instalment {
                self.events.push_back(Event::Credit(daemon, std::mem::take(owed)));
            }
        }
        written.warning.into_iter().for_each(|warning| self.say(warning));
        self.events.push_back(written.failure.map_or(Event::Written, Event::Broken));
    }

    /// Whether anything waits to be written.
    pub fn is_busy(&mut self) -> bool {
        self.pass_on();
        self.sinks().any(|sink| sink.is_busy())
    }

    /// Whether a write is under way.
    pub fn is_writing(&mut self) -> bool {
        self.sinks().any(|sink| sink.is_writing())
    }

    /// The ranks' output that may not have reached its reader, unless [`Self::streams`] has that.
    pub fn unwritten(&mut self) -> Vec<(Stream, Bytes)> {
        if self.history.is_some() {
            return Vec::new();
        }
        self.pass_on();
        let mut pieces: Vec<_> = self.sinks().flat_map(|sink| sink.unwritten().1).collect();
        pieces.extend(
            self.screens
                .iter()
                .flat_map(|(merge, _)| merge.waiting())
                .map(|piece| (piece.stream, piece.unlabelled.clone())),
        );
        pieces.retain(|(_, bytes)| !bytes.is_empty());
        pieces
    }

    /// Begins no more writes, until [`Self::carry_on`] or [`Self::drop_held`].
    pub fn hold_back(&mut self) {
        self.sinks().for_each(|sink| sink.hold(true));
    }

    pub fn carry_on(&mut self) {
        self.sinks().for_each(|sink| sink.hold(false));
    }

    /// Drops the ranks' output that was held back, since a snapshot has it.
    pub fn drop_held(&mut self) {
        self.screens
            .iter_mut()
            .filter(|(_, sink)| self.history.is_some() && sink.is_held())
            .for_each(|(merge, _)| merge.drop_waiting());
        self.sinks().for_each(Sink::drop_held);
        self.carry_on();
    }

    /// For a job that has spawned: a single rank is no longer alone, and new daemons start with less credit.
    pub fn grow(&mut self, spec: &Spec) {
        self.instalment = flow::output_window(spec) / 4;
        self.screens.iter_mut().for_each(|(merge, _)| merge.take_turns = true);
    }

    /// Makes no more output wait for a line to end.
    pub fn release(&mut self) {
        self.screens.iter_mut().for_each(|(merge, _)| merge.release());
    }

    /// Gives up the destinations that are behind. What is meant for them is dropped from now on.
    pub fn discard(&mut self) {
        self.sinks().filter(|sink| sink.is_busy()).for_each(Sink::abandon);
    }
}
