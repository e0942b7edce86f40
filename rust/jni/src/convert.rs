//! How arguments and results cross. Arrays and strings are copied, so nothing here pins the Java heap.

use std::any::Any;
use std::sync::Arc;

use ferrocaffe_engine::memory::try_zeros;
use ferrocaffe_engine::{Error, error};
use ferrocaffe_proto::headroom;
use jni::objects::{
    JByteArray, JByteBuffer, JDoubleArray, JFieldID, JFloatArray, JIntArray, JLongArray, JObject, JObjectArray, JString,
};
use jni::signature::{JavaType, Primitive};
use jni::{Env, jni_sig, jni_str};
use once_cell::sync::OnceCell;

use crate::boundary::Failure;
use crate::handles::HANDLES;

type Converted<T> = Result<T, Failure>;

pub trait FromJava: Sized {
    type Raw<'local>;

    fn from_java<'local>(env: &mut Env<'local>, raw: Self::Raw<'local>) -> Converted<Self>;
}

pub trait IntoJava {
    type Raw<'local>: Default;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<Self::Raw<'local>>;
}

macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl FromJava for $type {
            type Raw<'local> = Self;

            fn from_java(_: &mut Env, raw: Self) -> Converted<Self> {
                Ok(raw)
            }
        }

        impl IntoJava for $type {
            type Raw<'local> = Self;

            fn into_java(self, _: &mut Env) -> Converted<Self> {
                Ok(self)
            }
        }
    )*};
}

unchanged!((), bool, i32, i64, f32, f64);

pub fn require(object: &JObject, what: &str) -> Result<(), Error> {
    if object.is_null() { Err(error!(InvalidArgument, "null was given for {what}")) } else { Ok(()) }
}

fn claim_for_list(length: usize) -> Result<headroom::Claim, Error> {
    Ok(headroom::claim(length * 128, length)?)
}

fn to_int(value: usize) -> Result<i32, Error> {
    value.try_into().map_err(|_| error!(Shape, "{value} is beyond the range of a Java int"))
}

/// An index, a count or a length.
impl FromJava for usize {
    type Raw<'local> = i32;

    fn from_java(_: &mut Env, raw: i32) -> Converted<Self> {
        Ok(raw.try_into().map_err(|_| error!(InvalidArgument, "an index or a count cannot be negative: {raw}"))?)
    }
}

impl IntoJava for usize {
    type Raw<'local> = i32;

    fn into_java(self, _: &mut Env) -> Converted<i32> {
        Ok(to_int(self)?)
    }
}

/// A shape.
impl FromJava for Vec<usize> {
    type Raw<'local> = JIntArray<'local>;

    fn from_java(env: &mut Env, raw: JIntArray) -> Converted<Self> {
        require(&raw, "a shape")?;
        let mut lengths = try_zeros(raw.len(env)?)?;
        raw.get_region(env, 0, &mut lengths)?;
        let axis = |&length: &i32| length.try_into().map_err(|_| error!(Shape, "an axis cannot have length {length}"));
        let _room = headroom::claim(4 * size_of_val(&lengths[..]), 1).map_err(Error::from)?;
        Ok(lengths.iter().map(axis).collect::<Result<_, _>>()?)
    }
}

impl IntoJava for Vec<usize> {
    type Raw<'local> = JIntArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JIntArray<'local>> {
        let values = self.into_iter().map(to_int).collect::<Result<Vec<_>, _>>()?;
        let array = JIntArray::new(env, values.len())?;
        array.set_region(env, 0, &values)?;
        Ok(array)
    }
}

impl FromJava for Vec<u8> {
    type Raw<'local> = JByteArray<'local>;

    fn from_java(env: &mut Env, raw: JByteArray) -> Converted<Self> {
        require(&raw, "an array of bytes")?;
        let mut bytes = try_zeros::<i8>(raw.len(env)?)?;
        raw.get_region(env, 0, &mut bytes)?;
        Ok(bytes.into_iter().map(i8::cast_unsigned).collect())
    }
}

impl IntoJava for Vec<u8> {
    type Raw<'local> = JByteArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JByteArray<'local>> {
        to_int(self.len()).map_err(|error| error.within("the message's size in bytes"))?;
        Ok(env.byte_array_from_slice(&self)?)
    }
}

impl FromJava for Vec<f32> {
    type Raw<'local> = JFloatArray<'local>;

    fn from_java(env: &mut Env, raw: JFloatArray) -> Converted<Self> {
        require(&raw, "an array of floats")?;
        let mut values = try_zeros(raw.len(env)?)?;
        raw.get_region(env, 0, &mut values)?;
        Ok(values)
    }
}

impl IntoJava for Vec<f32> {
    type Raw<'local> = JFloatArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JFloatArray<'local>> {
        let array = JFloatArray::new(env, self.len())?;
        array.set_region(env, 0, &self)?;
        Ok(array)
    }
}

/// An `Object[]` of a `double[]` and a `String[]`.
impl IntoJava for (Vec<f64>, Vec<String>) {
    type Raw<'local> = JObjectArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JObjectArray<'local>> {
        let numbers = JDoubleArray::new(env, self.0.len())?;
        numbers.set_region(env, 0, &self.0)?;
        let names = self.1.into_java(env)?;
        let both = JObjectArray::<JObject>::new(env, 2, &numbers)?;
        both.set_element(env, 1, &names)?;
        Ok(both)
    }
}

impl FromJava for String {
    type Raw<'local> = JString<'local>;

    fn from_java(env: &mut Env, raw: JString) -> Converted<Self> {
        require(&raw, "a name or a path")?;
        Ok(raw.try_to_string(env)?)
    }
}

