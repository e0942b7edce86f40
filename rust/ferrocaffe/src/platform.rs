//! Where the operating systems differ: facts about the host, and how a process ends.

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// Those of the features that decide which kernels run that the processor has.
pub fn processor_features() -> Vec<&'static str> {
    #[cfg(target_arch = "x86_64")]
    let features = [
        ("sse4_2", is_x86_feature_detected!("sse4.2")),
        ("avx", is_x86_feature_detected!("avx")),
        ("avx2", is_x86_feature_detected!("avx2")),
        ("fma", is_x86_feature_detected!("fma")),
        ("avx512f", is_x86_feature_detected!("avx512f")),
        ("avx512bw", is_x86_feature_detected!("avx512bw")),
        ("avx512dq", is_x86_feature_detected!("avx512dq")),
        ("avx512vl", is_x86_feature_detected!("avx512vl")),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let features = [("neon", cfg!(target_feature = "neon"))];
    features.into_iter().filter_map(|(name, is_present)| is_present.then_some(name)).collect()
}

#[cfg(unix)]
mod unix {
    use std::ffi::CStr;
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    /// A value from a file of `name: value` lines in `/proc`.
    fn system_fact(file: &str, name: &str) -> Option<String> {
        let text = std::fs::read_to_string(file).ok()?;
        let (_, value) = text.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim() == name)?;
        Some(value.trim().to_owned())
    }

    #[cfg(not(target_os = "macos"))]
    pub fn processor_name() -> Option<String> {
        system_fact("/proc/cpuinfo", "model name")
    }

    #[cfg(target_os = "macos")]
    pub fn processor_name() -> Option<String> {
        let (key, mut name) = (c"machdep.cpu.brand_string", [0_u8; 256]);
        // SAFETY: the pointers are to locals, and it writes no more than the length that it is given.
        unsafe { libc::sysctlbyname(key.as_ptr(), name.as_mut_ptr().cast(), &mut name.len(), std::ptr::null_mut(), 0) };
        Some(CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.to_owned()).filter(|name| !name.is_empty())
    }

    /// macOS has no such figure.
    pub fn available_bytes() -> Option<u64> {
        let kibibytes: u64 = system_fact("/proc/meminfo", "MemAvailable")?.strip_suffix(" kB")?.parse().ok()?;
        Some(kibibytes << 10)
    }

    /// Lets this process crash without a core file or a dialog.
    pub fn crash_quietly() {
        // SAFETY: the pointer is to a temporary.
        unsafe { libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 }) };
    }

    /// Ends this process with status 1, and runs no exit handler.
    pub fn exit_at_once() {
        // SAFETY: nothing runs afterwards.
        unsafe { libc::_exit(1) }
    }

    /// What ended a process, if that was a crash.
    pub fn crash_of(status: ExitStatus) -> Option<String> {
        let signal = status.signal()?;
        // SAFETY: it gives a string for any number, which is copied at once.
        let name = unsafe { CStr::from_ptr(libc::strsignal(signal)) }.to_string_lossy();
        Some(format!("signal {signal} ({name})"))
    }
}

#[cfg(windows)]
mod windows {
    use std::process::ExitStatus;

    use windows_sys::Win32::System::Diagnostics::Debug::{SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode};
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

    pub fn processor_name() -> Option<String> {
        std::env::var("PROCESSOR_IDENTIFIER").ok()
    }

    pub fn available_bytes() -> Option<u64> {
        let mut memory = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
        // SAFETY: the pointer is to a local that states its size.
        (unsafe { GlobalMemoryStatusEx(&raw mut memory) } != 0).then_some(memory.ullAvailPhys)
    }

    pub fn crash_quietly() {
        // SAFETY: it only sets flags of this process.
        unsafe { SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX) };
    }

    pub fn exit_at_once() {
        // SAFETY: nothing runs afterwards.
        unsafe { TerminateProcess(GetCurrentProcess(), 1) };
    }

    /// The status is then the exception's code, whose highest bit is set.
    pub fn crash_of(status: ExitStatus) -> Option<String> {
        status.code().filter(|&code| code < 0).map(|code| format!("exception {code:#010X}"))
    }
}
