//! How many cores to compute on.

/// The cores that the process may use, by its affinity mask and the quota of its control group. Arm's little cores do
/// not count: each step would wait for the last task that one of them took.
pub fn usable_cores() -> usize {
    let available = std::thread::available_parallelism().map_or(1, usize::from);
    big_cores().filter(|&big| big > 0).map_or(available, |big| big.min(available))
}

#[cfg(all(target_arch = "aarch64", any(target_os = "linux", target_os = "android")))]
fn big_cores() -> Option<usize> {
    // SAFETY: zeros are an empty set, and the call writes no more than its size.
    let allowed = unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of_val(&set), &raw mut set) == 0).then_some(set)?
    };
    // SAFETY: the set has a bit for each of these.
    let cores = (0..8 * size_of_val(&allowed)).filter(|&core| unsafe { libc::CPU_ISSET(core, &allowed) });
    let capacity = |core| {
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{core}/cpu_capacity")).ok()?.trim().parse().ok()
    };
    count_big(&cores.map(capacity).collect::<Option<Vec<_>>>()?)
}

#[cfg(all(target_arch = "aarch64", target_os = "macos"))]
fn big_cores() -> Option<usize> {
    let (name, mut count, mut size) = (c"hw.perflevel0.logicalcpu", 0_u32, size_of::<u32>());
    // SAFETY: the call writes at most `size` bytes to `count`.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), (&raw mut count).cast(), &raw mut size, std::ptr::null_mut(), 0) };
    (status == 0).then_some(count as usize)
}

#[cfg(not(all(target_arch = "aarch64", any(target_os = "linux", target_os = "android", target_os = "macos"))))]
fn big_cores() -> Option<usize> {
    None
}

/// The slowest kind of core is little if Linux rates it at under half of the fastest.
#[cfg(any(test, all(target_arch = "aarch64", any(target_os = "linux", target_os = "android"))))]
fn count_big(capacities: &[usize]) -> Option<usize> {
    let (least, greatest) = (*capacities.iter().min()?, *capacities.iter().max()?);
    Some(capacities.iter().filter(|&&capacity| capacity > least || 2 * capacity >= greatest).count())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_far_slower_kind_of_core_is_left_out() {
        assert_eq!(count_big(&[1024; 64]), Some(64));
        assert_eq!(count_big(&[280, 280, 280]), Some(3));
        assert_eq!(count_big(&[700, 700, 1024, 1024]), Some(4));
        assert_eq!(count_big(&[160, 160, 160, 160, 500, 500, 1024, 1024]), Some(4));
        assert_eq!(count_big(&[]), None);
    }
}
