//! The hosts that the steps of a job script share.
//!
//! To the rest of rankrun, a script is a job: rank 0 is the script, and each further rank an *agent*, one on each host. A
//! *step* is a job inside that one. Its launcher is the script's child, and agents fork its daemons. So all that steps
//! know is in their processes and in the pool's [`Directory`], and an image of the outer job holds it.

mod directory;
mod fit;
mod gate;
mod ledger;
mod request;
mod steps;

pub use directory::{Directory, Pool, SUBMITTERS, VARIABLE, batch_job};
pub use fit::{Fit, Wanted};
pub use gate::{Gate, Hold};
pub use ledger::{Ledger, Shares};
pub use request::{AGENT_FLAG, DaemonRequest, soft_limits};
pub use steps::Listing;
