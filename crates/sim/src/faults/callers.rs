//! The commands that call the launcher, and the checks on what they are told.

use coordinator::CallId;
use proto::Spec;
use proto::control::{ControlRequest, Response};

use super::store::Store;

struct Caller {
    request: ControlRequest,
    responses: Vec<Response>,
    is_hung_up: bool,
    /// How many snapshots have been taken or have failed while it waited.
    snapshots_seen: u32,
}

impl Caller {
    fn is_answered(&self) -> bool {
        matches!(
            (&self.request, self.responses.last()),
            (_, Some(Response::Refused(_) | Response::Failed(_)))
                | (ControlRequest::Checkpoint { .. }, Some(Response::Saved(_)))
                | (ControlRequest::Migrate { .. }, Some(Response::Done))
                | (ControlRequest::Stacks, Some(Response::Stacks(_)))
        )
    }
}

#[derive(Default)]
pub(super) struct Callers(Vec<Caller>);

impl Callers {
    pub fn call(&mut self, request: ControlRequest) -> CallId {
        self.0.push(Caller { request, responses: Vec::new(), is_hung_up: false, snapshots_seen: 0 });
        CallId(self.0.len() as u64 - 1)
    }

    /// `spec` is that of the latest attempt.
    pub fn respond(&mut self, id: CallId, response: Response, spec: &Spec, store: &Store) {
        let caller = &mut self.0[id.0 as usize];
        // `rankrun checkpoint` leaves at once, so it does not hear of a move that has shared its snapshot.
        if matches!(caller.request, ControlRequest::Checkpoint { stop: false }) && caller.is_answered() {
            return;
        }
        assert!(
            !caller.is_hung_up && !caller.is_answered(),
            "{:?} gets {response:?} after its last",
            caller.request
        );
        match (&caller.request, &response) {
            (_, Response::Saved(saved)) => {
                assert!(store.is_good(saved.seq), "a command is told of a bad snapshot")
            }
            (ControlRequest::Migrate { off, .. }, Response::Done) => {
                let has_left = |machine| !coordinator::machines::is_among(&spec.machines(), machine);
                assert!(off.hosts().iter().all(has_left), "a move is done, and the job has not left {off:?}");
            }
            _ => {}
        }
        caller.responses.push(response);
    }

    pub fn hang_up(&mut self, id: CallId) {
        let caller = &mut self.0[id.0 as usize];
        assert!(caller.is_answered(), "{:?} is hung up on before its last response", caller.request);
        caller.is_hung_up = true;
    }

    /// A snapshot has been taken or has failed. A call is served by the second after it, at the latest.
    pub fn note_snapshot(&mut self) {
        let waits = |it: &&mut Caller| {
            !it.is_hung_up
                && matches!(it.request, ControlRequest::Checkpoint { .. } | ControlRequest::Migrate { .. })
        };
        for caller in self.0.iter_mut().filter(waits) {
            caller.snapshots_seen += 1;
            assert!(caller.snapshots_seen <= 2, "{:?} is forgotten", caller.request);
        }
    }

    pub fn into_responses(self) -> Vec<Vec<Response>> {
        self.0.into_iter().map(|caller| caller.responses).collect()
    }
}
