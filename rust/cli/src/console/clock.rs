//! The local date and time, which the standard library does not offer.

use std::time::{SystemTime, UNIX_EPOCH};

pub struct LocalTime {
    pub year: i32,
    pub month: i32,
    pub day: i32,
    pub hour: i32,
    pub minute: i32,
    pub second: i32,
    pub microsecond: u32,
}

impl LocalTime {
    pub fn now() -> LocalTime {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let seconds = now.as_secs() as libc::time_t;
        // SAFETY: `tm` is plain data for which zeros are valid, and `localtime_r` writes only to it.
        let parts = unsafe {
            let mut parts: libc::tm = std::mem::zeroed();
            libc::localtime_r(&seconds, &mut parts);
            parts
        };
        LocalTime {
            year: 1900 + parts.tm_year,
            month: 1 + parts.tm_mon,
            day: parts.tm_mday,
            hour: parts.tm_hour,
            minute: parts.tm_min,
            second: parts.tm_sec,
            microsecond: now.subsec_micros(),
        }
    }
}
