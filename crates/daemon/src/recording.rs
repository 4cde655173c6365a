//! The daemon's part in recording the ranks' changes to files: it runs the supervisor, and gets each host's entries to
//! the root, which writes the log. So an entry has left its host before the change that it covers is made.
//!
//! All that may wait for a disk is done on other threads, which tell the daemon's one of it by [`Event`]s.

mod lease;
mod logs;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc as blocking};

use bytes::Bytes;
use journal::{Batch, Interval, Recorder, Sink};
use parking_lot::Mutex;
use proto::request::{Record, Reply};
use proto::{Bootstrap, Error, Report};
use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use sys::seccomp::Enrolments;
use sys::signal::spawn_with_signals_blocked;
use tokio::sync::mpsc;
use wire::{DaemonId, Message, Tag};

use self::lease::Lease;
use self::logs::Logs;
use crate::reply::ReplyTo;
use crate::token;

/// For the daemon's thread. Each host has at most one note on its way, which bounds their number.
pub(crate) enum Event {
    Send(DaemonId, Message),
    Report(Report),
    Reply(ReplyTo, Result<Box<Reply>, Error>),
    /// To [`Recording::end`].
    Ended,
}

/// The body of a [`Tag::JOURNAL`] message. In a job that is joined, a follower's has its [`token`] as the payload.
#[derive(Serialize, Deserialize)]
enum Note<B> {
    Entries(B),
    /// This interval lacks a change, for this reason.
    Abandon(u64, String),
    /// Answers either, with whether the interval is still good.
    Stored(bool),
}

type Events = mpsc::UnboundedSender<Event>;

pub(crate) struct Recording {
    /// Only where there are ranks that are saved as images.
    recorder: Option<Arc<Recorder>>,
    /// Only the root has these.
    logs: Option<Arc<Logs>>,
    /// The root's way to its thread for the other hosts' notes.
    inbox: Option<blocking::Sender<(DaemonId, Note<Batch>)>>,
    /// Any other daemon's way to the thread that waits for the root's answer.
    answers: Option<blocking::Sender<bool>>,
    events: (Events, mpsc::UnboundedReceiver<Event>),
    token: Option<Bytes>,
    checkpoints: Option<PathBuf>,
    host: u32,
    is_alone: bool,
    /// What the job's images hold, and what is rankrun's own.
    exempt: Vec<PathBuf>,
}

/// Any other daemon's end.
struct Uplink {
    token: Bytes,
    events: Events,
    answers: Mutex<blocking::Receiver<bool>>,
}

impl Recording {
    /// Call this after the keeper has been forked.
    pub fn new(bootstrap: &Bootstrap, session: &Path, enrolments: Option<Enrolments>) -> io::Result<Self> {
        let (Bootstrap { spec, identity, .. }, events) = (bootstrap, mpsc::unbounded_channel());
        let as_io = |error: Error| io::Error::other(error.to_string());
        let (token, mut inbox, mut answers) = (token::establish(bootstrap).map_err(as_io)?, None, None);
        let sender = events.0.clone();
        let lease =
            Lease::keep(bootstrap, move |lost| drop(sender.send(Event::Report(Report::LockLost(lost)))))?;
        let is_root = spec.attempt.checkpoints.is_some() && identity.daemon == DaemonId::ROOT;
        let journal = is_root.then(|| crate::checkpoints::own_journal(spec)).transpose().map_err(as_io)?;
        let logs = journal.map(|journal| Arc::new(Logs::new(journal, lease, events.0.clone())));
        let sink: Arc<dyn Sink> = match logs.clone() {
            Some(logs) => {
                if spec.takes_images() && spec.daemons() > 1 {
                    let ((sender, notes), logs) = (blocking::channel(), logs.clone());
                    spawn_with_signals_blocked("journal", move || logs.serve(&notes))?;
                    inbox = Some(sender);
                }
                logs
            }
            None => {
                let (sender, receiver) = blocking::channel();
                answers = Some(sender);
                let (token, events) = (token.clone().unwrap_or_default(), events.0.clone());
                Arc::new(Uplink { token, events, answers: Mutex::new(receiver) })
            }
        };
        let supervise = |enrolments| {
            // What is in a working directory is the user's to provide, wherever that is.
            let working =
                spec.job.programs.iter().filter_map(|program| program.directory.canonicalize().ok());
            let except = working.chain([session.to_owned()]).collect();
            let temporary = journal::LocalNames::new(crate::keeper::temporary_directories(spec), except);
            let recorder = Arc::new(Recorder::new(sink, temporary));
            supervisor::serve(enrolments, &recorder).map(|()| recorder)
        };
        // A worker's report of its error must outlast the recovery that it causes.
        let reports = spec.job.elastic.as_ref().and_then(|elastic| elastic.logs.clone());
        Ok(Self {
            recorder: enrolments.map(supervise).transpose()?,
            host: spec.host_of(identity.daemon).map_or(0, |host| host.0),
            is_alone: spec.job.placement.hosts().len() == 1,
            exempt: [session.to_owned()].into_iter().chain(reports).collect(),
            logs,
            checkpoints: spec.attempt.checkpoints.clone(),
            token,
            inbox,
            answers,
            events,
        })
    }

    pub fn exempt(&mut self, path: PathBuf) {
        self.exempt.push(path);
    }

