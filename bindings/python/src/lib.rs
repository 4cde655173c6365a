//! `rankrun._native`: a thin layer over `store`, `collective` and `client`.
//!
//! Whatever may wait runs without the GIL. The comments of classes and methods are their docstrings, and
//! `rankrun/_native.pyi` has their types.

#![cfg(feature = "extension")]

mod arguments;
mod buffer;
mod context;
mod elements;
mod errors;
mod hooks;
mod job;
mod messages;
mod options;
mod pending;
mod reductions;
mod stores;
mod tensor;
mod values;
mod waiting;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name for it")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::{
        context::Context,
        hooks::{Loss, Sequel},
        job::{Job, Stall},
        messages::{Message, Receiver, Sending},
        pending::{Request, Transfer},
        stores::Store,
    };

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::waiting::close_at_exit(module)
    }
}
