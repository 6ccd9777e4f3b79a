//! Keeps casts exact on a thread that flushes subnormals to zero.
//!
//! `torch.set_flush_denormal` and libraries built with `-ffast-math` set that mode, and new threads
//! inherit it. Left alone, it would make a result depend on which thread took the chunk.

/// Runs `body` with subnormals honoured. Its arithmetic must sit behind a call that is not inlined,
/// since the compiler does not know that arithmetic depends on the mode.
pub(crate) fn with_subnormals(body: impl FnOnce()) {
    let mode = control::read();
    if mode & control::FLUSH == 0 {
        return body();
    }
    control::write(mode & !control::FLUSH);
    body();
    control::write(mode);
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub const FLUSH: u32 = 1 << 15 | 1 << 6;

    pub fn read() -> u32 {
        let mut mode = 0;
        // SAFETY: this writes four bytes, to `mode`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack)) };
        mode
    }

    pub fn write(mode: u32) {
        // SAFETY: `mode` is the thread's own, or that with the flushing that Rust does not expect off.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    /// FPCR's flush-to-zero bit.
    pub const FLUSH: u64 = 1 << 24;

    pub fn read() -> u64 {
        let mode;
        // SAFETY: this only reads a register that programs may read.
        unsafe { asm!("mrs {}, fpcr", out(reg) mode, options(nostack)) };
        mode
    }

    pub fn write(mode: u64) {
        // SAFETY: `mode` is the thread's own, or that with the flushing that Rust does not expect off.
        unsafe { asm!("msr fpcr, {}", in(reg) mode, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub const FLUSH: u32 = 1;

    pub fn read() -> u32 {
        0
    }

    pub fn write(_mode: u32) {}
}

#[cfg(all(test, any(target_arch = "x86_64", target_arch = "aarch64")))]
mod tests {
    use super::control;
    use crate::{DType, cast};

    #[test]
    fn casts_keep_subnormals_on_a_flushing_thread() {
        let (smallest, mut double) = (1u32.to_ne_bytes(), [0; 8]);
        let mode = control::read();
        control::write(mode | control::FLUSH);
        let outcome = cast(DType::Float32, &smallest, DType::Float64, &mut double);
        let mode_after = control::read();
        control::write(mode);

        assert_eq!(outcome, Ok(()));
        assert_eq!(f64::from_ne_bytes(double), 2f64.powi(-149));
        assert_eq!(mode_after & control::FLUSH, control::FLUSH);
    }
}
