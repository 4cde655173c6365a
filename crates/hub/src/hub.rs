//! The hub as its owner sees it: takes requests and mail, passes each to the part that it concerns, and routes replies.
//!
//! Mail for this hub itself is handled at once, so a local rank takes the same path as a remote one. A rank's end is
//! announced by its own hub, along the same links as its messages, and so never overtakes them.

use std::ffi::OsString;
use std::ops::Range;
use std::path::Path;

use bytes::Bytes;
use plan::{Rank, RankSet};

use crate::connections::Connections;
use crate::endpoints::{Attached, Endpoints};
use crate::fences::Fences;
use crate::hooks::Hooks;
use crate::limits::{MAX_KEY, MAX_PROCESSES, MAX_TOOLS};
use crate::mail::{Addressees, Caller, ClientId, Mail, MailBody};
use crate::output::{Outbox, Output};
use crate::protocol::{
    Ending, EndingKind, FIRST_TOOL, HookRequest, JobInfo, Key, Mode, Notice, Query, Refusal, Request,
    VERSION, Welcome,
};
use crate::values::Values;
use crate::{frame, saved};

/// The service for one host's ranks and tools. Drain [`Self::poll`] after every call that changes it.
#[derive(Debug)]
pub struct Hub {
    job: JobInfo,
    connections: Connections,
    endpoints: Endpoints,
    /// The failed ranks and lost hosts of the whole job, oldest first.
    losses: Vec<Ending>,
    values: Values,
    fences: Fences,
    hooks: Hooks,
    outbox: Outbox,
    /// How often ranks have said that they pass safe points. No snapshot has this.
    progress_reports: u64,
}

/// The hub's life.
impl Hub {
    /// Grows while any rank passes safe points.
    pub fn progress_reports(&self) -> u64 {
        self.progress_reports
    }

    /// A hub on the machine `host`, for these of the job's ranks. Tools get their numbers from `tools`.
    pub fn new(job: JobInfo, host: String, ranks: &RankSet, tools: Range<u32>) -> Self {
        let mut endpoints = Endpoints::new(host, tools);
        endpoints.add_ranks(ranks);
        Self {
            values: Values::new(job.size),
            job,
            connections: Connections::default(),
            endpoints,
            losses: Vec::new(),
            fences: Fences::default(),
            hooks: Hooks::default(),
            outbox: Outbox::default(),
            progress_reports: 0,
        }
    }

    /// Takes note of ranks that are being spawned. `ranks` are all of this host's.
    pub fn grow(&mut self, job: JobInfo, ranks: &RankSet) {
        self.job = job;
        self.endpoints.add_ranks(ranks);
    }

    /// Says that each rank's saved files are in `directory`, under its number.
    pub fn set_restored_from(&mut self, directory: &Path) {
        self.endpoints.set_restored_from(directory);
    }

    /// The hub's state, for a snapshot. Values and messages are shared with the hub, not copied.
    pub fn save(&self) -> saved::Hub {
        let Self { job, connections, endpoints, losses, values, fences, hooks, outbox, progress_reports: _ } =
            self;
        let ((connections, next_client), (host, tools, endpoints)) = (connections.save(), endpoints.save());
        saved::Hub {
            job: job.clone(),
            host,
            tools,
            endpoints,
            connections,
            next_client,
            losses: losses.clone(),
            values: values.save(),
            fences: fences.save(),
            hooks: hooks.save(),
            outputs: outbox.save(),
        }
    }

    /// The hub that was [saved](Self::save). In a restarted job, [`Self::relocate`] must follow.
    pub fn restore(saved: saved::Hub) -> Self {
        let saved::Hub {
            job,
            host,
            tools,
            endpoints,
            connections,
            next_client,
            losses,
            values,
            fences,
            hooks,
            outputs,
        } = saved;
        Self {
            job,
            connections: Connections::restore(connections, next_client),
            endpoints: Endpoints::restore(host, tools, endpoints),
            losses,
            values: Values::restore(values),
            fences: Fences::restore(fences),
            hooks: Hooks::restore(hooks),
            outbox: Outbox::restore(outputs),
            progress_reports: 0,
        }
    }

