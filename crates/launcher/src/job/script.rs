//! Lays a job script out as a job: the script on the first host, and an agent on every host if there are several.

use plan::{Host, HostList, ProgramRequest, Topology};
use proto::Error;

use super::{Job, Program};
use crate::locate::this_host;

/// `job` has the script as its one program.
pub(super) fn lay_out(job: &mut Job) -> Result<(), Error> {
    let hosts = job.hosts.take().map_or_else(crate::batch::allocation, |hosts| Ok(Some(hosts)))?;
    let hosts = hosts.map_or_else(this_host_by_cores, Ok)?;
    let on = |host: &Host| {
        let hosts = Some(HostList::of([Host { slots: job.ppn.unwrap_or(host.slots), ..host.clone() }])?);
        Ok::<_, Error>(ProgramRequest { ranks: Some(1), hosts })
    };
    job.programs[0].placement = on(&hosts.hosts()[0])?;
    if hosts.hosts().len() > 1 {
        job.programs.push(Program {
            path: "rankrun".into(),
            arguments: vec![pool::AGENT_FLAG.into()],
            environment: Vec::new(),
            directory: Some("/".into()),
            placement: ProgramRequest { ranks: Some(hosts.hosts().len() as u32), hosts: None },
        });
    }
    job.settings.binding.map_by = plan::MapBy::Node;
    job.hosts = Some(hosts);
    Ok(())
}

fn this_host_by_cores() -> Result<HostList, Error> {
    let allowed = sys::process::allowed_cpus().map_err(Error::cannot("list the CPUs"))?;
    let cores = Topology::read("/sys/devices/system".as_ref(), &allowed.into_iter().collect()).cores();
    Ok(HostList::of([Host { name: this_host(), user: None, slots: cores.max(1) as u32 }])?)
}
