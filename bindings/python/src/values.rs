//! Python's plain values as MessagePack, which Rust's serde reads too. Decoding runs no code.

use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyByteArray, PyBytes, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};
use rmpv::Value;

use crate::errors::invalid;

/// How deeply lists and dicts may nest. It also stops one that holds itself.
const MAX_DEPTH: usize = 64;

pub fn encode(object: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    let mut bytes = Vec::new();
    rmpv::encode::write_value(&mut bytes, &to_value(object, MAX_DEPTH)?).map_err(invalid)?;
    Ok(bytes)
}

pub fn decode<'py>(py: Python<'py>, mut bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // The decoder counts each level twice, and a string thrice.
    match rmpv::decode::read_value_with_max_depth(&mut bytes, 2 * MAX_DEPTH + 3) {
        Ok(value) if bytes.is_empty() => to_object(py, value, false),
        _ => Err(not_a_value()),
    }
}

fn to_value(object: &Bound<'_, PyAny>, depth: usize) -> PyResult<Value> {
    let inner = |object: &Bound<'_, PyAny>| match depth {
        0 => Err(invalid(format!("the value is nested more than {MAX_DEPTH} deep"))),
        _ => to_value(object, depth - 1),
    };
    Ok(if object.is_none() {
        Value::Nil
    } else if let Ok(truth) = object.cast::<PyBool>() {
        truth.is_true().into()
    } else if object.is_instance_of::<PyInt>() {
        let number =
            object.extract::<i64>().map(Value::from).or_else(|_| object.extract::<u64>().map(Value::from));
        number.map_err(|_| invalid("an integer in a value has at most 64 bits"))?
    } else if let Ok(number) = object.cast::<PyFloat>() {
        number.value().into()
    } else if let Ok(text) = object.cast::<PyString>() {
        text.to_str()?.into()
    } else if let Ok(bytes) = object.cast::<PyBytes>() {
        bytes.as_bytes().into()
    } else if let Ok(bytes) = object.cast::<PyByteArray>() {
        bytes.to_vec().into()
    } else if object.is_instance_of::<PyList>() || object.is_instance_of::<PyTuple>() {
        Value::Array(object.try_iter()?.map(|item| inner(&item?)).collect::<PyResult<_>>()?)
    } else if let Ok(dict) = object.cast::<PyDict>() {
        let pairs = dict.copy()?.into_iter().map(|(key, item)| Ok((inner(&key)?, inner(&item)?)));
        Value::Map(pairs.collect::<PyResult<_>>()?)
    } else {
        return Err(invalid(format!(
            "a value cannot hold a {}\n  help: use None, bool, int, float, str, bytes, list, tuple and dict, or send bytes",
            object.get_type().name()?
        )));
    })
}

/// An array becomes a list, or in a dict's key a tuple.
fn to_object(py: Python<'_>, value: Value, is_key: bool) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::Nil => Ok(py.None().into_bound(py)),
        Value::Boolean(truth) => truth.into_bound_py_any(py),
        Value::Integer(number) => {
            number.as_i64().map(i128::from).or(number.as_u64().map(i128::from)).into_bound_py_any(py)
        }
        Value::F32(number) => number.into_bound_py_any(py),
        Value::F64(number) => number.into_bound_py_any(py),
        Value::String(text) => text.as_str().ok_or_else(not_a_value)?.into_bound_py_any(py),
        Value::Binary(bytes) => bytes.into_bound_py_any(py),
        Value::Array(items) => {
            let items =
                items.into_iter().map(|item| to_object(py, item, is_key)).collect::<PyResult<Vec<_>>>()?;
            if is_key { PyTuple::new(py, items).map(Bound::into_any) } else { items.into_bound_py_any(py) }
        }
        Value::Map(pairs) if !is_key => {
            let dict = PyDict::new(py);
            for (key, item) in pairs {
                dict.set_item(to_object(py, key, true)?, to_object(py, item, false)?)?;
            }
            Ok(dict.into_any())
        }
        Value::Map(_) | Value::Ext(..) => Err(not_a_value()),
    }
}

fn not_a_value() -> PyErr {
    invalid("the message does not hold a value\n  help: send it with send_value, or read its data")
}
