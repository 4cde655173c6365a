//! Every way in which a job ends. `tests/soak-endings` repeats these.

mod hosts;
mod ranks;
mod signals;
mod teardown;
