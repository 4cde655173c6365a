//! Finds what a type drops or changes of a record that it reads, by writing the record again.
//!
//! Decoding alone proves little: a field that has been renamed is ignored, and an `Option` then reads as `None`.

use rmpv::Value;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::parse;

pub fn check<T: DeserializeOwned + Serialize>(stored: &[u8]) -> Result<(), String> {
    let value: T = rmp_serde::from_slice(stored).map_err(|error| format!("it cannot be decoded: {error}"))?;
    compare(&parse(stored), &parse(&rmp_serde::to_vec_named(&value).unwrap()))
}

/// An error starts with the path to the first difference.
fn compare(stored: &Value, again: &Value) -> Result<(), String> {
    match (stored, again) {
        (Value::Map(stored), Value::Map(again)) => stored.iter().try_for_each(|(key, value)| {
            let found = again.iter().find(|(other, _)| compare(key, other).is_ok());
            let outcome = found.map_or(Err(" is dropped".into()), |(_, other)| compare(value, other));
            outcome.map_err(|rest| format!(".{}{rest}", key.as_str().map_or(key.to_string(), Into::into)))
        }),
        (Value::Array(stored), Value::Array(again)) if stored.len() == again.len() => (0..stored.len())
            .try_for_each(|at| compare(&stored[at], &again[at]).map_err(|rest| format!("[{at}]{rest}"))),
        _ if stored == again => Ok(()),
        _ => Err(format!(" was {:.200}, and has become {:.200}", stored.to_string(), again.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Old {
        limit: Option<f64>,
    }

    fn read_as<T: DeserializeOwned + Serialize>() -> Result<(), String> {
        check::<Vec<T>>(&rmp_serde::to_vec_named(&[Old { limit: Some(0.1) }]).unwrap())
    }

    #[test]
    fn a_type_may_gain_a_field_that_has_a_default() {
        #[derive(Serialize, Deserialize)]
        struct Grown {
            #[serde(default)]
            extra: u8,
            limit: Option<f64>,
        }
        assert_eq!(read_as::<Grown>(), Ok(()));
    }

    #[test]
    fn a_renamed_field_and_a_changed_value_are_named_though_both_decode() {
        #[derive(Serialize, Deserialize)]
        struct Renamed {
            timeout: Option<f64>,
        }
        #[derive(Serialize, Deserialize)]
        struct Narrowed {
            limit: Option<f32>,
        }
        assert_eq!(read_as::<Renamed>().unwrap_err(), "[0].limit is dropped");
        assert!(read_as::<Narrowed>().unwrap_err().starts_with("[0].limit was 0.1, and has become"));
    }
}
