//! The file of `--events`: one JSON object a line, for workflow managers and dashboards. Its fields are a contract.
//!
//! A process has one such file, from before its job is planned until just before it exits.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use plan::RankSet;
use proto::text::reason;
use proto::{Error, Event, Recovery, Spec};
use serde::Serialize;
use serde_json::{Value, json};

use crate::stderr::warn;

/// The most lines that wait for the reader of a pipe, and how long that reader gets for them at the end.
const BACKLOG: (usize, Duration) = (4096, Duration::from_secs(2));

static LOG: Mutex<Option<Log>> = Mutex::new(None);

struct Log {
    outlet: Outlet,
    has_started: bool,
    /// What has ended the job, before its words were shown and dropped.
    failure: Option<Error>,
    has_failed_to_write: bool,
}

enum Outlet {
    File(File),
    /// To a thread, since a reader may stall. The receiver is closed when that has ended.
    Queue(mpsc::SyncSender<String>, mpsc::Receiver<()>),
}

impl Outlet {
    fn new(mut file: File) -> io::Result<Self> {
        if file.metadata()?.is_file() {
            return Ok(Self::File(file));
        }
        let ((sender, lines), (alive, ended)) = (mpsc::sync_channel::<String>(BACKLOG.0), mpsc::channel());
        sys::signal::spawn_with_signals_blocked("events", move || {
            let _alive = alive;
            lines.into_iter().try_for_each(|line| file.write_all(line.as_bytes()))
        })?;
        Ok(Self::Queue(sender, ended))
    }

    fn write(&mut self, line: String) -> io::Result<()> {
        match self {
            Self::File(file) => file.write_all(line.as_bytes()),
            Self::Queue(sender, _) => sender.try_send(line).map_err(|_| io::Error::other("it takes no more")),
        }
    }

    fn close(self) {
        if let Self::Queue(sender, ended) = self {
            drop(sender);
            let _ = ended.recv_timeout(BACKLOG.1);
        }
    }
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    event: &'a str,
    #[serde(flatten)]
    fields: Value,
}

/// Does `run`, and appends its events to the file at `path`, if there is one.
pub fn with_events(path: Option<&Path>, run: impl FnOnce() -> Result<(), Error>) -> Result<(), Error> {
    let Some(path) = path else { return run() };
    // Opened anew, these would have a place of their own in a file, and the ranks' output would overwrite them.
    let file = match path.to_str() {
        Some("/dev/stdout" | "-") => rustix::stdio::stdout().try_clone_to_owned().map(File::from),
        Some("/dev/stderr") => rustix::stdio::stderr().try_clone_to_owned().map(File::from),
        _ => File::options().create(true).append(true).open(path),
    };
    let outlet = file.and_then(Outlet::new).map_err(|error| {
        Error::usage(format!("cannot write to {}", path.display()))
            .because(reason(&error))
            .help("give --events a file in a directory that exists")
    })?;
    *LOG.lock() = Some(Log { outlet, has_started: false, failure: None, has_failed_to_write: false });
    let outcome = run();
    if let Some(mut log) = LOG.lock().take() {
        let error = log
            .failure
            .take()
            .or(outcome.clone().err())
            .map(|error| error.headline())
            .filter(|it| !it.is_empty());
        log.write(
            "ended",
            json!({ "status": outcome.as_ref().err().map_or(0, Error::status), "error": error }),
        );
        log.outlet.close();
    }
    outcome
}

/// `snapshot` is the one that the job goes on from.
pub(crate) fn start(spec: &Spec, snapshot: Option<u64>) {
    if let Some(log) = &mut *LOG.lock() {
        let (job, hosts) = (&spec.job, coordinator::machines::list(&spec.machines()));
        log.write("started", json!({ "job": job.id, "name": job.name, "ranks": job.placement.size(), "hosts": hosts, "snapshot": snapshot }));
    }
}

pub(crate) fn note_failure(error: &Error) {
    LOG.lock().iter_mut().for_each(|log| _ = log.failure.get_or_insert(error.clone()));
}

pub(crate) fn note(event: &Event) {
    if let Some(log) = &mut *LOG.lock()
        && let Some((name, fields)) = describe(event)
    {
        log.write(name, fields);
    }
}

fn describe(event: &Event) -> Option<(&'static str, Value)> {
    let list = |ranks: &RankSet| Vec::from_iter(ranks.iter().map(|rank| rank.0));
    Some(match event {
        Event::Snapshot { seq, cost, bytes, new_bytes } => {
            let [pause, seconds] = [cost.pause, cost.duration].map(seconds);
            (
                "snapshot",
                json!({ "seq": seq, "bytes": bytes, "new_bytes": new_bytes, "pause_seconds": pause, "seconds": seconds }),
            )
        }
        Event::SnapshotFailed { error, .. } => ("snapshot_failed", json!({ "error": error.headline() })),
        Event::RankFailed { rank, host, ending, .. } => {
            let error = format!("rank {rank} {ending}");
            (
                "rank_failed",
                json!({ "rank": rank.0, "host": host, "status": ending.kind().status(), "error": error }),
            )
        }
        Event::HostLost { host, ranks, why, .. } => {
            ("host_lost", json!({ "host": host, "ranks": list(ranks), "error": why }))
        }
        Event::Hung { hang, .. } => (
            "hung",
            json!({ "ranks": list(&hang.ranks), "hosts": hang.hosts, "error": hang.report.headline() }),
        ),
        Event::Recovering(Recovery { failure, snapshot, machines, lost, .. }) => {
            let (snapshot, lost) = (Some(snapshot).filter(|&&seq| seq > 0), lost.map(seconds));
            (
                "restarted",
                json!({ "snapshot": snapshot, "hosts": machines, "lost_seconds": lost, "error": failure.headline() }),
            )
        }
        Event::Moving { snapshot, machines } => (
            "restarted",
            json!({ "snapshot": snapshot, "hosts": machines, "lost_seconds": 0.0, "error": null }),
        ),
        Event::Resized { ranks, hosts, .. } => ("resized", json!({ "ranks": ranks, "hosts": hosts })),
        _ => return None,
    })
}

fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1e3
}

impl Log {
    /// Each line is one write, so that several jobs can share the file.
    fn write(&mut self, event: &str, fields: Value) {
        match (std::mem::replace(&mut self.has_started, true), event) {
            (true, "started") => return,
            (false, "started") | (true, _) => {}
            (false, _) => self.append("started", json!({})),
        }
        self.append(event, fields);
    }

    fn append(&mut self, event: &str, fields: Value) {
        let line =
            Line { time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(), event, fields };
        let written = self.outlet.write(serde_json::to_string(&line).unwrap_or_default() + "\n");
        if let Some(error) = written.err().filter(|_| !std::mem::replace(&mut self.has_failed_to_write, true))
        {
            warn(Error::cannot("write to the file of --events")(error).detail("the job runs on"));
        }
    }
}
