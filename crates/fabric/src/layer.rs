//! The provider, as it runs in a rank.
//!
//! | Modules | Their job |
//! |---|---|
//! | `provider`, `calls` | What libfabric and MPI call |
//! | `service` | The thread that obeys the keeper |
//! | `process` | All state, under one lock |
//! | `endpoint` | What must outlive the device: peers, posted receives, held messages |
//! | `network`, `library` | The real provider, in a private copy of libfabric |
//! | `completions`, `regions`, `atomic`, `packet`, `name`, `buffer`, `abi` | Plain values |

mod abi;
mod atomic;
mod buffer;
mod calls;
mod completions;
mod endpoint;
mod library;
mod name;
mod network;
mod packet;
mod process;
mod provider;
mod regions;
mod service;

pub use provider::fi_prov_ini;
