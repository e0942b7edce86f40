//! The OpenCL driver: statuses as errors, and owning types that never panic when dropped.
//!
//! Calls go through the function table of `cl3`, the layer under `opencl3`, whose own loader knows only one file name.

mod objects;
mod start;

use std::ffi::c_void;
use std::ptr;

use cl3::error_codes::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_SUCCESS, error_text,
};
use ferrocaffe_engine::{Error, ErrorKind, Result, error};
pub(crate) use objects::{Context, Kernel, Mem, Program, Queue};
pub(crate) use start::{DeviceInfo, PATH_SETTING, devices, inspect};

/// The functions of a loaded library. They take raw pointers, and are unsafe although the table does not say so.
type Api = &'static cl3::OpenCl;

/// Calls a function that returns a status.
macro_rules! call {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::driver::check($api.$function($($argument),*), stringify!($function))
    };
}

/// Calls a function that returns an object, and whose last parameter takes the status.
macro_rules! create {
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let mut status = cl3::error_codes::CL_INVALID_VALUE;
        let object = $api.$function($($argument,)* &raw mut status);
        $crate::driver::check(object.map(|_| status), stringify!($function)).map(|()| object.unwrap_or_default())
    }};
}
use {call, create};

/// `None` is the answer for a function that the library lacks.
fn check(status: Option<i32>, function: &str) -> Result<()> {
    let kind = match status {
        Some(CL_SUCCESS) => return Ok(()),
        Some(CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY | CL_INVALID_BUFFER_SIZE) => {
            ErrorKind::OutOfMemory
        }
        _ => ErrorKind::Device,
    };
    let status =
        status.ok_or_else(|| error!(Device, "the OpenCL library has no function {function}; it is too old"))?;
    Err(Error::new(kind, format!("{function} failed with {} ({status})", error_text(status))))
}

/// The answer of one of the `clGet...Info` functions, which are asked for its size and then for it.
fn query(ask: impl Fn(usize, *mut c_void, *mut usize) -> Result<()>) -> Result<Vec<u8>> {
    let mut size = 0;
    ask(0, ptr::null_mut(), &raw mut size)?;
    // Words, because a driver may store whole numbers through the pointer.
    let mut words = vec![0_u64; size.div_ceil(size_of::<u64>())];
    if size > 0 {
        ask(size, words.as_mut_ptr().cast(), ptr::null_mut())?;
    }
    Ok(words.into_iter().flat_map(u64::to_ne_bytes).take(size).collect())
}

/// The first number of an answer. All our platforms are little-endian.
fn number(answer: Vec<u8>) -> usize {
    answer.iter().take(size_of::<usize>()).rfold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn text(answer: Vec<u8>) -> String {
    String::from_utf8_lossy(&answer).trim_matches(|letter: char| letter == '\0' || letter.is_whitespace()).to_owned()
}
