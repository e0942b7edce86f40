//! The descriptors by which Hopper's tensor memory accelerator copies tiles.

use std::ffi::c_void;

use cudarc::driver::sys::{self, CUtensorMapDataType as DataType};
use ferrocaffe_engine::ir::DType;
use ferrocaffe_engine::{Address, Result};

use super::call;
use crate::kernels::TensorMap;

pub(crate) fn encode_tensor_map(start: Address, map: &TensorMap) -> Result<Vec<u8>> {
    use sys::CUtensorMapSwizzle::*;
    let TensorMap { dtype, rounds, is_swizzled, sizes, pitch, tile, steps, .. } = *map;
    let data_type = match dtype {
        DType::Bf16 => DataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
        DType::F16 => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
        _ if rounds => DataType::CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
        _ => DataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
    };
    let swizzle = if is_swizzled { CU_TENSOR_MAP_SWIZZLE_128B } else { CU_TENSOR_MAP_SWIZZLE_NONE };
    let strides = [1, sizes[1], sizes[1] * sizes[2]].map(|rows| (rows * pitch * dtype.bytes()) as u64);
    let tile: [u32; 4] = std::array::from_fn(|axis| (tile[axis] * steps[axis]) as u32);
    let (sizes, steps) = (sizes.map(|size| size as u64), steps.map(|step| step as u32));
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: the pointers are to locals of four axes, and the array itself is not touched.
    unsafe {
        call!(cuTensorMapEncodeTiled(
            &mut map,
            data_type,
            4,
            start as *mut c_void,
            sizes.as_ptr(),
            strides.as_ptr(),
            tile.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        ))?;
    }
    Ok(map.opaque.iter().flat_map(|word| word.to_ne_bytes()).collect())
}
