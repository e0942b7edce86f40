//! `NativePhoto`.

use ferrocaffe::vision::Photo;
use ferrocaffe_data::image::{ChannelOrder, PixelLayout};
use ferrocaffe_engine::error;
use jni::objects::{JByteArray, JByteBuffer, JIntArray, JObject, JString};
use jni::{Env, jni_sig, jni_str};

use crate::boundary::Failure;
use crate::convert::{FromJava, require};

/// The memory of a direct buffer, which must not outlive the call from Java that brought it.
struct Lent {
    address: *const u8,
    length: usize,
}

// SAFETY: it is plain memory, which is only read.
unsafe impl Send for Lent {}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: an argument of the call keeps the buffer alive. Java may change bytes, but none is an offset.
        unsafe { std::slice::from_raw_parts(self.address, self.length) }
    }
}

impl FromJava for Photo {
    type Raw<'local> = JObject<'local>;

    fn from_java<'local>(env: &mut Env<'local>, raw: JObject<'local>) -> Result<Self, Failure> {
        require(&raw, "a photo")?;
        let name = env.get_field(&raw, jni_str!("name"), jni_sig!("Ljava/lang/String;"))?.l()?;
        let array = env.get_field(&raw, jni_str!("array"), jni_sig!("[B"))?.l()?;
        let direct = env.get_field(&raw, jni_str!("direct"), jni_sig!("Ljava/nio/ByteBuffer;"))?.l()?;
        let layout = env.get_field(&raw, jni_str!("layout"), jni_sig!("[I"))?.l()?;
        let (name, array) = (env.cast_local::<JString>(name)?, env.cast_local::<JByteArray>(array)?);
        if layout.is_null() {
            let name = String::from_java(env, name)?;
            return Ok(match array.is_null() {
                true => Photo::File(name.into()),
                false => Photo::Encoded { bytes: Vec::from_java(env, array)?, name },
            });
        }
        let layout = env.cast_local::<JIntArray>(layout)?;
        let layout = match Vec::<usize>::from_java(env, layout)?[..] {
            [height, width, stride, order] if order < ChannelOrder::ALL.len() => {
                PixelLayout { height, width, stride, order: ChannelOrder::ALL[order] }
            }
            ref other => return Err(error!(InvalidArgument, "{other:?} is no layout of pixels").into()),
        };
        if direct.is_null() {
            return Ok(Photo::Raw { bytes: Box::new(Vec::<u8>::from_java(env, array)?), layout });
        }
        let direct = env.cast_local::<JByteBuffer>(direct)?;
        let (address, length) = (env.get_direct_buffer_address(&direct)?, env.get_direct_buffer_capacity(&direct)?);
        Ok(Photo::Raw { bytes: Box::new(Lent { address, length }), layout })
    }
}
