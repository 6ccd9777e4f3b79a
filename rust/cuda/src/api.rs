//! The driver's functions and constants, as `cuda.h` declares them.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::{Error, Result};

pub const OUT_OF_MEMORY: u32 = 2;
pub const NOT_INITIALIZED: u32 = 3;
pub const NOT_READY: u32 = 600;

pub const STREAM_NON_BLOCKING: c_uint = 1;
pub const EVENT_DISABLE_TIMING: c_uint = 2;
/// Pins for every context, when allocating and when registering.
pub const HOST_PORTABLE: c_uint = 1;
pub const IPC_LAZY_ENABLE_PEER_ACCESS: c_uint = 1;
pub const ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub const MEMORY_TYPE_HOST: c_uint = 1;

/// A context, a stream or an event: a pointer that only the driver follows.
pub type Handle = usize;
pub type Address = u64;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

macro_rules! functions {
    ($($name:ident = $symbol:literal ($($argument:ident: $type:ty),*);)*) => {
        /// A function is `None` if the driver is too old to have it.
        pub struct Api {
            describe: Option<unsafe extern "C" fn(u32, *mut *const c_char) -> u32>,
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        impl Api {
            /// # Safety
            /// `library` must be a CUDA driver from `dlopen`, and never be closed.
            pub unsafe fn find_in(library: *mut c_void) -> Self {
                // SAFETY: each symbol has the signature that it is given here.
                unsafe {
                    Self {
                        describe: symbol(library, "cuGetErrorString\0"),
                        $($name: symbol(library, concat!($symbol, "\0")),)*
                    }
                }
            }

            $(
                /// # Safety
                /// The arguments must be as the driver's documentation demands.
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<()> {
                    let function = self.$name.ok_or_else(|| {
                        Error::Unavailable(format!("the driver is too old to have {}", $symbol))
                    })?;
                    // SAFETY: the caller's promise is passed on.
                    self.check($symbol, unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

functions! {
    init = "cuInit"(flags: c_uint);
    device_count = "cuDeviceGetCount"(count: *mut c_int);
    device = "cuDeviceGet"(device: *mut c_int, ordinal: c_int);
    retain_primary = "cuDevicePrimaryCtxRetain"(context: *mut Handle, device: c_int);
    primary_state = "cuDevicePrimaryCtxGetState"(device: c_int, flags: *mut c_uint, active: *mut c_int);
    push_context = "cuCtxPushCurrent_v2"(context: Handle);
    pop_context = "cuCtxPopCurrent_v2"(context: *mut Handle);
    context_device = "cuCtxGetDevice"(device: *mut c_int);
    synchronize_context = "cuCtxSynchronize"();
    record_context = "cuCtxRecordEvent"(context: Handle, event: Handle);
    allocate = "cuMemAlloc_v2"(address: *mut Address, len: usize);
    free = "cuMemFree_v2"(address: Address);
    allocation = "cuMemGetAddressRange_v2"(base: *mut Address, len: *mut usize, address: Address);
    allocate_host = "cuMemHostAlloc"(ptr: *mut *mut u8, len: usize, flags: c_uint);
    free_host = "cuMemFreeHost"(ptr: *const u8);
    register_host = "cuMemHostRegister_v2"(ptr: *const u8, len: usize, flags: c_uint);
    unregister_host = "cuMemHostUnregister"(ptr: *const u8);
    attribute = "cuPointerGetAttribute"(value: *mut c_uint, attribute: c_uint, address: Address);
    upload = "cuMemcpyHtoDAsync_v2"(to: Address, from: *const u8, len: usize, stream: Handle);
    download = "cuMemcpyDtoHAsync_v2"(to: *mut u8, from: Address, len: usize, stream: Handle);
    copy = "cuMemcpyDtoDAsync_v2"(to: Address, from: Address, len: usize, stream: Handle);
    copy_between = "cuMemcpyPeerAsync"(
        to: Address, to_context: Handle, from: Address, from_context: Handle, len: usize, stream: Handle
    );
    set = "cuMemsetD8Async"(to: Address, byte: u8, len: usize, stream: Handle);
    create_stream = "cuStreamCreate"(stream: *mut Handle, flags: c_uint);
    query_stream = "cuStreamQuery"(stream: Handle);
    synchronize_stream = "cuStreamSynchronize"(stream: Handle);
    wait_for_event = "cuStreamWaitEvent"(stream: Handle, event: Handle, flags: c_uint);
    create_event = "cuEventCreate"(event: *mut Handle, flags: c_uint);
    record_event = "cuEventRecord"(event: Handle, stream: Handle);
    query_event = "cuEventQuery"(event: Handle);
    destroy_event = "cuEventDestroy_v2"(event: Handle);
    ipc_handle = "cuIpcGetMemHandle"(handle: *mut IpcHandle, base: Address);
    ipc_open = "cuIpcOpenMemHandle_v2"(base: *mut Address, handle: IpcHandle, flags: c_uint);
    ipc_close = "cuIpcCloseMemHandle"(base: Address);
}

impl Api {
    /// Since CUDA 12.5.
    pub fn can_record_contexts(&self) -> bool {
        self.record_context.is_some()
    }

    fn check(&self, function: &'static str, code: u32) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut text = std::ptr::null();
        // SAFETY: on success `text` points to a static C string.
        let text = unsafe {
            self.describe
                .filter(|describe| describe(code, &raw mut text) == 0 && !text.is_null())
                .map_or(c"unknown error", |_| CStr::from_ptr(text))
        };
        Err(Error::Driver {
            function,
            code,
            description: text.to_string_lossy().into_owned(),
        })
    }
}

/// The answer to a query of a stream or an event.
pub fn is_done(answer: Result<()>) -> Result<bool> {
    match answer {
        Err(error) if error.has_code(NOT_READY) => Ok(false),
        answer => answer.map(|()| true),
    }
}

/// # Safety
/// `name` must end with a NUL, and `F` be the type of a pointer to that function.
unsafe fn symbol<F>(library: *mut c_void, name: &str) -> Option<F> {
    // SAFETY: as the caller promises.
    unsafe {
        let address = libc::dlsym(library, name.as_ptr().cast());
        (!address.is_null()).then(|| std::mem::transmute_copy(&address))
    }
}
