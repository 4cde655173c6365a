//! Finds the memory of a PyTorch tensor, which has no buffer protocol, through its Python attributes.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyDict;

use crate::elements::Elements;
use crate::errors::invalid;

struct Torch {
    tensor: Py<PyAny>,
    /// Each dtype is one object.
    dtypes: Vec<(Py<PyAny>, Elements)>,
}

impl Torch {
    /// `None` unless the program has imported it.
    #[inline]
    fn get(py: Python<'_>) -> PyResult<Option<&'static Self>> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let module = py.import("sys")?.getattr("modules")?.cast_into::<PyDict>()?.get_item("torch")?;
        module.map(|module| TORCH.get_or_try_init(py, || Self::of(&module))).transpose()
    }

    fn of(module: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (class, mut dtypes) = (module.getattr("dtype")?, Vec::new());
        for dtype in module.getattr("__dict__")?.cast_into::<PyDict>()?.values() {
            if dtype.get_type().is(&class) {
                let (name, size) = (dtype.to_string(), dtype.getattr("itemsize")?.extract()?);
                dtypes.push((dtype.unbind(), Elements::of_name(name.trim_start_matches("torch."), size)));
            }
        }
        Ok(Self { tensor: module.getattr("Tensor")?.unbind(), dtypes })
    }
}

/// The address, the bytes and the elements of `object`, if it is a tensor.
#[inline]
pub fn memory_of(object: &Bound<'_, PyAny>) -> PyResult<Option<(usize, usize, Elements)>> {
    let py = object.py();
    let Some(torch) = Torch::get(py)? else { return Ok(None) };
    if !object.is_instance(torch.tensor.bind(py))? {
        return Ok(None);
    }
    let holds = |name| object.call_method0(name)?.is_truthy();
    if !object.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
        let device = object.getattr("device")?;
        return Err(invalid(format!(
            "the tensor is on {device}, and rankrun is for CPUs\n  help: use .cpu()"
        )));
    }
    let dtype = object.getattr(intern!(py, "dtype"))?;
    let known = torch.dtypes.iter().find(|(known, _)| dtype.is(known));
    let &(_, elements) = known.ok_or_else(|| invalid(format!("rankrun does not know {dtype}")))?;
    if !holds(intern!(py, "is_contiguous"))?
        || holds(intern!(py, "is_neg"))?
        || matches!(elements, Elements::Complex(_)) && holds(intern!(py, "is_conj"))?
    {
        return Err(invalid(
            "the tensor's memory is not its elements in order\n  help: use .clone(memory_format=torch.contiguous_format)",
        ));
    }
    let address = object.call_method0(intern!(py, "data_ptr"))?.extract()?;
    match object.getattr(intern!(py, "nbytes"))?.extract()? {
        1.. if address == 0 => {
            Err(invalid("the tensor has no memory of its own\n  help: use a plain tensor"))
        }
        length => Ok(Some((address, length, elements))),
    }
}