    /// Brings a restored hub up to date. Only its ranks' connections have come back, and not its tools'.
    pub fn relocate(&mut self, job: JobInfo, host: String, tools: Range<u32>) {
        self.connections.remove_tools();
        self.endpoints.relocate(host, tools);
        self.notify_all(&Notice::Restored(job.clone()));
        self.job = job;
    }

    /// The next thing to do.
    pub fn poll(&mut self) -> Option<Output> {
        self.outbox.pop()
    }
}

/// Clients.
impl Hub {
    /// Adds a connection, unless there are too many. The caller must have checked the peer's user.
    pub fn connect(&mut self) -> Option<ClientId> {
        self.connections.add((self.endpoints.ranks_and_tools().len() + 1) * (MAX_PROCESSES + 1) + MAX_TOOLS)
    }

    /// Whether a connection is a tool's, and so no part of a snapshot.
    pub fn is_tool(&self, client: ClientId) -> bool {
        self.connections.rank_of(client).is_some_and(|rank| rank.0 >= FIRST_TOOL)
    }

    /// Takes bytes from a connection, cut anywhere.
    pub fn receive(&mut self, client: ClientId, bytes: &[u8]) {
        self.connections.push(client, bytes);
        while let Some(request) = self.connections.next_request(client).transpose() {
            match (request, self.connections.rank_of(client)) {
                (Ok((Request::Hello { version, rank }, _)), None) => self.greet(client, version, rank),
                (Ok((request, payload)), Some(rank)) => self.serve(client, rank, request, payload),
                _ => self.close(client),
            }
        }
    }

    /// Forgets a connection. Another process of its rank may take its place.
    pub fn disconnected(&mut self, client: ClientId) {
        let Some(rank) = self.connections.remove(client) else { return };
        if self.endpoints.detach(client, rank) {
            self.hooks.rank_absent(rank, self.saves_itself(), &mut self.outbox);
        }
        if rank.0 >= FIRST_TOOL {
            self.end(rank, Ending::of_tool(rank, self.endpoints.host()));
            self.endpoints.remove_tool(rank);
        }
    }

    fn close(&mut self, client: ClientId) {
        self.disconnected(client);
        self.outbox.push(Output::Close(client));
    }

    fn greet(&mut self, client: ClientId, version: u32, rank: Option<Rank>) {
        let too_new =
            "the program's library is newer than the rankrun that started it\n  help: upgrade rankrun";
        let admitted =
            if version > VERSION { Err(too_new.into()) } else { self.endpoints.admit(client, rank) };
        let rank = match admitted {
            Ok(rank) => rank,
            Err(why) => {
                self.outbox.notify(client, &Notice::Welcome(Err(why)), Bytes::new());
                return self.close(client);
            }
        };
        self.connections.set_rank(client, rank);
        let Attached { is_primary, is_first, restored_from, undelivered, forfeited } =
            self.endpoints.attach(client, rank);
        let welcome = Welcome {
            hears_progress: true,
            rank,
            is_primary,
            job: self.job.clone(),
            losses: self.losses.clone(),
            hook_request: self.hooks.pending_for(rank).filter(|_| is_primary && self.saves_itself()),
            restored_from,
            takes_messages: is_first,
        };
        self.outbox.notify(client, &Notice::Welcome(Ok(welcome.into())), Bytes::new());
        self.outbox.send(client, undelivered);
        for (sender, cost) in forfeited {
            self.mail_to(sender, MailBody::Credit { from: rank, to: sender, cost });
        }
        self.endpoints.send_ping(rank, &mut self.outbox);
    }

