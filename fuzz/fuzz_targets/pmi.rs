//! PMI-1 and PMI-2: commands from a rank of each kind, one on another host, and one that has yet to choose.

#![no_main]

use rankrun_fuzz::cluster::{Cluster, NAMESPACE};
use rankrun_fuzz::pmix_client::handshake;
use rankrun_fuzz::{check_bystander, pieces};

/// A byte with its top bit set stands for one of these, which the fuzzer would be slow to spell.
const WORDS: &str = "cmd= mcmd=spawn endcmd init fullinit pmi_version= kvsname=job@1 key= value= thrid= \
    put get barrier_in abort finalize get_maxes get_appnum get_my_kvsname get_universe_size exitcode= \
    kvs-put kvs-get kvs-fence job-getid info-putnodeattr info-getnodeattr info-getjobattr wait=TRUE \
    totspawns= spawnssofar= PMI_process_mapping universeSize concat";

fn spell(piece: &[u8]) -> Vec<u8> {
    let words: Vec<_> = WORDS.split(' ').map(str::as_bytes).collect();
    let word = |byte: &u8| words.get(usize::from(byte.checked_sub(0x80)?)).copied();
    piece.iter().flat_map(|byte| word(byte).unwrap_or(std::slice::from_ref(byte))).copied().collect()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut cluster = Cluster::new("a:4,b");
    let ranks = [0, 1, 4, 2].map(|rank| cluster.connect_pmi(rank));
    for (&rank, version) in ranks.iter().zip([1, 2, 1]) {
        cluster.exchange(rank, format!("cmd=init pmi_version={version} pmi_subversion=0\n").as_bytes());
    }
    let bystander = cluster.connect_pmix(0);
    cluster.exchange(bystander, &handshake(NAMESPACE, 3, "v3"));
    for (choices, piece) in pieces(input) {
        let text = spell(piece);
        let bytes = match choices >> 2 & 3 {
            0 => [b"cmd=", &text[..], b"\n"].concat(),
            1 => [format!("{:>6}cmd=", text.len() + 5).as_bytes(), &text, b";"].concat(),
            _ => text,
        };
        cluster.exchange(ranks[usize::from(choices & 3)], &bytes);
    }
    check_bystander(&mut cluster, bystander, 3);
});
