//! The opening of a link, with the input as damage on its way: nothing that was changed is accepted.

#![no_main]

use wire::{DaemonId, Epoch, Identity, JobKey};

/// Spends the start of `damage` on `bytes`, and says whether they are still the same.
fn transmit(bytes: &mut [u8], damage: &mut &[u8]) -> bool {
    let spent;
    (spent, *damage) = damage.split_at(bytes.len().min(damage.len()));
    bytes.iter_mut().zip(spent).for_each(|(byte, flips)| *byte ^= flips);
    spent.iter().all(|&flips| flips == 0)
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((&stage, mut damage)) = input.split_first() else { return };
    let plain = damage;
    let mut intact = |at: u8, bytes: &mut [u8]| at < stage % 4 || transmit(bytes, &mut damage);
    let daemon = |id| Identity { daemon: DaemonId(id), epoch: Epoch(0), key: JobKey([7; 32]) };

    let (mut greeting, caller) = daemon(2).call(DaemonId(1)).unwrap();
    if !intact(0, &mut greeting) {
        return assert!(daemon(1).answer(&greeting).is_err());
    }
    let (_, mut answer, mut receiver) = daemon(1).answer(&greeting).unwrap();
    if !intact(1, &mut answer) {
        return assert!(caller.finish(&answer).is_err());
    }
    let (mut sender, mut records) = (caller.finish(&answer).unwrap(), Vec::new());
    plain.chunks(100).for_each(|piece| sender.seal(piece, &mut records).unwrap());
    let is_intact = intact(2, &mut records);
    let opened = receiver.open(&mut records).ok();
    assert_eq!(opened.is_some_and(|opened| opened.sealed == records.len()), is_intact);
    let opened = &records[..opened.map_or(0, |opened| opened.plain)];
    assert!(if is_intact { opened == plain } else { plain.starts_with(opened) });
});
