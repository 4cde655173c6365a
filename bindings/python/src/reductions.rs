//! The `op` of a reduction: a name, or a Python function.

use collective::{DataType, Op};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyBytes, PyMemoryView, PyString};

use crate::elements::Elements;
use crate::errors::invalid;
use crate::waiting::combining;

/// What combines `elements` as `op` says. Without one, it is the sum.
#[inline]
pub fn op_for(op: Option<&Bound<'_, PyAny>>, elements: Elements) -> PyResult<Op> {
    let op = match (op, elements) {
        (None, _) => Op::Sum,
        (Some(function), Elements::Number(data_type)) if function.is_callable() => {
            return custom(function.clone().unbind(), data_type);
        }
        (Some(name), _) => name.cast::<PyString>()?.to_str()?.parse().map_err(invalid)?,
    };
    match (elements, op) {
        (Elements::Number(_), op) | (Elements::Complex(_), op @ (Op::Sum | Op::Average)) => Ok(op),
        // As in NumPy and PyTorch, where True + True is True.
        (Elements::Bool, Op::Sum) => Ok(Op::Max),
        (Elements::Bool, Op::Average) => Err(invalid("booleans have no average")),
        (Elements::Bool, op) => Ok(op),
        (Elements::Complex(_), op) => {
            Err(invalid(format!("complex numbers have a sum and an average, but no {op}")))
        }
        (Elements::Opaque(_), _) => Err(invalid(
            "these elements cannot be combined\n  help: use integers, or floats of 16 to 64 bits, in native byte order",
        )),
    }
}

/// The function gets copies, since it could keep a view beyond the call.
fn custom(function: Py<PyAny>, data_type: DataType) -> PyResult<Op> {
    use DataType::*;
    let codes =
        [(I8, "b"), (I16, "h"), (I32, "i"), (I64, "q"), (U8, "B"), (U16, "H"), (U32, "I"), (U64, "Q")];
    let code = codes.into_iter().chain([(F32, "f"), (F64, "d")]).find(|&(known, _)| known == data_type);
    let (_, code) =
        code.ok_or_else(|| invalid(format!("a memoryview cannot show {data_type} to a function")))?;
    Ok(Op::custom_bytes(data_type, move |left, right| {
        let combined = combining(|py| {
            let view = |bytes: &Bound<'_, PyAny>| {
                Ok::<_, PyErr>(PyMemoryView::from(bytes)?.call_method1("cast", (code,))?.unbind())
            };
            let result = PyByteArray::new(py, left);
            function.call1(py, (view(&result)?, view(&PyBytes::new(py, right))?))?;
            Ok(result.to_vec())
        });
        match combined {
            Ok(result) if result.len() == left.len() => left.copy_from_slice(&result),
            // The one way for an operation to fail its collective. Unlike a panic, it prints nothing.
            _ => std::panic::resume_unwind(Box::new(())),
        }
    }))
}
