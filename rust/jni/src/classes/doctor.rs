//! The doctor, the cache and the class path's CUDA libraries: methods of `Services` and `Engine`.

use std::path::PathBuf;
use std::time::Duration;

use ferrocaffe::doctor::{self, Launcher, Options};
use ferrocaffe_engine::{Result, error, settings};
use jni::objects::{JObjectArray, JString, JValue};
use jni::{jni_sig, jni_str};

use crate::callback::{JavaObject, KeptByJava};
use crate::convert::{FromJava, Stateless};

fn launcher(command: Vec<String>, origin: String) -> Result<Launcher> {
    let (program, arguments) = command.split_first().ok_or_else(|| error!(Internal, "the probe has no command"))?;
    Ok(Launcher { program: program.into(), arguments: arguments.to_vec(), native_library: Some(origin) })
}

/// Calls `ClassPathLibraries.unpack`.
fn unpack(libraries: &JavaObject) -> Result<Vec<String>> {
    let cache = settings::cache_dir().unwrap_or_default();
    libraries.call(|env, this| {
        let (cache, signature) =
            (env.new_string(cache.to_string_lossy())?, jni_sig!("(Ljava/lang/String;)[Ljava/lang/String;"));
        let folders = env.call_method(this, jni_str!("unpack"), signature, &[JValue::Object(&cache)])?.l()?;
        let folders = env.cast_local::<JObjectArray<JString>>(folders)?;
        Vec::from_java(env, folders)
    })
}

natives! {
    "Engine":

    fn offerLibraries(_this: Stateless, libraries: KeptByJava) {
        settings::offer_bundled_libraries(move || {
            let warn = |cause: &_| log::warn!("The class path was not searched: {cause}");
            let folders = unpack(&libraries.0).inspect_err(warn);
            folders.unwrap_or_default().into_iter().map(PathBuf::from).collect()
        });
        Ok(())
    }
}

natives! {
    "Services":

    fn installProbe(_this: Stateless, command: Vec<String>, origin: String) {
        launcher(command, origin).map(Launcher::install)
    }

    fn examine(
        _this: Stateless, command: Vec<String>, origin: String, require_gpu: bool, full: bool, seed: i64, millis: i64
    ) -> Vec<String> {
        let (seed, time_limit) = (seed.cast_unsigned(), Duration::from_millis(millis.cast_unsigned()));
        let options = Options { require_gpu, full, seeds: seed..=seed, time_limit };
        let report = doctor::examine(&options, &launcher(command, origin)?, &mut |_| {});
        let problems = report.problems().map(|problem| {
            let remedy = problem.remedy.as_deref().unwrap_or_default();
            format!("{}: {}\nRemedy: {remedy}", problem.subject, problem.message)
        });
        Ok([report.to_string(), report.to_json()].into_iter().chain(problems).collect())
    }

    fn cacheInfo(_this: Stateless) -> Vec<String> {
        let Some((root, usage)) = doctor::cache_usage() else { return Ok(Vec::new()) };
        let entries: usize = usage.iter().map(|part| part.entries).sum();
        let bytes: u64 = usage.iter().map(|part| part.bytes).sum();
        Ok(vec![root.to_string_lossy().into_owned(), entries.to_string(), bytes.to_string()])
    }

    fn clearCache(_this: Stateless) -> i64 {
        doctor::clear_cache().map(u64::cast_signed)
    }
}
