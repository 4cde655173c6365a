//! The leader of a job that is joined: gathers the hosts, and places the job on them.

use std::collections::BTreeMap;
use std::time::Instant;

use link::wait;
use link::wait::Signals;
use plan::{Host, HostId, HostList, Placement, ProgramRequest, Request};
use proto::text::period;
use proto::{Error, Plan, Spec};
use wire::DaemonId;

use super::meeting::Post;
use super::unless_stopped;
use crate::entry;
use crate::followers::Followers;
use crate::join_protocol::{FromFollower, Hello, Join};
use crate::stderr::warn;

pub(super) async fn lead(
    mut plan: Plan,
    join: &Join,
    own: Hello,
    post: Post,
    mut signals: Signals,
) -> Result<(), Error> {
    let listener = tokio::net::TcpListener::from_std(post.listener).map_err(Error::cannot("listen"))?;
    let mut followers = Followers::listen(
        listener,
        post.identity,
        *join.nodes.end() as usize,
        plan.spec.settings.host_timeout,
    );
    // Withdrawn when the job has ended.
    let _advertisement = post.advertisement;
    let hosts = unless_stopped(&mut signals, gather(&mut followers, join, own)).await;
    if join.frees_port {
        followers.free_port();
    }
    // It may wait long for the directory's lock.
    let enter = async {
        place(&mut plan.spec, join, &hosts?)?;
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

/// Places the job on the hosts that came, the leader's first.
fn place(spec: &mut Spec, join: &Join, hosts: &[Hello]) -> Result<(), Error> {
    let (mut seen, mut named) = (BTreeMap::<String, u32>::new(), Vec::new());
    spec.attempt.aliases.clear();
    for (id, host) in (0..).map(HostId).zip(hosts) {
        let earlier = seen.entry(host.name.to_lowercase()).and_modify(|count| *count += 1).or_default();
        spec.attempt.aliases.extend((*earlier > 0).then_some(id));
        let name = if *earlier > 0 { format!("{}+{earlier}", host.name) } else { host.name.clone() };
        named.push(Host { name, user: None, slots: host.slots });
    }
    let programs = vec![ProgramRequest { ranks: join.ranks, hosts: None }];
    spec.job.placement = Placement::new(&Request {
        hosts: HostList::of(named)?,
        programs,
        ppn: None,
        map_by: spec.settings.binding.map_by,
    })?;
    if (spec.job.placement.hosts().len() as usize) < hosts.len() {
        return Err(Error::usage(format!("-n leaves some of the {} hosts without a rank", hosts.len()))
            .help("give --ppn, the ranks of each host, instead"));
    }
    Ok(())
}

/// Waits for the hosts. Returns them in the order of their ranks.
async fn gather(followers: &mut Followers, join: &Join, own: Hello) -> Result<Vec<Hello>, Error> {
    let (least, most) = (*join.nodes.start() as usize, *join.nodes.end() as usize);
    let (mut come, mut deadline, mut is_last_call) =
        (BTreeMap::<DaemonId, Hello>::new(), Instant::now() + join.timeout, false);
    while come.len() + 1 < most && Instant::now() < deadline {
        if come.len() + 1 >= least && !std::mem::replace(&mut is_last_call, true) {
            deadline = Instant::now() + join.last_call;
        }
        let (link, message) = tokio::select! {
            heard = followers.hear() => heard,
            () = wait::until(Some(deadline)) => continue,
        };
        if let Some(FromFollower::Hello(hello)) = message {
            match objection(&own, &hello, come.values()) {
                Some(objection) => followers.turn_away(link, &objection),
                None => drop(come.insert(link, hello)),
            }
        } else {
            come.remove(&link);
            followers.hang_up(link);
        }
    }
    let mut come: Vec<_> = come.into_iter().collect();
    come.sort_by(|(_, a), (_, b)| {
        (a.node_rank, a.name.len(), &a.name).cmp(&(b.node_rank, b.name.len(), &b.name))
    });
    let hosts: Vec<_> = [own].into_iter().chain(come.iter().map(|(_, hello)| hello.clone())).collect();
    followers.admit(come.into_iter().map(|(link, _)| link).collect());
    let (count, names) = (hosts.len(), plan::compress_hosts(hosts.iter().map(|host| &*host.name)));
    if count < least {
        let what =
            format!("only {count} of {least} hosts joined within {}: {names:.400}", period(join.timeout));
        let help = "check that the others have started with the same --join, or allow more time with --start-timeout";
        return Err(Error::launcher(what).help(help).help(store::Secret::HOW_TO_SHARE));
    } else if count < most {
        warn(format!("starting on the {count} of up to {most} hosts that came; the job will not grow"));
    }
    Ok(hosts)
}

/// Why `hello` cannot join `own` and those who have `come`.
fn objection<'a>(own: &Hello, hello: &Hello, mut come: impl Iterator<Item = &'a Hello>) -> Option<String> {
    if hello.terms != own.terms || hello.node_rank.is_some() != own.node_rank.is_some() {
        Some(format!(
            "{} differs in its version of rankrun, in --nodes or -n, or in having --node-rank or --checkpoint-dir",
            own.name
        ))
    } else if hello.name.len() > 64
        || hello.name.contains(char::is_control)
        || !(1..=plan::MAX_RANKS).contains(&hello.slots)
    {
        Some("this host's name or number of ranks is not valid".into())
    } else {
        let rank = hello.node_rank?;
        let holder = come.find(|other| other.node_rank == Some(rank)).or((rank == 0).then_some(own))?;
        Some(format!("{} has node rank {rank} already", holder.name))
    }
}
