//! The record that describes one host's share of a job. Large contents are blobs beside it.

use serde::{Deserialize, Serialize};
use snapshot::{PartReader, PartWriter};

use crate::descriptor::{Descriptions, Table};
use crate::error::Result;
use crate::files::kept::KeptFiles;
use crate::files::private::PrivateDirectories;
use crate::files::stored::StoredFile;
use crate::files::temporary::MadeFiles;
use crate::host::HostRecord;
use crate::ipc::SystemV;
use crate::ipc::adjustment::Adjustment;
use crate::memory::AddressSpace;
use crate::memory::sysv::Segments;
use crate::process::Execution;
use crate::process::ids::ProcessIds;

const RECORD: &str = "processes";

#[derive(Debug, Serialize, Deserialize)]
pub struct Image {
    pub host: HostRecord,
    /// Parents come before their children.
    pub processes: Vec<Process>,
    pub descriptions: Descriptions,
    pub kept: KeptFiles,
    pub stored: Vec<StoredFile>,
    #[serde(default)]
    pub made: MadeFiles,
    pub private: PrivateDirectories,
    pub segments: Segments,
    #[serde(default)]
    pub system_v: SystemV,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Process {
    #[serde(rename = "kinship")]
    pub ids: ProcessIds,
    /// Whether the job itself holds it stopped by a signal.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_suspended: bool,
    pub state: State,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum State {
    Living(Box<Living>),
    Zombie { wait_status: i32 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Living {
    pub memory: AddressSpace,
    pub descriptors: Table,
    pub execution: Execution,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adjustments: Vec<Adjustment>,
}

impl Process {
    pub fn memory(&self) -> Option<&AddressSpace> {
        let State::Living(living) = &self.state else { return None };
        Some(&living.memory)
    }
}

impl Image {
    pub fn read(part: &PartReader) -> Result<Self> {
        crate::arch::require_support()?;
        Ok(part.get(RECORD)?)
    }

    pub fn write(&self, part: &mut PartWriter) -> Result<()> {
        Ok(part.put(RECORD, self)?)
    }

    pub fn living(&self) -> impl Iterator<Item = &Living> {
        self.processes.iter().filter_map(|process| match &process.state {
            State::Living(living) => Some(&**living),
            State::Zombie { .. } => None,
        })
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn every_stored_image_is_read_whole() {
        samples::assert_compatible::<Image>(RECORD);
    }
}
