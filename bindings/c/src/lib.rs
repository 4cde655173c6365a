//! The C library: a thin layer over `store`, `collective` and `client`.
//!
//! `include/rankrun.h` is made from this source, comments and all, by `tests/header.rs`.
//!
//! # Safety
//!
//! The header opens with the contract for all pointers: each is null, or valid for what its function does with it,
//! and for as long. Where a reference or a `Box` can say that, the signature does. The functions that take raw
//! pointers are `unsafe`, and their blocks cite *the contract*.

#![allow(non_camel_case_types, reason = "these are the names that C sees")]
#![allow(clippy::missing_safety_doc, reason = "one contract covers all functions")]

pub mod arguments;
mod arrays;
pub mod status;

pub mod stores;

pub mod context;
pub mod reductions;

pub mod collectives;
pub mod transfers;

pub mod job;
pub mod messages;

pub mod hooks;
pub mod losses;
