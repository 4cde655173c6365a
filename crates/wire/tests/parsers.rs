//! Frames, contacts and the handshake, against well-formed and hostile bytes.

use proptest::collection::{btree_set, vec};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_wire::*;

fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

prop_compose! {
    fn frame()(
        kind in prop::sample::select(vec![Kind::Message, Kind::Registered, Kind::Heartbeat, Kind::Fallback]),
        (epoch, sender, sequence, tag, bulk, excluding) in any::<(u32, u32, u64, u16, bool, bool)>(),
        listed in btree_set(any::<u32>(), 0..5),
        body in vec(any::<u8>(), 0..40),
        payload in vec(any::<u8>(), 0..200),
    ) -> Frame {
        let listed = listed.into_iter().map(DaemonId).collect();
        let audience = if excluding { Audience::AllBut(listed) } else { Audience::Only(listed) };
        let lane = if bulk { Lane::Bulk } else { Lane::Control };
        let message = Message { tag: Tag(tag), lane, body: body.into(), payload: payload.into() };
        Frame { kind, epoch: Epoch(epoch), sender: DaemonId(sender), sequence, audience, message }
    }
}

fn decode_all(bytes: &[u8], piece: usize) -> Result<Vec<Frame>, Error> {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in bytes.chunks(piece) {
        decoder.buffer().extend_from_slice(piece);
        while let Some(frame) = decoder.next_frame()? {
            frames.push(frame);
        }
    }
    Ok(frames)
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn frames_survive_any_splitting(frames in vec(frame(), 0..5), piece in 1..100usize) {
        let bytes: Vec<u8> = frames.iter().flat_map(Frame::to_vec).collect();
        prop_assert_eq!(decode_all(&bytes, piece).unwrap(), frames);
    }

    #[test]
    fn a_damaged_frame_never_yields_more_than_was_sent(frame in frame(), at: prop::sample::Index, byte: u8) {
        let mut bytes = frame.to_vec();
        *at.get_mut(&mut bytes) = byte;
        let decoded = decode_all(&bytes, 7).unwrap_or_default();
        prop_assert!(decoded.iter().map(|frame| frame.to_vec().len()).sum::<usize>() <= bytes.len());
    }

    #[test]
    fn a_damaged_greeting_or_answer_is_refused(at: prop::sample::Index, flips in 1..=u8::MAX) {
        let (mut greeting, caller) = identity(2, 0, 7).call(DaemonId(1)).unwrap();
        let (_, mut answer, _) = identity(1, 0, 7).answer(&greeting).unwrap();
        *at.get_mut(&mut greeting) ^= flips;
        *at.get_mut(&mut answer) ^= flips;
        prop_assert!(identity(1, 0, 7).answer(&greeting).is_err());
        prop_assert!(caller.finish(&answer).is_err());
    }

    #[test]
    fn nothing_of_a_damaged_record_opens(plain: Vec<u8>, at: prop::sample::Index, flips in 1..=u8::MAX) {
        let (mut caller, mut callee) = link();
        let mut record = sealed(&mut caller, &plain);
        *at.get_mut(&mut record) ^= flips;
        prop_assert_eq!(callee.open(&mut record).unwrap_or_default(), Opened::default());
    }

    #[test]
    fn sealed_frames_survive_any_records_and_any_reads(
        frames in vec(frame(), 0..5),
        (record, read, ahead) in (1..400usize, 1..600usize, 1..100usize),
    ) {
        let ((mut caller, mut callee), mut decoder, mut decoded) = (link(), Decoder::default(), Vec::new());
        let plain: Vec<u8> = frames.iter().flat_map(Frame::to_vec).collect();
        let records: Vec<u8> = plain.chunks(record).flat_map(|plain| sealed(&mut caller, plain)).collect();
        for piece in records.chunks(read) {
            decoder.make_room(ahead);
            prop_assert!(decoder.buffer().capacity() > decoder.buffer().len());
            decoder.buffer().extend_from_slice(piece);
            decoder.open(piece.len(), &mut callee).unwrap();
            decoded.extend(std::iter::from_fn(|| decoder.next_frame().unwrap()));
        }
        prop_assert_eq!(decoded, frames);
    }

    #[test]
    fn a_contact_reads_back(daemon: u32, addresses in vec(any::<(std::net::IpAddr, u16)>(), 0..40)) {
        let contact = Contact::new(DaemonId(daemon), addresses.into_iter().map(Into::into));
        prop_assert_eq!(contact.to_string().parse::<Contact>().unwrap(), contact);
    }

    #[test]
    fn text_that_parses_as_a_contact_is_stable(text in r"rankrun://[0-9x]{0,3}@?([0-9.:\[\],]{0,12}|1\.2\.3\.4:5,?){0,3}") {
        if let Ok(contact) = text.parse::<Contact>() {
            prop_assert_eq!(contact.to_string().parse::<Contact>().unwrap(), contact);
        }
    }
}