impl FromJava for Option<String> {
    type Raw<'local> = JString<'local>;

    fn from_java(env: &mut Env, raw: JString) -> Converted<Self> {
        Ok((!raw.is_null()).then(|| raw.try_to_string(env)).transpose()?)
    }
}

impl IntoJava for String {
    type Raw<'local> = JString<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JString<'local>> {
        Ok(env.new_string(self)?)
    }
}

impl FromJava for Vec<String> {
    type Raw<'local> = JObjectArray<'local, JString<'local>>;

    fn from_java<'local>(env: &mut Env<'local>, raw: Self::Raw<'local>) -> Converted<Self> {
        require(&raw, "a list of names")?;
        let _room = claim_for_list(raw.len(env)?)?;
        let element = |env: &mut Env, index| raw.get_element(env, index).map(|name| String::from_java(env, name))?;
        (0..raw.len(env)?).map(|index| env.with_local_frame(1, |env| element(env, index))).collect()
    }
}

impl IntoJava for Vec<String> {
    type Raw<'local> = JObjectArray<'local, JString<'local>>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<Self::Raw<'local>> {
        let array = JObjectArray::<JString>::new(env, self.len(), JString::null())?;
        for (index, text) in self.into_iter().enumerate() {
            let string = env.new_string(text)?;
            array.set_element(env, index, &string)?;
            env.delete_local_ref(string);
        }
        Ok(array)
    }
}

/// The `this` of a class that has no state.
pub struct Stateless;

impl FromJava for Stateless {
    type Raw<'local> = JObject<'local>;

    fn from_java(_: &mut Env, _: JObject) -> Converted<Self> {
        Ok(Self)
    }
}

fn lookup<T: Any + Send + Sync>(env: &mut Env, handle: &JObject) -> Converted<Arc<T>> {
    static ID_FIELD: OnceCell<JFieldID> = OnceCell::new();
    require(handle, "an object")?;
    let field = ID_FIELD.get_or_try_init(|| {
        env.get_field_id(jni_str!("org/ferrocaffe/internal/Handle"), jni_str!("id"), jni_sig!("J"))
    })?;
    // SAFETY: the Java declarations give every such parameter a subclass of Handle, whose id is a long.
    let id = unsafe { env.get_field_unchecked(handle, *field, JavaType::Primitive(Primitive::Long)) }?.j()?;
    Ok(HANDLES.read().get(id)?)
}

/// The object of a `Handle`.
impl<T: Any + Send + Sync> FromJava for Arc<T> {
    type Raw<'local> = JObject<'local>;

    fn from_java(env: &mut Env, raw: JObject) -> Converted<Self> {
        lookup(env, &raw)
    }
}

impl<T: Any + Send + Sync> FromJava for Vec<Arc<T>> {
    type Raw<'local> = JObjectArray<'local>;

    fn from_java<'local>(env: &mut Env<'local>, raw: JObjectArray<'local>) -> Converted<Self> {
        require(&raw, "a list of objects")?;
        let _room = claim_for_list(raw.len(env)?)?;
        let element = |env: &mut Env, index| raw.get_element(env, index).map(|handle| lookup(env, &handle))?;
        (0..raw.len(env)?).map(|index| env.with_local_frame(2, |env| element(env, index))).collect()
    }
}

/// The id of a new entry of the handle table.
impl<T: Any + Send + Sync> IntoJava for Arc<T> {
    type Raw<'local> = i64;

    fn into_java(self, _: &mut Env) -> Converted<i64> {
        Ok(HANDLES.write().insert(self))
    }
}

/// A new id, or 0.
impl<T: Any + Send + Sync> IntoJava for Option<Arc<T>> {
    type Raw<'local> = i64;

    fn into_java(self, env: &mut Env) -> Converted<i64> {
        self.map_or(Ok(0), |object| object.into_java(env))
    }
}

impl<T: Any + Send + Sync> IntoJava for Vec<Arc<T>> {
    type Raw<'local> = JLongArray<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JLongArray<'local>> {
        // The array comes first: if it cannot be had, no entry is left without an owner.
        let array = JLongArray::new(env, self.len())?;
        let ids: Vec<i64> = self.into_iter().map(|object| HANDLES.write().insert(object)).collect();
        array.set_region(env, 0, &ids)?;
        Ok(array)
    }
}

/// The memory of a direct buffer.
pub struct DirectBuffer {
    address: *mut u8,
    length: usize,
}

impl DirectBuffer {
    /// # Safety
    /// Java must not use the buffer once the memory is gone.
    pub unsafe fn over<T>(address: *mut T, count: usize) -> Self {
        Self { address: address.cast(), length: count * size_of::<T>() }
    }

    pub fn address(&self) -> i64 {
        self.address as i64
    }
}

impl FromJava for DirectBuffer {
    type Raw<'local> = JByteBuffer<'local>;

    fn from_java(env: &mut Env, raw: JByteBuffer) -> Converted<Self> {
        require(&raw, "a buffer")?;
        Ok(Self { address: env.get_direct_buffer_address(&raw)?, length: env.get_direct_buffer_capacity(&raw)? })
    }
}

impl IntoJava for DirectBuffer {
    type Raw<'local> = JByteBuffer<'local>;

    fn into_java<'local>(self, env: &mut Env<'local>) -> Converted<JByteBuffer<'local>> {
        to_int(self.length)?;
        // SAFETY: the caller of `over` vouched for the memory.
        Ok(unsafe { env.new_direct_byte_buffer(self.address, self.length) }?)
    }
}
