//! The root's end of the recording: it writes all hosts' entries to the logs.
//!
//! With an object store, a change waits until its entry is there, since the root's host may vanish with its disk. It
//! also waits while another job may have the checkpoint directory, and so the files.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc as blocking};
use std::time::{Duration, Instant};

use journal::{Batch, Journal, Log, Sink};
use parking_lot::Mutex;
use proto::text::period;
use proto::{Error, Report};
use wire::{DaemonId, Message, Tag};

use super::lease::{Lease, Standing};
use super::{Event, Events, Note};

/// For how long changes wait for an object store before the job is ended.
const MAX_OUTAGE: Duration = Duration::from_secs(3600);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const LEASE_POLL: Duration = Duration::from_millis(10);

pub(super) struct Logs {
    journal: Journal,
    lease: Lease,
    /// The newest two that have been used, since hosts do not all begin an interval at once. `None` if abandoned.
    open: Mutex<BTreeMap<u64, Option<Arc<Log>>>>,
    events: Events,
    /// Whether the ranks are gone, so that no change waits any more.
    has_ended: AtomicBool,
}

impl Logs {
    pub fn new(journal: Journal, lease: Lease, events: Events) -> Self {
        Self { journal, lease, open: Mutex::default(), events, has_ended: false.into() }
    }

    pub fn end(&self) {
        self.has_ended.store(true, Ordering::Relaxed);
    }

    /// Takes all notes that have come together, so that they share one sync.
    pub fn serve(&self, inbox: &blocking::Receiver<(DaemonId, Note<Batch>)>) {
        while let Ok(first) = inbox.recv() {
            let (mut batches, mut answers) = (BTreeMap::<u64, Vec<_>>::new(), Vec::new());
            for (from, note) in [first].into_iter().chain(inbox.try_iter()) {
                match note {
                    Note::Entries(batch) => batches.entry(batch.interval).or_default().push((from, batch)),
                    Note::Abandon(interval, why) => {
                        answers.push((from, (self.abandon(interval, why), false).1))
                    }
                    Note::Stored(_) => {}
                }
            }
            for (interval, batches) in batches {
                let is_good =
                    self.append_all(interval, &Vec::from_iter(batches.iter().map(|(_, batch)| batch)));
                answers.extend(batches.iter().map(|(from, _)| (*from, is_good)));
            }
            for (to, is_good) in answers {
                let _ = self
                    .events
                    .send(Event::Send(to, Message::new(Tag::JOURNAL, &Note::<()>::Stored(is_good))));
            }
        }
    }

    fn log(&self, interval: u64) -> Result<Option<Arc<Log>>, journal::Error> {
        let mut open = self.open.lock();
        if let Some(log) = open.get(&interval) {
            return Ok(log.clone());
        }
        open.retain(|&older, _| older + 1 >= interval);
        Ok(open.entry(interval).or_insert(Some(Log::open(&self.journal, interval)?)).clone())
    }

    fn append_all(&self, interval: u64, batches: &[&Batch]) -> bool {
        while self.lease.standing() != Standing::Held && !self.has_ended.load(Ordering::Relaxed) {
            std::thread::sleep(LEASE_POLL);
        }
        if self.lease.standing() == Standing::Lost {
            return false;
        }
        let outcome = self.log(interval).and_then(|log| log.map(|log| log.append(batches)).transpose());
        let outcome = outcome.map_err(|error| self.abandon(interval, error.to_string()));
        self.push(interval);
        outcome.is_ok_and(|log| log.is_some())
    }

    /// Returns once the storage has the log as it is here. Giving up is no option while ranks run: the storage would
    /// have a log that lacks a change, and no sign of that.
    fn push(&self, interval: u64) {
        let (began, mut has_warned) = (Instant::now(), false);
        while let Err(error) = self.journal.push(interval)
            && !self.has_ended.load(Ordering::Relaxed)
        {
            let error = Error::of_journal("cannot record a change to the job's files", error);
            if began.elapsed() > MAX_OUTAGE {
                self.report(Report::LockLost(error));
            } else if !std::mem::replace(&mut has_warned, true) {
                self.report(Report::Warning(
                    error.detail(format!("the change waits, for up to {}", period(MAX_OUTAGE))),
                ));
            }
            std::thread::sleep(RETRY_PAUSE);
        }
    }

    fn report(&self, report: Report) {
        let _ = self.events.send(Event::Report(report));
    }
}

impl Sink for Logs {
    fn append(&self, batch: &Batch) -> bool {
        self.append_all(batch.interval, &[batch])
    }

    fn sync(&self) {
        let newest = self.open.lock().last_key_value().map(|(&interval, log)| (interval, log.clone()));
        if let Some((interval, Some(log))) = newest
            && let Err(error) = log.sync()
        {
            self.abandon(interval, error.to_string());
        }
    }

    fn abandon(&self, interval: u64, why: String) {
        match self.log(interval) {
            Ok(None) => return,
            Ok(Some(log)) => log.abandon(),
            Err(_) => self.journal.abandon(interval),
        }
        self.open.lock().insert(interval, None);
        self.push(interval);
        self.report(Report::Unrecorded(interval, why));
    }
}
