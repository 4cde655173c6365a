//! The records that a part has beside the engine's.

use std::path::PathBuf;

use proto::CommandLine;
use serde::{Deserialize, Serialize};

/// The name of the daemon's record, which the keeper stores unread.
pub(super) const DAEMON: &str = "daemon";
/// The name of the keeper's [`Record`].
pub(super) const KEEPER: &str = "keeper";

/// Part of the snapshot format.
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    #[serde(with = "proto::path")]
    pub session: PathBuf,
    /// What the ranks want removed at the end.
    pub registered: Vec<String>,
    pub command: CommandLine,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_keepers_and_the_engines_records_of_format_1_are_read() {
        let (part, _) = samples::Sample::open("sample-v1").parts().next().unwrap();
        let record: Record = part.get(KEEPER).unwrap();
        assert!(record.session.starts_with("/tmp") && record.command.to_string().ends_with("bash rank"));
        // They are understood as far as to find that this is another machine, or lacks the job's file.
        let verdict = freeze::check(&part).map(|findings| findings.unusable.len());
        assert!(matches!(verdict, Err(freeze::Error::Unfit { .. }) | Ok(1..)), "{verdict:?}");
    }

    #[test]
    fn every_stored_record_of_a_keeper_is_read_whole() {
        samples::assert_compatible::<Record>(KEEPER);
    }
}