    fn serve(&mut self, client: ClientId, rank: Rank, request: Request, payload: Bytes) {
        let caller = |id| Caller { rank, client, id };
        match request {
            Request::Ask(id, query) => self.route_query(caller(id), query, payload),
            Request::Fence { id, ranks, collect } => self.join_fence(caller(id), ranks, collect),
            // Only a slow fence asks, so quick fences are spared this mail.
            Request::CheckFence(ranks) => {
                if self.fences.begin_watching(&ranks) {
                    self.mail(
                        Addressees::HubsOf(ranks.clone()),
                        MailBody::WatchFence { ranks, by: rank },
                        Bytes::new(),
                    );
                }
            }
            Request::Progress => self.progress_reports += 1,
            // The snapshot that the rank is on its way to serves its request.
            Request::Checkpoint if self.hooks.is_gathering(rank) => {}
            Request::Checkpoint => self.outbox.push(Output::CheckpointRequested),
            _ if self.endpoints.primary(rank) != Some(client) => self.close(client),
            Request::Hello { .. } => self.close(client),
            Request::Send { to, tag } => {
                let addressees = to.map_or(Addressees::All, Addressees::HubOf);
                self.mail(addressees, MailBody::Message { from: rank, to, tag }, payload);
            }
            Request::Taken(sender, cost) => {
                if self.endpoints.repay(rank, sender, cost) {
                    self.mail_to(sender, MailBody::Credit { from: rank, to: sender, cost });
                }
            }
            Request::Watch(other) => self.mail_to(other, MailBody::Watch { rank: other, by: rank }),
            Request::Pong => {
                let pingers = self.endpoints.pong(rank);
                self.reply_all(pingers, &Ok(Bytes::new()));
            }
            Request::HooksChanged => {
                self.endpoints.set_takes_part(rank);
                self.hooks.hooks_changed(rank);
            }
            Request::HookReply(serial, outcome) => self.hooks.reply(rank, serial, outcome, &mut self.outbox),
        }
    }

    fn notify_all(&mut self, notice: &Notice) {
        let frame = Bytes::from(frame::start(notice, 0));
        self.connections.welcomed().for_each(|client| self.outbox.send(client, [frame.clone()]));
    }
}

/// Mail.
impl Hub {
    /// Takes mail from another hub.
    pub fn receive_mail(&mut self, Mail(body): Mail, payload: Bytes) {
        match body {
            MailBody::Message { from, to, tag } => match to.and_then(|to| self.endpoints.ending_of(to)) {
                Some(ending) => self.mail_to(from, MailBody::Ended(Some(from), ending)),
                None => self.endpoints.deliver(from, to, tag, payload, &mut self.outbox),
            },
            MailBody::Credit { from, to, cost } => {
                self.endpoints.notify(to, &Notice::Credit(from, cost), &mut self.outbox)
            }
            MailBody::Watch { rank, by } => match self.endpoints.ending_of(rank) {
                Some(ending) => self.mail_to(by, MailBody::Ended(Some(by), ending)),
                None => self.endpoints.watch(rank, by),
            },
            MailBody::Ended(Some(to), ending) => {
                self.endpoints.notify(to, &Notice::Ended(ending), &mut self.outbox)
            }
            MailBody::Ended(None, loss) => self.announce_loss(loss),
            MailBody::Ask(caller, query) => self.answer_query(caller, query, payload),
            MailBody::Reply(caller, outcome) => {
                // After a restart, a tool's connection id may be one that another hub gave out.
                if self.connections.rank_of(caller.client) == Some(caller.rank) {
                    self.outbox.notify(caller.client, &Notice::Reply(caller.id, outcome), payload);
                }
            }
            MailBody::WatchFence { ranks, by } => {
                if let Some((round, refusal)) = self.fences.watch(&ranks, by, &self.endpoints, &self.losses) {
                    self.mail_to(by, MailBody::FenceBroken { ranks, round, refusal });
                }
            }
            MailBody::FenceBroken { ranks, round, refusal } => self.break_fences(&ranks, round, refusal),
        }
    }

    /// Sends mail, and handles this hub's copy at once.
    fn mail(&mut self, to: Addressees, body: MailBody, payload: Bytes) {
        match to {
            Addressees::HubOf(rank) if self.endpoints.is_local(rank) => {
                self.receive_mail(Mail(body), payload)
            }
            Addressees::HubOf(_) => self.outbox.push(Output::Mail(to, Mail(body), payload)),
            Addressees::HubsOf(_) | Addressees::All => {
                self.outbox.push(Output::Mail(to, Mail(body.clone()), payload.clone()));
                self.receive_mail(Mail(body), payload);
            }
        }
    }

    fn mail_to(&mut self, rank: Rank, body: MailBody) {
        self.mail(Addressees::HubOf(rank), body, Bytes::new());
    }

    fn reply(&mut self, caller: Caller, outcome: Result<Bytes, Refusal>) {
        let payload = outcome.clone().unwrap_or_default();
        self.mail(Addressees::HubOf(caller.rank), MailBody::Reply(caller, outcome.map(drop)), payload);
    }

