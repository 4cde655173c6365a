//! The reserved keys by which a PMIx client learns about its job, its host and the ranks.
//!
//! A client starts with the ranks of its own host only, and asks about others if it cares.

use bytes::Bytes;
use plan::Rank;

use super::pack::{Packer, Value};
use crate::server::Server;

impl Server {
    /// The reply to a client's first request, which is the same for all of them and has no status.
    pub(super) fn pack_job_data(&self) -> Bytes {
        let job = &self.job;
        let mut data = Packer::default();
        data.item().string(&job.namespace).pairs(&[
            ("pmix.jobid", Value::Text(&job.namespace)),
            ("pmix.job.size", Value::U32(job.size())),
            ("pmix.univ.size", Value::U32(job.size())),
            ("pmix.max.size", Value::U32(job.size())),
            ("pmix.job.napps", Value::U32(job.programs.len() as u32)),
            ("pmix.num.nodes", Value::U32(job.placement.hosts().len() as u32)),
            ("pmix.tmpdir", Value::Text(&job.session_dir)),
            ("pmix.nsdir", Value::Text(&job.session_dir)),
            // The launcher removes those, so a rank that finishes early must not.
            ("pmix.tdir.rmclean", Value::Bool(true)),
        ]);
        // This makes Open MPI 5 yield when idle.
        if job.oversubscribed {
            data.pairs(&[("pmix.ndosub", Value::Bool(true))]);
        }
        if let Some(topology) = &self.topology {
            data.pairs(&[("pmix.hwlocxml2", Value::Text(&topology.xml))]);
        }
        self.pack_programs(&mut data);
        self.pack_host(&mut data);
        for &rank in self.local.keys() {
            let mut blob = Packer::default();
            blob.item().word(rank.0).pairs(&self.rank_facts(rank));
            data.pairs(&[("pmix.pblob", Value::Bytes(&blob.finish()))]);
        }
        data.finish()
    }

    fn pack_programs(&self, data: &mut Packer) {
        for (index, program) in self.job.programs.iter().enumerate() {
            let ranks = self.job.placement.program_ranks(index);
            data.pairs(&[(
                "pmix.app.arr",
                Value::Infos(&[
                    ("pmix.appnum", Value::U32(index as u32)),
                    ("pmix.app.size", Value::U32(ranks.end - ranks.start)),
                    ("pmix.aldr", Value::Rank(ranks.start)),
                    ("pmix.app.argv", Value::Text(&program.argv.join(" "))),
                    ("pmix.wdir", Value::Text(&program.wdir)),
                ]),
            )]);
        }
    }

    fn pack_host(&self, data: &mut Packer) {
        let peers = self.local.keys().map(Rank::to_string).collect::<Vec<_>>().join(",");
        let (size, leader) = (self.local.len() as u32, self.local.keys().next().map_or(0, |rank| rank.0));
        let facts = [
            ("pmix.hname", Value::Text(self.job.host_name())),
            ("pmix.nodeid", Value::U32(self.job.host.0)),
            // Without these two Open MPI runs, but silently does without shared memory.
            ("pmix.lpeers", Value::Text(&peers)),
            ("pmix.local.size", Value::U32(size)),
            ("pmix.node.size", Value::U32(size)),
            ("pmix.lldr", Value::Rank(leader)),
        ];
        data.pairs(&[("pmix.node.arr", Value::Infos(&facts))]);
    }

    /// What the placement says of any rank, and for a local one, its binding.
    pub(super) fn rank_facts(&self, rank: Rank) -> Vec<(&'static str, Value<'_>)> {
        let placement = &self.job.placement;
        let (host, program) = (placement.host_of(rank), placement.program_of(rank));
        let local_rank = placement.local_rank(rank);
        // PMIx has 16 bits for it, of which the highest number means "invalid".
        let short_rank = u16::try_from(local_rank).unwrap_or(u16::MAX);
        let mut facts = vec![
            ("pmix.grank", Value::Rank(rank.0)),
            ("pmix.appnum", Value::U32(program as u32)),
            ("pmix.apprank", Value::Rank(rank.0 - placement.program_ranks(program).start)),
            ("pmix.lrank", Value::U16(short_rank)),
            ("pmix.nrank", Value::U16(short_rank)),
            ("pmix.nodeid", Value::U32(host.0)),
            ("pmix.hname", Value::Text(&placement.host(host).name)),
        ];
        if let Some(binding) = self.job.bindings.get(local_rank as usize).filter(|_| host == self.job.host) {
            facts.push(("pmix.cpuset", Value::Text(&binding.cpuset)));
            facts.push(("pmix.locstr", Value::Text(&binding.locality)));
        }
        facts
    }
}
