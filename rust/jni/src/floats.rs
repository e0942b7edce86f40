//! Uploads a Java array or a direct buffer from where it lies.

use ferrocaffe::Upload;
use ferrocaffe_engine::error;
use jni::Env;
use jni::elements::ReleaseMode;
use jni::objects::{JByteBuffer, JFloatArray, JObject};

use crate::boundary::Failure;
use crate::convert::require;
use crate::stack::on_engine_stack;

/// Writes the floats from `start` on, of a `float[]` or of a direct `FloatBuffer` in the native order. Returns whether it
/// did, which it cannot if they are not aligned.
pub fn upload(env: &mut Env, upload: &Upload, values: &JObject, start: usize) -> Result<bool, Failure> {
    require(values, "the values")?;
    let count = upload.count();
    let write = |all: &[f32]| {
        let part = all.get(start..start + count).ok_or_else(|| error!(Shape, "there are fewer than {count} values"))?;
        on_engine_stack(|| upload.write(&[part])).map(|()| true)
    };
    if let Ok(array) = env.as_cast::<JFloatArray>(values) {
        // SAFETY: the elements are only read, and an upload makes no JNI call. The collector waits for that one copy.
        return Ok(write(&unsafe { array.get_elements_critical(env, ReleaseMode::NoCopyBack)? })?);
    }
    // SAFETY: both functions take any buffer, and fail for other objects. They count in its own elements.
    let buffer = unsafe { JByteBuffer::from_raw(env, values.as_raw()) };
    let (address, length) = (env.get_direct_buffer_address(&buffer)?, env.get_direct_buffer_capacity(&buffer)?);
    if !address.cast::<f32>().is_aligned() {
        return Ok(false);
    }
    // SAFETY: an argument of the call keeps the buffer alive. Java may change values, but none is an offset.
    Ok(write(unsafe { std::slice::from_raw_parts(address.cast(), length) })?)
}