    fn reply_all(&mut self, callers: impl IntoIterator<Item = Caller>, outcome: &Result<Bytes, Refusal>) {
        callers.into_iter().for_each(|caller| self.reply(caller, outcome.clone()));
    }
}

/// Puts, gets and pings.
impl Hub {
    /// Answers a client's query from a copy, or sends it to the hub that can answer.
    fn route_query(&mut self, caller: Caller, query: Query, payload: Bytes) {
        let copy = match &query {
            Query::Put(key) | Query::Get { key, .. } if key.name.len() > MAX_KEY => {
                return self.reply(caller, Err(Refusal::Invalid(format!("a key may have {MAX_KEY} bytes"))));
            }
            Query::Put(Key { owner: Some(owner), .. })
                if *owner != caller.rank || owner.0 >= self.job.size =>
            {
                return self.reply(caller, Err(Refusal::Invalid("only a rank has values of its own".into())));
            }
            Query::Get { key, .. } => self.values.copy_of(key),
            _ => None,
        };
        let home = self.values.home(&query);
        let loss =
            self.losses.iter().find(|loss| loss.ranks.contains(home) && loss.kind == EndingKind::HostLost);
        match (copy, loss) {
            (Some(value), _) => self.reply(caller, Ok(value)),
            (None, Some(loss)) => self.reply(caller, Err(Refusal::Ended(home, loss.clone()))),
            (None, None) => self.mail(Addressees::HubOf(home), MailBody::Ask(caller, query), payload),
        }
    }

    /// Answers a query that has been routed to this hub.
    fn answer_query(&mut self, caller: Caller, query: Query, payload: Bytes) {
        // `None` if the caller has to wait.
        let outcome = match query {
            Query::Ping(rank) => self.endpoints.ping(rank, caller, &mut self.outbox).err().map(Err),
            Query::Put(key) => {
                let waiting = self.values.put(key, payload.clone(), self.endpoints.host());
                Some(waiting.map(|callers| self.reply_all(callers, &Ok(payload))).map(|()| Bytes::new()))
            }
            Query::Get { key, waits } => match self.values.get(&key) {
                Some(value) => Some(Ok(value)),
                None if !waits => Some(Err(Refusal::NotFound)),
                None => {
                    let ended = key.owner.and_then(|owner| self.endpoints.refusal_if_ended(owner));
                    ended.or_else(|| self.values.wait(key, caller, self.endpoints.host()).err()).map(Err)
                }
            },
            Query::Forget(query) => {
                match *query {
                    Query::Ping(rank) => self.endpoints.cancel_ping(rank, caller),
                    Query::Get { key, .. } => self.values.cancel_wait(key, caller),
                    Query::Put(_) | Query::Forget(_) => {}
                }
                return;
            }
        };
        if let Some(outcome) = outcome {
            self.reply(caller, outcome);
        }
    }
}

/// Fences.
impl Hub {
    /// Ends a round that [`Output::Fence`] began, with the hosts' contributions. A set's rounds end in order.
    pub fn fence_done(&mut self, ranks: &RankSet, round: u64, data: &[Bytes]) {
        let callers = self.fences.finish(ranks, round, data, &self.endpoints, &mut self.values);
        self.reply_all(callers, &Ok(Bytes::new()));
    }

    /// Gives an [`Output::Fence`] again for each round that is not done, as is needed after a restart.
    pub fn repeat_fences(&mut self) {
        self.fences.contributions().for_each(|contribution| self.outbox.push(contribution));
    }

    fn join_fence(&mut self, caller: Caller, ranks: RankSet, collect: bool) {
        if !ranks.contains(caller.rank) || ranks.runs().any(|run| run.end > self.job.size) {
            let why = format!(
                "a fence must have this rank among its ranks, and only those of the job, not {ranks}"
            );
            self.reply(caller, Err(Refusal::Invalid(why)));
        } else if let Err(refusal) = self.fences.admit(caller.rank, &ranks, &self.endpoints, &self.losses) {
            self.reply(caller, Err(refusal));
        } else if let Some(contribution) = self.fences.join(caller, ranks, collect, &self.values) {
            self.outbox.push(contribution);
        }
    }

