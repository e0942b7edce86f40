//! Where the operating systems differ: pages of memory, cores, and the user's folders.

mod cores;

use std::path::PathBuf;

pub use cores::usable_cores;

/// From 4 KiB to 64 KiB on Arm.
#[cfg(unix)]
pub fn page_size() -> usize {
    // SAFETY: it only reads a constant of the system.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

#[cfg(windows)]
pub fn page_size() -> usize {
    let mut system = Default::default();
    // SAFETY: the pointer is to a local.
    unsafe { windows_sys::Win32::System::SystemInformation::GetSystemInfo(&raw mut system) };
    system.dwPageSize as usize
}

/// Large buffers are streamed through, and with small pages a tenth of that time goes into translating addresses.
/// It is only advice: where the system does not take it, nothing changes.
#[cfg_attr(not(target_os = "linux"), expect(unused_variables))]
pub fn ask_for_huge_pages(start: *mut f32, bytes: usize) {
    #[cfg(target_os = "linux")]
    // SAFETY: this advice changes no contents.
    unsafe {
        libc::madvise(start.cast(), bytes, libc::MADV_HUGEPAGE);
    }
}

/// Returns the whole pages within a range to the system. They stay mapped, and may read as zeros.
///
/// # Safety
/// The range must be allocated, and its values no longer needed.
pub unsafe fn discard_pages(start: *mut u8, bytes: usize) {
    let page = page_size();
    let skipped = start.align_offset(page).min(bytes);
    let (start, bytes) = (start.wrapping_add(skipped).cast(), (bytes - skipped) / page * page);
    #[cfg(unix)]
    // SAFETY: by the caller.
    unsafe {
        libc::madvise(start, bytes, if cfg!(target_os = "macos") { libc::MADV_FREE } else { libc::MADV_DONTNEED });
    }
    #[cfg(windows)]
    // SAFETY: by the caller. Unlocking pages that are not locked takes them out of the working set.
    unsafe {
        use windows_sys::Win32::System::Memory::{MEM_RESET, PAGE_READWRITE, VirtualAlloc, VirtualUnlock};
        VirtualAlloc(start, bytes, MEM_RESET, PAGE_READWRITE);
        VirtualUnlock(start, bytes);
    }
}

/// Where this user's programs keep their caches. An Android app's folder is known only to Java.
pub fn user_cache_dir() -> Option<PathBuf> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    match std::env::consts::OS {
        "android" => None,
        "macos" => Some(folder("HOME")?.join("Library/Caches")),
        "windows" => folder("LOCALAPPDATA"),
        _ => folder("XDG_CACHE_HOME").or_else(|| Some(folder("HOME")?.join(".cache"))),
    }
}