#[test]
fn a_bad_header_is_refused_before_its_body_comes() {
    let good = Frame::new(Epoch(0), DaemonId(1), Audience::ALL, Message::default()).to_vec();
    let with = |at: usize, bytes: &[u8]| {
        let mut frame = good.clone();
        frame[at..at + bytes.len()].copy_from_slice(bytes);
        decode_all(&frame, 64).unwrap_err()
    };
    assert!(matches!(with(0, b"GET "), Error::Malformed(_)));
    assert!(matches!(with(4, &[2, 0]), Error::Version(2)));
    for length_field in [28, 32, 36] {
        assert!(matches!(with(length_field, &[0xff; 4]), Error::Oversized(_)));
    }
}

fn identity(daemon: u32, epoch: u32, key: u8) -> Identity {
    Identity { daemon: DaemonId(daemon), epoch: Epoch(epoch), key: JobKey([key; 32]) }
}

fn link() -> (Cipher, Cipher) {
    let (greeting, caller) = identity(2, 0, 7).call(DaemonId(1)).unwrap();
    let (who, answer, callee) = identity(1, 0, 7).answer(&greeting).unwrap();
    assert_eq!(who, DaemonId(2));
    (caller.finish(&answer).unwrap(), callee)
}

fn sealed(cipher: &mut Cipher, plain: &[u8]) -> Vec<u8> {
    let mut record = Vec::new();
    cipher.seal(plain, &mut record).unwrap();
    record
}

#[test]
fn a_link_hides_its_bytes_and_opens_whole_records_only() {
    let (mut caller, mut callee) = link();
    let (mut first, mut second) = (sealed(&mut caller, b"a secret"), sealed(&mut caller, &[1; MAX_RECORD]));
    assert!(!first.windows(6).any(|window| window == b"secret"));
    let mut bytes = [&first[..], &second[..second.len() - 1]].concat();
    assert_eq!(callee.open(&mut bytes).unwrap(), Opened { sealed: first.len(), plain: 8 });
    assert!(bytes.starts_with(b"a secret") && second.starts_with(&bytes[first.len()..]));
    let whole = Opened { sealed: MAX_RECORD + SEAL_BYTES, plain: MAX_RECORD };
    assert_eq!(callee.open(&mut second).unwrap(), whole);
    assert!(callee.open(&mut first).is_err(), "a repeated record opened");
}

#[test]
fn only_the_called_daemon_of_this_attempt_at_this_job_answers() {
    let (greeting, _) = identity(2, 0, 7).call(DaemonId(1)).unwrap();
    for wrong in [identity(3, 0, 7), identity(1, 1, 7), identity(1, 0, 8)] {
        assert!(matches!(wrong.answer(&greeting), Err(Error::Stranger)));
    }
}

#[test]
fn a_replayed_conversation_does_not_open() {
    let (greeting, caller) = identity(2, 0, 7).call(DaemonId(1)).unwrap();
    let (_, answer, _) = identity(1, 0, 7).answer(&greeting).unwrap();
    let mut first_record = sealed(&mut caller.finish(&answer).unwrap(), b"");
    let (_, _, mut replayed_to) = identity(1, 0, 7).answer(&greeting).unwrap();
    assert!(replayed_to.open(&mut first_record).is_err());
}
