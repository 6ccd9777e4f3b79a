//! Loading and initialising the driver, once.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::AtomicUsize;

use tensorkeep_buffer::fork::{self, OnceBox};

use crate::api::{self, Api};
use crate::{Error, Result};

const LIBRARY: &CStr = c"libcuda.so.1";
const LIBRARY_VARIABLE: &str = "TENSORKEEP_CUDA_DRIVER";

static DRIVER: OnceBox<Driver> = OnceBox::new();

pub struct Driver {
    pub api: Api,
    pub devices: Vec<DeviceState>,
    generation: u64,
}

pub struct DeviceState {
    pub id: c_int,
    /// The primary context, once it is retained. It is never released.
    pub context: AtomicUsize,
}

impl Driver {
    /// The driver, initialised if need be. A failure is not remembered.
    pub fn get() -> Result<&'static Self> {
        if DRIVER.get().is_none() {
            let api = open(0)?;
            // SAFETY: the flags must be zero.
            unsafe { api.init(0) }.map_err(|error| {
                // What the driver answers when another library initialised it before a fork.
                if error.has_code(api::NOT_INITIALIZED) {
                    Error::Forked
                } else {
                    Error::Unavailable(error.to_string())
                }
            })?;
            Self::publish(api)?;
        }
        let driver = DRIVER.get();
        driver
            .filter(|driver| driver.generation == fork::generation())
            .ok_or(Error::Forked)
    }

    /// The driver, if this process has initialised it, through us or through another library.
    pub fn in_use() -> Option<&'static Self> {
        if DRIVER.get().is_none() {
            Self::publish(open(libc::RTLD_NOLOAD).ok()?).ok()?;
        }
        Self::get().ok()
    }

    /// Fails unless the driver is initialised.
    fn publish(api: Api) -> Result<()> {
        let mut count = 0;
        // SAFETY: the driver writes one integer.
        unsafe { api.device_count(&raw mut count) }?;
        let describe = |ordinal| {
            let (mut id, context) = (0, AtomicUsize::new(0));
            // SAFETY: the driver writes one integer.
            unsafe { api.device(&raw mut id, ordinal) }.map(|()| DeviceState { id, context })
        };
        let devices = (0..count).map(describe).collect::<Result<_>>()?;
        // Of threads that race, any one's will do.
        let _ = DRIVER.set(Box::new(Self {
            api,
            devices,
            generation: fork::generation(),
        }));
        Ok(())
    }
}

fn open(flags: c_int) -> Result<Api> {
    let chosen = std::env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty());
    let chosen = chosen.and_then(|path| CString::new(path.into_vec()).ok());
    let path = chosen.as_deref().unwrap_or(LIBRARY);
    // SAFETY: the library is the driver, and stays open. After a failure `dlerror` gives null or
    // a C string.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL | flags);
        if !library.is_null() {
            return Ok(Api::find_in(library));
        }
        let cause = libc::dlerror();
        let cause = if cause.is_null() {
            path
        } else {
            CStr::from_ptr(cause)
        };
        Err(Error::Unavailable(format!(
            "no NVIDIA driver was found ({})",
            cause.to_string_lossy()
        )))
    }
}
