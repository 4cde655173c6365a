//! The keywords with which a context is made.

use std::time::Duration;

use collective::{Interrupt, Options};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::waiting::{is_interrupted, period};

pub fn settings(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Options> {
    let mut options = Options { interrupt: Some(Interrupt::new(is_interrupted)), ..Options::default() };
    for (name, value) in keywords.into_iter().flatten() {
        match name.extract()? {
            "timeout" => options.timeout = period(value.extract()?)?.unwrap_or(Duration::MAX),
            "device" => options.device = value.extract::<Option<_>>()?.or(options.device),
            "lazy" => options.lazy = value.extract()?,
            "base" => options.base = value.extract()?,
            "memory_domain" => options.memory_domain = value.extract()?,
            "backlog" => options.backlog = value.extract()?,
            name => return Err(PyTypeError::new_err(format!("a context has no option called {name:?}"))),
        }
    }
    Ok(options)
}
