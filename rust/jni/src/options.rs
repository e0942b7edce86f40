//! Devices and `NativeOptions` as Java has them.

use ferrocaffe_engine::{Device, NetOptions, Result, error};
use jni::objects::{JObject, JString};
use jni::{Env, jni_sig, jni_str};

use crate::boundary::Failure;
use crate::convert::{FromJava, require};

/// `Engine.CPU`. A GPU's code is its index.
const CPU: i32 = -1;
/// `NativeOptions.ANY_DEVICE`.
const ANY_DEVICE: i32 = -2;

pub fn device_code(device: Device) -> i32 {
    match device {
        Device::Cpu => CPU,
        Device::Gpu(ordinal) => ordinal as i32,
    }
}

pub fn device_from(code: i32) -> Result<Device> {
    match code {
        CPU => Ok(Device::Cpu),
        _ => code.try_into().map(Device::Gpu).map_err(|_| error!(InvalidArgument, "there is no device {code}")),
    }
}

pub struct NativeOptions {
    device: Option<Device>,
    /// 0 stands for the shared pool.
    threads: usize,
    precision: Option<String>,
}

impl NativeOptions {
    /// Starts the net's own threads, if it is to have any.
    pub fn open(self) -> Result<NetOptions> {
        Ok(NetOptions {
            device: self.device,
            precision: self.precision.map(|name| name.to_lowercase().parse()).transpose()?,
            backend: (self.threads > 0).then(|| ferrocaffe::cpu_with_threads(self.threads)).transpose()?,
        })
    }
}

impl FromJava for NativeOptions {
    type Raw<'local> = JObject<'local>;

    fn from_java<'local>(env: &mut Env<'local>, raw: JObject<'local>) -> Result<Self, Failure> {
        require(&raw, "the options")?;
        let device = env.get_field(&raw, jni_str!("device"), jni_sig!("I"))?.i()?;
        let threads = env.get_field(&raw, jni_str!("threads"), jni_sig!("I"))?.i()?;
        let precision = env.get_field(&raw, jni_str!("precision"), jni_sig!("Ljava/lang/String;"))?.l()?;
        let precision = env.cast_local::<JString>(precision)?;
        Ok(Self {
            device: (device != ANY_DEVICE).then(|| device_from(device)).transpose()?,
            threads: usize::from_java(env, threads)?,
            precision: Option::from_java(env, precision)?,
        })
    }
}