    /// What the ranks have made that only this host has. They must be stopped.
    pub fn local_files(&self) -> Vec<std::ffi::OsString> {
        let names = self.recorder.iter().flat_map(|recorder| recorder.local_names());
        names.chain(supervisor::created_queues()).map(Into::into).collect()
    }

    pub async fn next(&mut self) -> Event {
        match self.events.1.recv().await {
            Some(event) => event,
            None => std::future::pending().await,
        }
    }

    /// Whether this host of a job that is joined has found a token in its checkpoint directory.
    pub fn has_token(&self) -> bool {
        self.token.is_some()
    }

    /// `host` is the name of `from`.
    pub fn hear(
        &self,
        from: DaemonId,
        host: impl FnOnce() -> String,
        message: &Message,
    ) -> Result<(), Error> {
        let note = wire::decode::<Note<Batch>>(&message.body);
        let note = match note
            .map_err(|error| Error::failed("cannot read entries for the journal", error, ""))?
        {
            // A rollback writes what the entries say, to any file of the leader's that they name.
            Note::Entries(batch)
                if self.token.as_ref().is_some_and(|it| !token::matches(it, &message.payload)) =>
            {
                Note::Abandon(batch.interval, format!("{} does not share the checkpoint directory", host()))
            }
            note => note,
        };
        match (note, &self.inbox, &self.answers) {
            (Note::Stored(is_good), _, Some(answers)) if from == DaemonId::ROOT => {
                let _ = answers.send(is_good);
            }
            (note, Some(inbox), _) => drop(inbox.send((from, note))),
            _ => {}
        }
        Ok(())
    }

    /// Begins an interval for the descendants of `keeper`, and replies.
    pub fn begin(
        &self,
        Record { journal, interval: number, exempt }: Record,
        keeper: Pid,
        reply_to: ReplyTo,
    ) {
        let (checkpoints, host, is_alone) = (self.checkpoints.clone(), self.host, self.is_alone);
        let mut exempt = Vec::from_iter(exempt.into_iter().map(PathBuf::from).chain(self.exempt.clone()));
        self.reply_after(reply_to, Reply::Record(()), move |recorder| {
            let journal =
                checkpoints.and_then(|directory| crate::checkpoints::shared_journal(&directory, &journal));
            exempt.extend(journal.iter().map(|journal| journal.path().to_owned()));
            // A link on the way may lead elsewhere on this host than on the launcher's.
            exempt.extend(Vec::from_iter(exempt.iter().filter_map(|path| path.canonicalize().ok())));
            recorder.turn(Some(Interval { number, journal, host, is_alone, exempt }));
            supervisor::record_open_files(&sys::family::descendants(keeper), recorder);
            Ok(())
        });
    }

    /// Makes the changes of the intervals that have ended durable, and replies.
    pub fn sync_files(&self, reply_to: ReplyTo) {
        self.reply_after(reply_to, Reply::SyncFiles(()), Recorder::sync_files);
    }

    fn reply_after(
        &self,
        reply_to: ReplyTo,
        reply: Reply,
        work: impl FnOnce(&Recorder) -> Result<(), journal::Error> + Send + 'static,
    ) {
        const WHAT: &str = "cannot record the job's files";
        let event = move |outcome: Result<(), Error>| Event::Reply(reply_to, outcome.map(|()| reply.into()));
        let later = event.clone();
        match self
            .offload(move |recorder| later(work(recorder).map_err(|error| Error::of_journal(WHAT, error))))
        {
            Ok(true) => {}
            outcome => {
                drop(self.events.0.send(event(outcome.map(drop).map_err(|it| Error::of_engine(WHAT, it)))))
            }
        }
    }

    /// Ends the interval, now that the ranks are gone. Returns whether [`Event::Ended`] will follow.
    pub fn end(&self) -> bool {
        self.logs.iter().for_each(|logs| logs.end());
        self.offload(|recorder| (recorder.turn(None), Event::Ended).1).unwrap_or(false)
    }

    /// Ends the interval without the root, if that has not been done.
    pub fn close(self) {
        drop(self.answers);
        self.logs.iter().for_each(|logs| logs.end());
        self.recorder.iter().for_each(|recorder| recorder.turn(None));
    }

    /// Returns whether there is a recorder for `work`.
    fn offload(&self, work: impl FnOnce(&Recorder) -> Event + Send + 'static) -> io::Result<bool> {
        let (Some(recorder), events) = (self.recorder.clone(), self.events.0.clone()) else {
            return Ok(false);
        };
        spawn_with_signals_blocked("journal", move || drop(events.send(work(&recorder)))).map(|_| true)
    }
}

impl Uplink {
    fn tell(&self, note: &Note<&Batch>) -> bool {
        let answers = self.answers.lock();
        let message = Message::new(Tag::JOURNAL, note).carrying(self.token.clone()).bulk();
        self.events.send(Event::Send(DaemonId::ROOT, message)).is_ok() && answers.recv() == Ok(true)
    }
}

impl Sink for Uplink {
    fn append(&self, batch: &Batch) -> bool {
        self.tell(&Note::Entries(batch))
    }

    /// The entries are on another host already.
    fn sync(&self) {}

    fn abandon(&self, interval: u64, why: String) {
        self.tell(&Note::Abandon(interval, why));
    }
}
