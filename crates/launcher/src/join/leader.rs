//! The leader of a job that is joined: gathers the hosts, and becomes the job's launcher.

use link::wait::Signals;
use proto::{Error, Plan};

use super::meeting::Post;
use super::unless_stopped;
use crate::entry;
use crate::followers::Followers;
use crate::join_protocol::{Hello, Join};
use crate::stderr::warn;

pub(super) async fn lead(
    mut plan: Plan,
    join: &Join,
    own: Hello,
    post: Post,
    mut signals: Signals,
) -> Result<(), Error> {
    let listener = tokio::net::TcpListener::from_std(post.listener).map_err(Error::cannot("listen"))?;
    let mut followers = Followers::listen(listener, post.identity, own, join, &plan);
    // Withdrawn when the job has ended.
    let advertisement = post.advertisement;
    let enter = async {
        let lost = async { Some(advertisement.as_ref()?.lost().await) };
        tokio::select! {
            gathered = followers.gather(&mut plan.spec) => gathered?,
            Some(error) = lost => return Err(error),
        }
        let (count, most) = (plan.spec.job.placement.hosts().len(), *join.nodes.end());
        if count < most && plan.spec.takes_images() {
            warn(format!(
                "starting on the {count} of up to {most} hosts that came; a job that is saved as memory images will not grow"
            ));
        }
        // It may wait long for the directory's lock.
        tokio::task::spawn_blocking(|| entry::enter(plan)).await.map_err(Error::launcher)?
    };
    match unless_stopped(&mut signals, enter).await {
        Ok(launch) => launch.run(signals, Some(followers)).await,
        Err(failure) => {
            let outcome = Err(failure);
            followers.dismiss(&outcome).await;
            outcome
        }
    }
}
