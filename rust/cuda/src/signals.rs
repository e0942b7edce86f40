//! Keeps the process's signal handlers from NVRTC.
//!
//! It replaces those of SIGINT, SIGTERM and SIGXFSZ while it parses. Its own handler ends the process from whichever thread
//! gets the signal, with no snapshot and no shutdown hook, and often with a corrupt heap.

/// Makes the calling thread's attempts to replace those handlers fail, for as long as it lives.
#[cfg(target_os = "linux")]
pub(crate) fn protect_handlers() -> Result<(), Box<dyn std::error::Error>> {
    use seccompiler::{
        BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    };

    let rule = |signal: i32| {
        SeccompRule::new(vec![SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Eq, signal as u64)?])
    };
    let rules = [libc::SIGINT, libc::SIGTERM, libc::SIGXFSZ].map(rule).into_iter().collect::<Result<_, _>>()?;
    let filter = SeccompFilter::new(
        [(libc::SYS_rt_sigaction, rules)].into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into()?,
    )?;
    let mut instructions = BpfProgram::try_from(filter)?;
    let program = libc::sock_fprog { len: instructions.len().try_into()?, filter: instructions.as_mut_ptr().cast() };
    let [yes, no, mode] = [1, 0, libc::c_ulong::from(libc::SECCOMP_MODE_FILTER)];
    // Not through the system call `seccomp`, for which a hardened systemd service may be killed.
    // SAFETY: the instructions have the kernel's layout, and it copies them.
    let is_applied = unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, yes, no, no, no) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) == 0
    };
    if is_applied { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn protect_handlers() -> Result<(), Box<dyn std::error::Error>> {
    Err("this system has no seccomp".into())
}
