//! Decides which host cuts which output back, and how far, for a snapshot that no journal leads to.
//!
//! Each host has synced and measured a file in one step. An NFS client does not see what others have yet to sync, so of
//! the hosts that share a file, only the last has seen its whole length.

use std::collections::BTreeMap;
use std::ffi::OsString;

use proto::request::OutputFile;
use wire::DaemonId;

/// For each host, its files with the lengths that they are to have.
pub(super) type Cuts = BTreeMap<DaemonId, Vec<(OsString, u64)>>;

pub(super) fn share_out<'a>(outputs: impl Iterator<Item = (DaemonId, &'a OutputFile)>) -> Cuts {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    outputs
        .for_each(|(daemon, file)| alike.entry((&file.path, file.inode)).or_default().push((daemon, file)));
    let mut cuts = Cuts::new();
    for mut views in alike.into_values() {
        // Hosts' own disks may well agree on an inode. Hosts that share one disk have all seen the same length.
        if views.iter().any(|(_, file)| !file.is_on_disk) {
            views = Vec::from_iter(views.into_iter().max_by_key(|(_, file)| file.saved_length));
        }
        for (daemon, file) in views.into_iter().filter(|(_, file)| file.length > file.saved_length) {
            cuts.entry(daemon).or_default().push((file.path.clone(), file.saved_length));
        }
    }
    cuts
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host has `log` with 30 bytes, and gives its saved length, its inode, and whether it is on a disk.
    fn cuts_of(hosts: &[(u64, u64, bool)]) -> Vec<(u32, u64)> {
        let files = Vec::from_iter(hosts.iter().map(|&(saved_length, inode, is_on_disk)| OutputFile {
            path: "log".into(),
            saved_length,
            length: 30,
            inode,
            is_on_disk,
        }));
        let cuts = share_out((0..).map(DaemonId).zip(&files));
        cuts.iter().flat_map(|(daemon, files)| files.iter().map(|(_, length)| (daemon.0, *length))).collect()
    }

    #[test]
    fn a_file_on_nfs_is_cut_once_to_the_longest_that_any_host_saw() {
        assert_eq!(cuts_of(&[(10, 7, false), (20, 7, false), (15, 7, false)]), [(1, 20)]);
        assert_eq!(cuts_of(&[(10, 7, true), (20, 7, false)]), [(1, 20)], "one host is the server");
        assert_eq!(cuts_of(&[(10, 7, false), (30, 7, false)]), [], "it has not grown");
    }

    #[test]
    fn files_that_only_share_a_name_keep_their_own_lengths() {
        assert_eq!(cuts_of(&[(10, 7, true), (20, 7, true)]), [(0, 10), (1, 20)]);
        assert_eq!(cuts_of(&[(10, 7, false), (20, 8, false)]), [(0, 10), (1, 20)]);
    }
}
