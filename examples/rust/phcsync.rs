//! A safe Rust binding for libphcsync, to copy into your program. It needs no header and no crate.

use std::ffi::{CStr, CString};
use std::os::raw::{c_char, c_int};
use std::{fmt, io, ptr};

/// How far an answer can be trusted. It is not an enum, because a later release may add statuses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Status(pub u8);

impl Status {
    pub fn has_time(self) -> bool {
        (1..=4).contains(&self.0)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // SAFETY: it gives a static string for any number.
        let name = unsafe { CStr::from_ptr(phcsync_status_name(self.0.into())) };
        out.write_str(&name.to_string_lossy())
    }
}

/// A stamp's time on CLOCK_REALTIME. The true time lies within `bound_ns` of it.
pub struct Time {
    pub time_ns: i64,
    pub bound_ns: i64,
    pub status: Status,
}

/// A batch's answers. `time_ns[i]` means nothing unless `status[i].has_time()`.
#[derive(Default)]
pub struct Times {
    pub time_ns: Vec<i64>,
    pub bound_ns: Vec<i64>,
    pub status: Vec<Status>,
}

#[derive(Default)]
#[repr(C)]
struct RawTime {
    time_ns: i64,
    bound_ns: i64,
    status: u32,
    epoch: u32,
    reserved: [u64; 2],
}

/// The storage for a `phcsync_clock`. The library keeps a cache in it, even through a const pointer.
type RawClock = [u64; 128];
type Converter = unsafe extern "C" fn(*const RawClock, u64, *mut RawTime) -> c_int;

#[link(name = "phcsync")]
extern "C" {
    fn phcsync_open(clock: *mut RawClock, dir: *const c_char, name: *const c_char) -> c_int;
    fn phcsync_close(clock: *mut RawClock);
    fn phcsync_convert(clock: *const RawClock, stamp: u64, out: *mut RawTime) -> c_int;
    fn phcsync_convert_unchecked(clock: *const RawClock, stamp: u64, out: *mut RawTime) -> c_int;
    fn phcsync_convert_many(
        clock: *const RawClock,
        stamps: *const u64,
        n: usize,
        time_ns: *mut i64,
        bound_ns: *mut i64,
        status: *mut Status,
    ) -> usize;
    fn phcsync_status_name(status: u32) -> *const c_char;
}

/// An open clock, which threads may share. Dropping it closes it.
pub struct Clock(*mut RawClock);

// SAFETY: the library lets threads share an open clock, and only `drop` closes it.
unsafe impl Send for Clock {}
unsafe impl Sync for Clock {}

impl Clock {
    /// Opens a clock by the name that `phcsyncd status` shows.
    pub fn open(name: &str) -> io::Result<Clock> {
        let name = CString::new(name)?;
        let clock = Clock(Box::into_raw(Box::new([0; 128])));
        // SAFETY: both pointers are valid, and a null directory means the default.
        match unsafe { phcsync_open(clock.0, ptr::null(), name.as_ptr()) } {
            0 => Ok(clock),
            code => Err(io::Error::from_raw_os_error(-code)),
        }
    }

    /// Returns a stamp's time. An answer that is not yet final is checked against the system clock,
    /// so the bound holds through a step or a slew.
    /// The error says why there is no time. After `retired` (9), open the clock again.
    pub fn convert(&self, stamp: u64) -> Result<Time, Status> {
        self.convert_by(phcsync_convert, stamp)
    }

    /// Gives the same time with no check. Its bound assumes that the system clock has not been
    /// stepped or sharply slewed since the daemon last read it.
    #[allow(dead_code)]
    pub fn convert_unchecked(&self, stamp: u64) -> Result<Time, Status> {
        self.convert_by(phcsync_convert_unchecked, stamp)
    }

    fn convert_by(&self, convert: Converter, stamp: u64) -> Result<Time, Status> {
        let mut t = RawTime::default();
        // SAFETY: the clock is open, and `t` has the library's layout.
        let refused = unsafe { convert(self.0, stamp, &mut t) };
        let status = Status(t.status as u8);
        match refused {
            0 => Ok(Time {
                time_ns: t.time_ns,
                bound_ns: t.bound_ns,
                status,
            }),
            _ => Err(status),
        }
    }

    /// Converts a batch, and returns how many stamps got no time. Reuse `out` to avoid allocating.
    pub fn convert_many(&self, stamps: &[u64], out: &mut Times) -> usize {
        out.time_ns.resize(stamps.len(), 0);
        out.bound_ns.resize(stamps.len(), 0);
        out.status.resize(stamps.len(), Status::default());
        // SAFETY: the clock is open, and all four arrays have that length.
        unsafe {
            phcsync_convert_many(
                self.0,
                stamps.as_ptr(),
                stamps.len(),
                out.time_ns.as_mut_ptr(),
                out.bound_ns.as_mut_ptr(),
                out.status.as_mut_ptr(),
            )
        }
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        // SAFETY: `open` made the box, and closing a clock that failed to open does nothing.
        unsafe {
            phcsync_close(self.0);
            drop(Box::from_raw(self.0));
        }
    }
}