    fn break_fences(&mut self, ranks: &RankSet, round: u64, refusal: Refusal) {
        let Some((watchers, callers)) = self.fences.break_from(ranks, round, &refusal) else { return };
        for watcher in watchers {
            self.mail_to(
                watcher,
                MailBody::FenceBroken { ranks: ranks.clone(), round, refusal: refusal.clone() },
            );
        }
        self.reply_all(callers, &Err(refusal));
    }
}

/// Ranks that end.
impl Hub {
    /// Notes that a rank of this host has exited with status 0. Only those who wait for it are told.
    pub fn rank_finished(&mut self, rank: Rank) {
        let (ranks, host) = ([rank].into_iter().collect(), self.endpoints.host().into());
        self.end(rank, Ending { ranks, host, kind: EndingKind::Finished, how: "has exited".into() });
    }

    /// Tells the job of a loss. Call it on the hub of a rank that has failed, or on every hub for a lost host.
    pub fn lose(&mut self, loss: Ending) {
        if loss.kind == EndingKind::HostLost {
            return self.announce_loss(loss);
        }
        self.mail(Addressees::All, MailBody::Ended(None, loss.clone()), Bytes::new());
        loss.ranks.iter().for_each(|rank| self.end(rank, loss.clone()));
    }

    /// Fails whatever waits for a rank or tool of this host.
    fn end(&mut self, rank: Rank, ending: Ending) {
        let Some((watchers, pingers)) = self.endpoints.end(rank, ending.clone()) else { return };
        // A failure has been announced to all ranks already.
        for watcher in watchers.into_iter().filter(|_| ending.kind == EndingKind::Finished) {
            self.mail_to(watcher, MailBody::Ended(Some(watcher), ending.clone()));
        }
        let (refusal, getters) = (Refusal::Ended(rank, ending), self.values.take_waiting_for(rank));
        self.reply_all(pingers.into_iter().chain(getters), &Err(refusal.clone()));
        // The rounds that the rank has joined can still end.
        for (ranks, round) in self.fences.next_rounds(rank) {
            self.break_fences(&ranks, round, refusal.clone());
        }
        self.hooks.rank_absent(rank, false, &mut self.outbox);
    }

    /// Tells every client here of a loss, once, and fails every round with a lost rank.
    fn announce_loss(&mut self, loss: Ending) {
        if self.losses.contains(&loss) {
            return;
        }
        self.notify_all(&Notice::Ended(loss.clone()));
        for (ranks, refusal) in self.fences.hit_by(&loss) {
            self.break_fences(&ranks, 0, refusal);
        }
        self.losses.push(loss);
    }
}

/// Snapshots' hooks.
impl Hub {
    /// Sends `request` to the ranks that take part. Each gets its own directory below that of [`HookRequest::Prepare`].
    ///
    /// With `is_awaited`, one [`Output::HookSummary`] follows: when all have answered, when one has failed, or at
    /// [`Self::time_out_hooks`].
    pub fn request_hooks(&mut self, request: HookRequest, is_awaited: bool) {
        self.hooks.request(request, is_awaited, self.saves_itself(), &self.endpoints, &mut self.outbox);
    }

    /// Gives the summary that is awaited, if any is, without waiting for further answers.
    pub fn time_out_hooks(&mut self) {
        self.hooks.summarize(&mut self.outbox);
    }

    /// Lets the ranks that took part in the snapshot go on, now that they are restored.
    pub fn resume_restored(&mut self, environment: impl Fn(Rank) -> Vec<(OsString, OsString)>) {
        self.hooks.resume_restored(environment, &self.endpoints, &mut self.outbox);
    }

    /// The ranks that take part in the snapshot that is under way.
    pub fn participants(&self) -> RankSet {
        self.hooks.participants()
    }

    /// Whether any rank here would take part in a snapshot of memory images.
    pub fn has_hooks(&self) -> bool {
        !self.endpoints.participants(false).is_empty()
    }

    /// A rank that has added a hook or begun a critical section too late for the snapshot that is under way.
    pub fn late_rank(&self) -> Option<Rank> {
        self.hooks.late_rank()
    }

    fn saves_itself(&self) -> bool {
        self.job.mode == Some(Mode::App)
    }
}
