//! Between two attempts of a job whose hosts join it: waits until it has enough of them.

use proto::control::{ControlRequest, JobState, Response};
use proto::text::period;
use proto::{Error, Event, Kind, Spec};
use wire::DaemonId;

use crate::control::{Caller, Control, Shutdown, killed_by, stopped_by, timed_out};
use crate::interface::Input;
use crate::task::{Regroup, Regrouped};

/// Returns `spec` on the hosts that it has without the `lost`. `why` is what has ended the last attempt.
pub(crate) async fn regroup(
    control: &mut Control,
    spec: &Spec,
    mut lost: Vec<DaemonId>,
    snapshot: Option<u64>,
    why: &Error,
) -> Result<Spec, Error> {
    let (port, mut deadline) = (control.port().clone(), None);
    control.queue_mut().drop_resize();
    loop {
        let lost = std::mem::take(&mut lost);
        let (missing, timeout) =
            match port.perform(Regroup { spec: spec.clone().into(), lost, snapshot }).await? {
                Regrouped::Ready(spec) => return Ok(*spec),
                Regrouped::Short { missing, timeout } => (missing, timeout.ok_or_else(|| why.clone())?),
            };
        let hosts = if missing == 1 { "1 more host".into() } else { format!("{missing} more hosts") };
        let deadline = *deadline.get_or_insert_with(|| {
            let waiting =
                format!("{}; waiting up to {} for {hosts} to join", why.headline(), period(timeout));
            port.emit(Event::Warning(Error::launcher(waiting)));
            port.now() + timeout
        });
        if port.now() >= deadline {
            return Err(why
                .clone()
                .detail(format!("the job needs {hosts}, and none came within {}", period(timeout))));
        }
        loop {
            let input = port.next(control.deadline().into_iter().chain([deadline]).min()).await;
            if matches!(input, Input::HostsCame) || port.now() >= deadline {
                break;
            } else if let Some(error) = stop(control, input, spec, snapshot.is_some()) {
                control.shut_down(Shutdown::Graceful);
                return Err(error);
            }
        }
    }
}

/// Serves the user while the job has no ranks. Returns the job's end, if `input` asks for that.
fn stop(control: &Control, input: Input, spec: &Spec, has_snapshot: bool) -> Option<Error> {
    let (port, plan) = (control.port(), control.plan());
    match input {
        _ if control.deadline().is_some_and(|deadline| deadline <= port.now()) => {
            Some(timed_out(&plan.limits))
        }
        Input::Signal(signal) if has_snapshot && plan.policy.saves_and_stops(signal) => {
            let name = sys::signal::name(signal);
            Some(Error::new(
                Kind::Saved,
                format!("stopped by {name} while the job waited for hosts; its snapshot stands"),
            ))
        }
        Input::Signal(signal)
            if plan.policy.saves_and_stops(signal) || Some(signal) != plan.policy.signal =>
        {
            stopped_by(signal)
        }
        Input::OutputFailed(error) => Some(error),
        Input::Control(id, request) => {
            let (caller, killed) = (Caller::new(port.clone(), id), killed_by(&request));
            match request {
                _ if killed.is_some() => caller.hold(),
                ControlRequest::State => {
                    caller.tell(Response::State(JobState::Starting, spec.job.placement.hosts().len()))
                }
                _ => caller.refuse(Error::launcher("it has no ranks, and waits for hosts to join")),
            }
            killed.map(|(error, _)| error)
        }
        _ => None,
    }
}
