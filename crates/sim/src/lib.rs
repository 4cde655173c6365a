//! Drives rankrun's real protocols and its real coordinator on modelled hosts, in virtual time.
//!
//! | Simulation | Asks |
//! |---|---|
//! | [`simulate`], which the binary runs | how long a launch and a fence take, at sizes that no test bed has |
//! | [`faults`], which the tests run | whether a job keeps its promises, whichever step of its life goes wrong |

mod agenda;
pub mod faults;
mod job;
mod scale;

pub use scale::{Counting, Model, Outcome, simulate};
