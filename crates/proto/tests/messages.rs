//! The bodies of frames, against damaged bytes.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rankrun_proto::{Bootstrap, Order, Report};
use wire::{decode, encode};

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_body_is_refused_or_is_another_report(at: prop::sample::Index, byte: u8) {
        let mut body = encode(&Report::Stalled(plan::RankSet::all(9), 3, Default::default())).to_vec();
        *at.get_mut(&mut body) = byte;
        if let Ok(report) = decode::<Report>(&body) {
            prop_assert!(decode::<Report>(&encode(&report)).is_ok());
        }
    }

    #[test]
    fn a_damaged_order_is_refused_or_reads_back(at: prop::sample::Index, byte: u8) {
        let mut body = encode(&Order::Inquire(plan::RankSet::all(9), 3, true)).to_vec();
        *at.get_mut(&mut body) = byte;
        if let Ok(order) = decode::<Order>(&body) {
            prop_assert_eq!(encode(&decode::<Order>(&encode(&order)).unwrap()), encode(&order));
        }
    }

    #[test]
    fn noise_is_no_bootstrap(noise: Vec<u8>) {
        prop_assert!(decode::<Bootstrap>(&noise).is_err());
    }
}
